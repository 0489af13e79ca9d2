"""Refuse a program that is right only once, because of something that its model keeps in Python.

A trace takes a position, a flag, a number from Python's generator or the text of a size as a
constant. Where it has seen the model touch one, several calls in a row show whether that matters.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._errors import Problems
from ..._patches.steps import step
from ..sizes.contract import Finding
from ..sizes.expressions import Shapes
from ..trials import running, subjects
from ..trials.comparison import Side, judge
from ..trials.running import Outcome
from ..trials.tolerance import in_float64
from ..trials.trials import Trials
from .state import WatchedExport
from .trying import ModelPair

_FEW_CALLS = 4
_MANY_CALLS = 24
_LEAP = 10**6  # how many calls a counter is put forward by
_MOST_SIZES = 16
_MAKE_A_GENERATOR = ("default_rng", "RandomState", "Random", "SystemRandom", "urandom")


class _Difference(NamedTuple):
    """The first call in which the model differs, and what had changed in Python by then."""

    call: int
    paths: list[str]


@step("python-state")
def refuse_state(export: WatchedExport, trials: Trials[ModelPair]) -> None:
    """Refuse the program if the trace has changed state in Python, and later calls then differ."""
    code = export.code
    paths = [
        *(export.changes.attributes or ()),
        *code.variables.changed(),
        *code.rebound_variables(),
    ]
    paths += export.python_state.iterators if code.mentions("next", "__next__") else []
    draws = export.generators.changed() or code.mentions(*_MAKE_A_GENERATOR)
    if not ((paths or draws or code.has_side_effects) and trials.can_run and trials.usual_call):
        return
    shapes, seed, _ = trials.usual_call
    sizes = [shapes] * (_MANY_CALLS if trials.is_cheap else _FEW_CALLS)
    # What the first call has stored may suit only its own sizes.
    sizes.append(trials.samples.at({}, least=4) or shapes)
    found = trials.run(_first_difference, sizes, seed, bool(draws))
    if found is None or not found.call:
        return
    problems = Problems()
    for path in dict.fromkeys(found.paths or paths or [""]):
        if path in export.generators.paths or (draws and not path):
            text = "gives the model numbers that are constants in the program; draw them with torch"
            problems.add(path or "a generator", f"{text}, or pass them as an input")
        else:
            text = "changes from call to call, and is a constant in the program; make it a buffer"
            problems.add(path or "something in a closure", f"{text}, and write to that in place")
    headline = f"the program would differ from {export.call.title} in call {found.call}"
    problems.raise_any(headline, patch="python-state")


@step("python-state")
def refuse_texts(export: WatchedExport, trials: Trials[ModelPair]) -> None:
    """Refuse the program if a result depends on text that the model has made of a dynamic size."""
    line = export.capture.size_as_text
    if not (line and trials.can_run and trials.usual_call):
        return
    for shapes in itertools.islice(_sizes_in_texts(export, trials), _MOST_SIZES):
        found = trials.run(ModelPair.compare_at, shapes, trials.usual_call.seed)
        if found and found[0] is Finding.DIFFERS:
            problems = Problems()
            text = "a dynamic size becomes text, which is its symbol's name in the program"
            problems.add(line, f"{text}; compare the size itself, or make that axis static")
            headline = f"the program would differ from {export.call.title}"
            problems.raise_any(headline, patch="python-state")


def _sizes_in_texts(export: WatchedExport, trials: Trials[ModelPair]) -> Iterator[Shapes]:
    """Return the example's sizes, the least ones, and those that the model's own strings name."""
    texts = {*export.python_state.texts(), *export.code.texts(), *export.code.variables.texts()}
    numbers = {
        int(each) for text in texts if len(text) < 80 for each in re.findall(r"\d{1,5}", text)
    }
    samples = trials.samples
    aims = [{dim: number} for number in sorted(numbers - {0, 1}) for dim in samples.search.example]
    found = itertools.chain(
        [trials.contract.example], (samples.at({}, aims=x) for x in [{}, *aims])
    )
    return (each for each in found if each and samples.search.is_affordable(each))


def _first_difference(
    pair: ModelPair, sizes: Sequence[Shapes], seed: int, draws: bool
) -> _Difference:
    """Call the model and the program in a row. A call of 0 says that they have not differed."""
    calls = [
        subjects.inputs_at(pair.example, shapes, seed and seed + number)
        for number, shapes in enumerate(sizes)
    ]
    expected, paths = _in_a_row(pair, pair.reference, calls, goes_on=draws)
    if not expected:
        return _Difference(0, paths)
    made = [calls[number] for number in expected]
    actual, _ = _in_a_row(pair, pair.program, made, goes_on=True)

    def run_in_float64(number: int) -> Outcome:
        wide = [list(map(in_float64, leaves)) for leaves in calls]
        return _in_a_row(pair, pair.reference, wide, goes_on=draws)[0][number]

    for count, (number, ours) in enumerate(zip(expected, actual.values(), strict=False), 1):
        theirs = expected[number]
        if judge(ours, theirs, functools.partial(run_in_float64, number)) is Finding.DIFFERS:
            # Torch's random operators may draw otherwise in a graph, which is no fault of state.
            return _Difference(0 if count == 1 and theirs.is_random else count, paths)
    return _Difference(0, paths)


def _in_a_row(
    pair: ModelPair, side: Side, calls: Sequence[Sequence[object]], *, goes_on: bool
) -> tuple[dict[int, Outcome], list[str]]:
    """Return the outcome of each call by its number, and the paths that have changed by the end.

    It stops at a call that fails. Unless it `goes_on`, it skips to the last call once the state in
    Python has come to rest.
    """
    outcomes: dict[int, Outcome] = {}
    states = pair.state, pair.export.code.variables, running.python_generators()
    is_at_rest = False
    with side.in_a_row() as unrestored:
        for number, leaves in enumerate(calls):
            if is_at_rest and number < len(calls) - 1:
                continue
            if number == len(calls) - 2:
                _put_counters_forward(pair)
            before = [] if goes_on or number < 2 else [each.as_now() for each in states]
            for generator in running.torch_generators():
                generator.manual_seed(len(outcomes))
            outcome = unrestored.attempt(leaves)
            if outcome is None:
                break
            outcomes[number] = outcome
            is_at_rest = bool(before) and not any(x.changed() or x.iterators for x in before)
        return outcomes, [path for each in states for path in each.changed()]


def _put_counters_forward(pair: ModelPair) -> None:
    """Act as if many more calls had been made, if whole numbers are all that has changed."""
    counters = pair.state.counters()
    if counters.keys() == set(pair.state.changed()):
        for holder, key, first in counters.values():
            holder[key] += (holder[key] - first) * _LEAP
