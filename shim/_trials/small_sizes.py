"""Find out at which sizes of 0 and 1 a program is right, by running it beside its model.

Torch traces as if no dynamic size were 0 or 1, so a test for such a size always says no. Most
models only take a shortcut there, and some compute another result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._patches.steps import step, unchanged
from .._program.inputs import traced_inputs
from .._program.weights import Weights
from .._sizes.contract import Contract, Finding, Guard, distinct
from .._sizes.expressions import Expr, Shapes, places, size
from .._sizes.operations import operations_in
from .._sizes.replay import Replay
from .._sizes.shape_env import Symbols
from . import subjects
from .comparison import Comparison
from .empty import WithoutEmptyKernels
from .samples import Samples

# The operators whose result has another shape than was traced, at a size of 0 or 1.
_ASKING = frozenset({"squeeze", "squeeze_", "squeeze_copy", "slice", "slice_copy"})
# A model with more elements than this in its weights gets only two trials for each pattern.
_COSTLY = 2**24
_Trial = tuple[Shapes, int]  # sizes, and a seed for the values


@step("small-sizes", otherwise=unchanged)
def settled(
    contract: Contract,
    program: ExportedProgram,
    example: Sequence[Any],
    comparison: Callable[[], Comparison],
) -> Contract:
    """Try the guards that only a size of 0 or 1 can break, and note in each what was found.

    `comparison` sets the program beside its model. It is not called if there is no such guard.
    """
    guards = distinct([*contract.guards, *_asked_by_operators(contract, program)])
    contract = contract._replace(guards=guards)
    findings: dict[Guard, list[tuple[Expr, Finding]]] = {x: [] for x in guards if x.awaits_trial()}
    if not findings:
        return contract
    if can_run(program, example):
        with subjects.as_when_traced():
            for guard, at, found in _trials(contract, program, example, comparison()):
                findings[guard].append((at, found))
    tried = [each.with_findings(findings[each]) if each in findings else each for each in guards]
    return contract._replace(guards=distinct(tried))


def can_run(program: ExportedProgram, example: Sequence[Any]) -> bool:
    """Whether there are real values to run it on. A module among the inputs is several leaves."""
    is_flat = len(example) == len(traced_inputs(program))
    return is_flat and _compat.has_values(*Weights(program).values(), *example)


def samples_of(contract: Contract, program: ExportedProgram) -> Samples:
    inputs = traced_inputs(program)
    return Samples(contract, [at for at, x in enumerate(inputs) if isinstance(x, torch.SymInt)])


def _trials(
    contract: Contract, program: ExportedProgram, example: Sequence[Any], comparison: Comparison
) -> Iterator[tuple[Guard, Expr, Finding]]:
    """Each guard with each pattern of small sizes that breaks it, and what was found there."""
    samples = samples_of(contract, program)
    is_costly = sum(each.numel() for each in Weights(program).values()) > _COSTLY
    own: Shapes = [
        tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else traced
        for leaf, traced in zip(example, contract.example, strict=True)
    ]
    for pattern in samples.patterns:
        sizes = samples.of(pattern, is_costly=is_costly)
        # A seed of 0 stands for the example's own values.
        trials = [(shapes, number) for number, shapes in enumerate(sizes, 1)]
        if samples.pattern_of(own) == pattern and samples.broken_at(own):
            trials.insert(0, (own, 0))
        elif sizes and not is_costly:
            trials.insert(0, (sizes[0], 0))
        with WithoutEmptyKernels() if 0 in pattern else nullcontext():
            found = _finding(comparison, example, trials)
        for guard in dict.fromkeys(x for shapes, _ in trials for x in samples.broken_at(shapes)):
            yield guard, samples.condition(pattern), found


def _finding(comparison: Comparison, example: Sequence[Any], trials: Sequence[_Trial]) -> Finding:
    """What these trials show together. One in which the model fails shows nothing."""
    found = set()
    for shapes, seed in trials:
        latest = comparison.on(subjects.inputs_at(example, shapes, seed))
        if latest is Finding.FAILS and seed:  # it may need values like the example's
            latest = comparison.on(subjects.inputs_at(example, shapes))
        if latest is Finding.DIFFERS:
            return latest
        found.add(latest)
    return Finding.AGREES if Finding.AGREES in found else Finding.FAILS


def _asked_by_operators(contract: Contract, program: ExportedProgram) -> Iterator[Guard]:
    """A guard for each size of 0 or 1 at which an operator such as `squeeze` differs in shape."""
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
