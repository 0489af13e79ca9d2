"""Find out at which sizes of 0 and 1 a program is right, by running it beside its model.

Torch traces as if no dynamic size were 0 or 1, so a test for such a size always says no. Most
models only take a shortcut there, and some compute another result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.export import ExportedProgram

from ..._patches.steps import step, unchanged
from ..._specs.programs.inputs import traced_inputs
from ..sizes.contract import Contract, Finding, Guard, distinct
from ..sizes.expressions import Expr, Place, Shapes, places, size
from ..sizes.operations import operations_in
from ..sizes.replay import Replay
from ..sizes.search import elements_in
from ..sizes.shape_env import Symbols
from . import thresholds
from .comparison import Pair
from .samples import CHEAP_INPUTS, Group, Pattern, Pins, Samples
from .thresholds import Questions
from .trials import Trials

# The operators whose result has another shape than was traced, at a size of 0 or 1.
_ASKING = frozenset({"squeeze", "squeeze_", "squeeze_copy", "slice", "slice_copy"})
_FAR = 9  # in the second sample of a cheap model, the least size that is not small


@step("small-sizes", otherwise=unchanged)
def settled(contract: Contract, trials: Trials[Any]) -> Contract:
    """Try the guards that only a size of 0 or 1 can break, and note in each what was found."""
    guards = distinct([*contract.guards, *_asked_by_operators(contract, trials.program)])
    contract = contract._replace(guards=guards)
    if not any(each.awaits_trial() for each in guards):
        return contract
    findings = _Survey(contract, trials).findings() if trials.can_run else {}
    tried = [x.with_findings(findings.get(x, ())) if x.awaits_trial() else x for x in guards]
    return contract._replace(guards=distinct(tried))


class _Tried(NamedTuple):
    """What the trials of one pattern have shown."""

    finding: Finding
    guards: list[Guard]  # those that the pattern breaks
    # For a dim, a number beyond which the program does something that was too costly to try.
    limits: Mapping[Place, int] = {}


class _Survey:
    """The trials of one contract's small sizes."""

    def __init__(self, contract: Contract, trials: Trials[Any]) -> None:
        self._contract = contract
        self._trials = trials
        self._samples = Samples(contract, trials.program)
        self._tried: dict[Pattern, _Tried] = {}
        self._takes_small_samples = False  # with random values
        self._static_questions: set[object] = set()

    def findings(self) -> dict[Guard, list[tuple[Expr, Finding]]]:
        """Return, for each guard, the sizes at which a trial has shown a result."""
        samples = self._samples
        singles: dict[tuple[Group, int], _Tried] = {}
        for pins in samples.pins():
            # If the model cannot take an empty axis, there is no use in trying it beside others.
            if any(x in singles and not x[1] and _shows_nothing(singles[x]) for x in pins.items()):
                continue
            shapes = samples.at(pins)
            tried = self._try(shapes, is_first=len(pins) == 1) if shapes else None
            if tried and len(pins) == 1:
                singles[next(iter(pins.items()))] = tried
        self._try(self._trials.example_shapes, is_first=False)
        regions = [(samples.condition(pattern), each) for pattern, each in self._tried.items()]
        for (group, value), each in singles.items():
            regions += self._region_around(group, value, each)
        findings: dict[Guard, list[tuple[Expr, Finding]]] = {}
        for condition, each in regions:
            limits = [("<=", size(dim), most) for dim, most in each.limits.items()]
            for guard in each.guards:
                found = ("&", condition, *limits) if limits else condition, each.finding
                findings.setdefault(guard, []).append(found)
        return findings

    def _region_around(self, group: Group, value: int, tried: _Tried) -> list[tuple[Expr, _Tried]]:
        """Extend the finding for one small group to each size of the others that has agreed too.

        That covers the combinations of three or more small dims, of which only a few are tried.
        """
        dims = self._samples.dims
        pinned: list[Expr] = [("==", size(dim), value) for dim in group]
        if not value and _shows_nothing(tried):
            return [(("&", *pinned), tried)]
        alike = {
            pattern: each
            for pattern, each in self._tried.items()
            if all(pattern[dims.index(dim)] == value for dim in group)
        }
        agreeing = [x for x, each in alike.items() if each.finding is Finding.AGREES]
        if tried.finding is not Finding.AGREES or len(agreeing) < 2:
            return []
        least = list(map(min, *agreeing))
        others = [x for x in alike if x not in agreeing and all(map(int.__ge__, x, least))]
        if any(alike[pattern].finding is not Finding.FAILS for pattern in others):
            return []
        pinned += [("not", self._samples.condition(pattern)) for pattern in others]
        bounds = [(">=", size(x), n) for x, n in zip(dims, least, strict=True) if x not in group]
        limits = {dim: most for each in alike.values() for dim, most in each.limits.items()}
        return [(("&", *pinned, *bounds), tried._replace(limits=limits))]

    def _try(self, shapes: Shapes, *, is_first: bool) -> _Tried | None:
        """Try the pattern of these sizes, if they break a guard."""
        samples = self._samples
        guards = samples.broken_at(shapes)
        pattern = samples.pattern_of(shapes)
        if guards and pattern not in self._tried:
            finding, limits = self._finding(shapes, is_first)
            self._tried[pattern] = _Tried(finding, guards, limits)
        return self._tried[pattern] if guards else None

    def _finding(self, shapes: Shapes, is_first: bool) -> tuple[Finding, dict[Place, int]]:
        """Try these sizes, and then others of their pattern at which a difference could show."""
        pins = self._samples.pins_of(shapes)
        seed = 1
        finding, questions = self._run(shapes, seed, is_watched=True)
        # The model may need values or sizes like the example's.
        if finding is Finding.FAILS and not self._takes_small_samples:
            usual = self._trials.usual_call
            if usual and not usual.seed:
                seed = 0
                if usual.is_example:
                    shapes = self._samples.at(pins, aims=self._samples.search.example) or shapes
                finding, questions = self._run(shapes, seed, is_watched=True)
            elif 0 not in pins.values():
                finding, questions = self._run(shapes, 0, is_watched=True)
        elif finding is Finding.AGREES:
            self._takes_small_samples = True
        if finding is not Finding.AGREES:
            return finding, {}
        limits: dict[Place, int] = {}
        for other, other_seed in self._further(shapes, seed, questions, is_first, limits):
            finding, _ = self._run(other, other_seed)
            if finding in (Finding.DIFFERS, Finding.UNTRIED):
                return finding, {}
        return Finding.AGREES, limits

    def _further(
        self,
        first: Shapes,
        seed: int,
        questions: Questions,
        is_first: bool,
        limits: dict[Place, int],
    ) -> Iterator[tuple[Shapes, int]]:
        """More sizes of a pattern, each with a seed. What is too large to try goes to `limits`."""
        samples = self._samples
        pins = samples.pins_of(first)
        seen = [first]

        def is_new(shapes: Shapes) -> bool:
            is_alike = samples.pattern_of(shapes) == samples.pattern_of(first)
            seen.append(shapes)
            return is_alike and shapes not in seen[:-1]

        if is_first and self._trials.is_cheap:
            far = samples.at(pins, least=_FAR)
            if far and is_new(far) and elements_in(far) <= CHEAP_INPUTS:
                yield far, seed and 2
            if seed and elements_in(first) <= CHEAP_INPUTS:
                yield first, 0
        asked = self._numbers_asked(first, seed, pins, questions)
        for group in samples.groups:
            dims = [dim for dim in group if dim in samples.search.example and (dim,) not in pins]
            held = {number for dim in dims for number in self._thresholds[dim]}
            # Each number has the sizes that lie on its other side.
            beyond = {number: [number + number // 4 + 2] for number in held}
            beyond |= {number: [number, number + 1, *beyond.get(number, ())] for number in asked}
            for number in sorted(beyond) if dims else ():
                found = [samples.at(pins, aims=dict.fromkeys(dims, x)) for x in beyond[number]]
                if not all(map(samples.search.is_affordable, filter(None, found))):
                    limits |= dict.fromkeys(dims, number - (number in asked))
                    break
                yield from ((each, seed and 3) for each in found if each and is_new(each))

    def _numbers_asked(self, first: Shapes, seed: int, pins: Pins, asked: Questions) -> set[int]:
        """Find the numbers that the model compares with a dynamic size, by running at others."""
        unknown = asked.keys() - self._static_questions
        larger = {dim: first[dim[0]][dim[1]] + 1 for dim in self._samples.search.example}
        second = self._samples.at(pins, aims=larger) if unknown else None
        if second is None or second == first:
            return set()
        again = self._trials.run(Pair.questions_at, second, seed, self._most_watched(second)) or {}
        static = {key for key in unknown if again.get(key) == asked[key]}
        self._static_questions |= static
        return {asked[key].number for key in unknown - static}

    def _run(
        self, shapes: Shapes, seed: int, is_watched: bool = False
    ) -> tuple[Finding, Questions]:
        most = self._most_watched(shapes) if is_watched and self._trials.runs_python else 0
        return self._trials.run(Pair.compare_at, shapes, seed, most) or (Finding.UNTRIED, {})

    def _most_watched(self, shapes: Shapes) -> int:
        """Return the largest product of the dims that are not small, or 0 if all are small."""
        sizes = [shapes[leaf][axis] for leaf, axis in self._samples.dims if shapes[leaf][axis] > 1]
        return math.prod(sizes) + len(self._samples.dims) if sizes else 0

    @functools.cached_property
    def _thresholds(self) -> dict[Place, set[int]]:
        return thresholds.in_program(self._trials.program, self._contract, self._samples.search)


def _shows_nothing(tried: _Tried) -> bool:
    return tried.finding in (Finding.FAILS, Finding.UNTRIED)


def _asked_by_operators(contract: Contract, program: ExportedProgram) -> Iterator[Guard]:
    """Make a guard for each size of 0 or 1 at which an operator like `squeeze` changes shape."""
    if not contract.axes:
        return
    recorded = operations_in(program.graph_module, Symbols(traced_inputs(program)), _ASKING)
    dropped = [x for x in contract.dropped if not _ASKING.isdisjoint(x.operator.split("."))]
    replay = Replay(contract._replace(dropped=tuple(dropped)), recorded)
    read = set(places(tuple(replay.operations)))
    for axis in contract.axes:
        for small in range(axis.lower, 2) if axis.place in read else ():
            shapes = list(map(list, contract.example))
            shapes[axis.place[0]][axis.place[1]] = small
            found = replay.first_difference(shapes, {axis.place}, set())
            if found and not found.is_failure:
                holds = ("!=", size(axis.place), small)
                yield Guard(holds, found.operation.line, is_excusable=True)
