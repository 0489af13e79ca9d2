"""Run a program beside its model, at sizes other than the example's."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from .._calls.program.calls import CallCheck
from .._calls.program.modules import check_of
from .._calls.sizes.expressions import Shapes
from .._calls.trials import subjects
from .._calls.trials.comparison import Side, differences
from .._calls.trials.running import Outcome
from .._calls.trials.tolerance import Tolerance, in_float64
from .._errors import CallError, SizeError
from .._specs.arguments.call import bind
from .._specs.arguments.conform import conform_or_raise
from .sides import CompiledFunction, raise_unless_safe, side_of
from .sizes import SizesToTry
from .verdict import Right, Wrong

Sizes = dict[str, int]

# How torch words the refusal of a size that is in range but breaks another condition.
_REFUSALS = ("Guard failed", "Runtime assertion failed")
_CALLS_IN_A_ROW = 3


class Verified(list[Sizes]):
    """The sizes at which the program was right, and the others with the reason for each."""

    def __init__(self) -> None:
        super().__init__()
        self.warned: list[tuple[Sizes, str]] = []  # right, but the program issued a warning
        self.refused: list[tuple[Sizes, str]] = []  # by the program
        self.skipped: list[tuple[Sizes, str]] = []  # too large, or the model fails there


def verify(
    model: ExportedProgram | Callable[..., object],
    program: ExportedProgram | Callable[..., object],
    args: object = None,
    kwargs: object = None,
    *,
    examples: Iterable[tuple[Any, Any]] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> Verified:
    """Check that `program` computes what `model` does, and return the sizes that were tried.

    Each entry has a size for each dim, under the first axis that has it. The first entry is the
    example's. `examples` are further `(args, kwargs)` pairs; with none at all, a program's own is
    used. Without `rtol` and `atol`, the tolerance follows the size and precision of each result.

    Raises:
        AssertionError: a result or the state differs, or only the program fails.
        StructureError: the arguments do not fit the program.
    """
    given = [] if args is None and not kwargs else [(() if args is None else args, kwargs)]
    calls = [*given, *examples] or [_own_example(model, program)]
    check = _check_behind(program)
    ours, theirs = (x.module() if isinstance(x, ExportedProgram) else x for x in (program, model))
    report = Verified()
    for number, example in enumerate(calls):
        label = f" in example {number}" if len(calls) > 1 else ""
        Comparison(theirs, ours, check, example, report, Tolerance(rtol, atol), label).run()
    tried = [*report, *(sizes for sizes, _ in report.refused + report.skipped)]
    stuck = [
        axis
        for axis in report[0]
        if len({each[axis] for each in report}) == 1 < len({each[axis] for each in tried})
    ]
    if stuck:
        raise AssertionError(f"found no other size for {', '.join(stuck)} that both of them take")
    return report


class Comparison:
    """Runs a model and a program at many sizes near one example, and fills a report."""

    def __init__(
        self,
        model: Callable[..., object],
        program: Callable[..., object],
        check: CallCheck | None,
        example: tuple[object, object],
        report: Verified,
        tolerance: Tolerance,
        label: str = "",
    ) -> None:
        call = bind(model, *example)
        if check:
            call = bind(model, *conform_or_raise(check.call, *call.values()))
        self._example = [leaf.value for leaf in call.leaves()]
        self._sizes = SizesToTry(check, call.leaves())
        self._model = side_of(model, call)
        self._program = side_of(program, call)
        self._compiled = program if isinstance(program, CompiledFunction) else None
        self._report = report
        self._tolerance = tolerance
        self._label = label

    def run(self) -> None:
        """Raise an `AssertionError` at the first sizes where the two differ."""
        for shapes in self._sizes:
            # If these sizes are not taken, the model may tie two dims.
            for each in itertools.chain([shapes], self._sizes.with_a_companion(shapes)):
                if self._attempt(each):
                    break

    def _attempt(self, shapes: Shapes) -> bool:
        """Compare both at these sizes. Return False if either does not take them."""
        report = self._report
        sizes = self._sizes.describe(shapes)
        is_example = shapes == self._sizes.example
        where = ", ".join(f"{axis} = {size}" for axis, size in sizes.items()) or "static sizes"
        where += self._label
        if not self._sizes.is_affordable(shapes):
            report.skipped.append((sizes, "too large to try"))
            return True
        leaves = self._example if is_example else subjects.resized_to(self._example, shapes)
        try:
            if not is_example:
                raise_unless_safe(self._model, leaves)
            expected = self._model.run(leaves)
        except Exception as error:
            if is_example:
                raise
            report.skipped.append((sizes, f"the model fails: {error}"))
            return False
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                actual = self._program.run(leaves)
        except Exception as error:
            if is_example or not (isinstance(error, SizeError) or str(error).startswith(_REFUSALS)):
                raise AssertionError(f"the program fails at {where}: {error}") from error
            report.refused.append((sizes, str(error)))
            return False

        # A tie that falls the other way would lead later calls apart.
        if self._agree_outright(actual, expected, leaves, where) and is_example:
            self._compare_later_calls(where)
        report.warned += [(sizes, str(each.message)) for each in caught[:1]]
        if sizes not in report:
            report.append(sizes)
        return True

    def _agree_outright(
        self, actual: Outcome, expected: Outcome, leaves: Sequence[object], where: str
    ) -> bool:
        """Raise if two outcomes differ. Return False if they differ only by a tie."""
        repeat = functools.partial(self._model.run_in_float64, leaves)
        found = self._differences(actual, expected, repeat)
        if not found:
            return True
        wrong = Wrong(f"the program differs from the model at {where}", found)
        if self._compiled:
            match self._compiled._judge(*self._program.arguments(leaves)):
                case Wrong(reason=reason):
                    wrong = wrong._replace(reason=reason)
                # The user's own limits hold for rounding too.
                case Right(in_eager) if self._tolerance == Tolerance():
                    found = self._differences(_with_values(actual, in_eager), expected, repeat)
                    wrong = wrong._replace(differences=found)
        if wrong.differences:
            raise AssertionError(str(wrong))
        return False

    def _compare_later_calls(self, where: str) -> None:
        """Call both several times in a row, which shows state that the program lacks."""
        expected = _in_a_row(self._model, self._example)
        actual = _in_a_row(self._program, self._example)

        def run_in_float64(count: int) -> Outcome:
            last = _in_a_row(self._model, list(map(in_float64, self._example)), count)[-1]
            return last if isinstance(last, Outcome) else Outcome({})

        for count, (ours, theirs) in enumerate(zip(actual, expected, strict=False), 1):
            if isinstance(theirs, Exception):  # its cache may be full
                return
            place = f"at {where}, in call {count} of a row"
            if isinstance(ours, Exception):
                raise AssertionError(f"the program fails {place}: {ours}") from ours
            found = self._differences(ours, theirs, functools.partial(run_in_float64, count))
            if found:
                wrong = Wrong(f"the program differs from the model {place}", found)
                raise AssertionError(str(wrong))

    def _differences(
        self, actual: Outcome, expected: Outcome, run_in_float64: Callable[[], Outcome]
    ) -> list[str]:
        found = differences(actual, expected, run_in_float64, self._tolerance)
        return [f"{path}: {text}" for path, text in found][:10]


def _in_a_row(
    side: Side, leaves: Sequence[object], count: int = _CALLS_IN_A_ROW
) -> list[Outcome | Exception]:
    """Make calls until one fails, each from the state that the last has left."""
    outcomes: list[Outcome | Exception] = []
    with side.in_a_row() as unrestored:
        try:
            for _ in range(count):
                outcomes.append(unrestored.run(leaves))
        except Exception as error:
            outcomes.append(error)
    return outcomes


def _with_values(outcome: Outcome, by_path: Mapping[str, Any]) -> Outcome:
    """Return an outcome whose results and state have these values, where there are any."""
    values = {path.removeprefix("root."): each for path, each in by_path.items()}
    results = {path: values.get(path, each) for path, each in outcome.results.items()}
    state = {name: values.get(f"{name} after the call", x) for name, x in outcome.state.items()}
    return outcome._replace(results=results, state=state)


def _own_example(*sides: object) -> tuple[Any, Any]:
    for each in sides:
        if isinstance(each, ExportedProgram) and each.example_inputs:
            args, kwargs = each.example_inputs
            return args, kwargs
    raise CallError("verify needs `args` or `examples`, or a program that has kept its example")


def _check_behind(program: object) -> CallCheck | None:
    """Return the check of a callable. One without it is run only at the example's sizes."""
    if isinstance(program, ExportedProgram):
        return CallCheck(program)
    return program._check if isinstance(program, CompiledFunction) else check_of(program)
