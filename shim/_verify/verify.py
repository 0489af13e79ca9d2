"""Run a program beside its model, at sizes other than the example's."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.export import ExportedProgram

from .._calls.program.calls import CallCheck
from .._calls.program.modules import check_of
from .._calls.trials.running import Outcome
from .._calls.trials.tolerance import Tolerance, widened
from .._errors import CallError, SizeError
from .._specs.arguments.call import Call, bind
from .._specs.arguments.conform import conform_or_raise
from .._specs.arguments.tree import TreeNode
from .comparing import CompiledFunction, run, run_in_a_row
from .trials import Trial, Trials
from .verdict import Right, Verdict, Wrong

Sizes = dict[str, int]
Runnable = ExportedProgram | Callable[..., object]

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
    run_both = Comparison(model, program, Tolerance(rtol, atol))
    for number, example in enumerate(calls):
        label = f" in example {number}" if len(calls) > 1 else ""
        run_both.at_many_sizes(*example, label=label)
    report = run_both.report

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
    """Runs a model and a program at many sizes, and fills the report."""

    def __init__(self, model: Runnable, program: Runnable, tolerance: Tolerance) -> None:
        self.model = model.module() if isinstance(model, ExportedProgram) else model
        self.function = program.module() if isinstance(program, ExportedProgram) else program
        self.check = _check_behind(program)
        self.tolerance = tolerance
        self.report = Verified()

    def at_many_sizes(self, args: object, kwargs: object, label: str) -> None:
        call = bind(self.model, args, kwargs)
        if self.check:
            call = bind(self.model, *conform_or_raise(self.check.call, *call.values()))
        trials = Trials(self.check, call.leaves())
        attempt = functools.partial(self._attempt, call, trials, label)
        for trial in trials:
            if attempt(trial):
                continue
            for variant in trials.with_a_companion(trial):  # the model may tie two dims
                if attempt(variant):
                    break

    def _attempt(self, call: Call, trials: Trials, label: str, trial: Trial) -> bool:
        """Compare both at one trial's sizes. Return False if either does not take them."""
        report = self.report
        sizes = trials.describe(trial)
        is_example = trial is trials.example
        where = ", ".join(f"{axis} = {size}" for axis, size in sizes.items()) or "static sizes"
        if not trials.is_affordable(trial):
            report.skipped.append((sizes, "too large to try"))
            return True
        inputs = functools.partial(trials.inputs, trial)
        try:
            expected = run(self.model, call, inputs())
        except Exception as error:
            if is_example:
                raise
            report.skipped.append((sizes, f"the model fails: {error}"))
            return False
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                actual = run(self.function, call, inputs())
        except Exception as error:
            if is_example or not (isinstance(error, SizeError) or str(error).startswith(_REFUSALS)):
                raise AssertionError(f"the program fails at {where}{label}: {error}") from error
            report.refused.append((sizes, str(error)))
            return False
        warned = [str(each.message) for each in caught[:1]]
        headline = f"the program differs from the model at {where}{label}"
        verdict = self._judge(actual, expected, call, inputs, headline)
        if isinstance(verdict, Wrong):
            raise AssertionError(str(verdict))
        if is_example and not any(self._differences(actual, expected, dict)):
            self._compare_later_calls(call, inputs, f"{where}{label}")
        report.warned += [(sizes, each) for each in warned]
        if sizes not in report:
            report.append(sizes)
        return True

    def _compare_later_calls(
        self, call: Call, inputs: Callable[[], dict[TreeNode, Any]], where: str
    ) -> None:
        """Call both several times in a row, which shows state that the program lacks."""
        expected, actual = (
            run_in_a_row(each, call, (inputs() for _ in range(_CALLS_IN_A_ROW)))
            for each in (self.model, self.function)
        )

        def run_widened(count: int) -> dict[str, Any]:
            calls = ({x: widened(each) for x, each in inputs().items()} for _ in range(count))
            last = run_in_a_row(self.model, call, calls)[-1]
            return last.results if isinstance(last, Outcome) else {}

        for count, (ours, theirs) in enumerate(zip(actual, expected, strict=False), 1):
            if isinstance(theirs, Exception):  # its cache may be full
                return
            place = f"at {where}, in call {count} of a row"
            if isinstance(ours, Exception):
                raise AssertionError(f"the program fails {place}: {ours}") from ours
            found = list(self._differences(ours, theirs, functools.partial(run_widened, count)))
            if found:
                raise AssertionError(
                    str(Wrong(f"the program differs from the model {place}", found))
                )

    def _differences(
        self, actual: Outcome, expected: Outcome, run_widened: Callable[[], dict[str, Any]]
    ) -> Iterator[str]:
        compared = actual.compared(expected), expected.compared(actual)
        return map(": ".join, self.tolerance.differences(*compared, run_widened))

    def _judge(
        self,
        actual: Outcome,
        expected: Outcome,
        call: Call,
        inputs: Callable[[], dict[TreeNode, Any]],
        headline: str,
    ) -> Verdict:
        def run_widened() -> dict[str, Any]:
            wide = {node: widened(each) for node, each in inputs().items()}
            return run(self.model, call, wide).compared(actual)

        def compare(ours: dict[str, Any]) -> Verdict:
            theirs = expected.compared(actual)
            found = [": ".join(x) for x in self.tolerance.differences(ours, theirs, run_widened)]
            return Wrong(headline, found[:10]) if found else Right(theirs)

        ours = actual.compared(expected)
        verdict = compare(ours)
        if not (isinstance(verdict, Wrong) and isinstance(self.function, CompiledFunction)):
            return verdict
        match self.function._judge(*call.rebuilt(inputs())):
            case Wrong(reason=reason):
                return verdict._replace(reason=reason)
            # The user's own limits hold for rounding too.
            case Right(in_eager) if self.tolerance == Tolerance():
                by_path = {path.removeprefix("root."): each for path, each in in_eager.items()}
                return compare({path: by_path.get(path, each) for path, each in ours.items()})
        return verdict


def _own_example(*sides: object) -> tuple[Any, Any]:
    for each in sides:
        if isinstance(each, ExportedProgram) and each.example_inputs:
            args, kwargs = each.example_inputs
            return args, kwargs
    raise CallError("verify needs `args` or `examples`, or a program that has kept its example")


def _check_behind(program: object) -> CallCheck | None:
    """The check of a callable. None if it has none, and is run only at the example's sizes."""
    if isinstance(program, ExportedProgram):
        return CallCheck(program)
    return program._check if isinstance(program, CompiledFunction) else check_of(program)
