"""Run a program beside its model, at sizes other than the example's."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram

from .._arguments.call import bind
from .._arguments.conform import conform_or_raise
from .._arguments.errors import SizeError, SizeWarning
from .._program.inputs import exported_call
from .._program.modules import check_of
from .._program.record import record_of
from .comparing import differences, run
from .trials import Trial, Trials

Sizes = dict[str, int]

# How torch words the refusal of a size that is in range but breaks another condition.
_REFUSALS = ("Guard failed", "Runtime assertion failed")


class Verified(list[Sizes]):
    """The sizes at which the program was right, and the others with the reason for each."""

    def __init__(self) -> None:
        super().__init__()
        self.warned: list[tuple[Sizes, str]] = []  # right, in spite of a SizeWarning
        self.refused: list[tuple[Sizes, str]] = []  # by the program
        self.skipped: list[tuple[Sizes, str]] = []  # too large, or the model fails there


def verify(
    model: Callable[..., Any],
    program: ExportedProgram | Callable[..., Any],
    args: Any,
    kwargs: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verified:
    """Check that `program` computes what `model` does, and return the sizes that were tried.

    Each entry has a size for each dim, under the first axis that has it. The first entry is the
    example's. A tolerance defaults to 1e-5, or to twice the precision of a coarser dtype.

    Raises:
        AssertionError: an output differs, or the program fails where the model does not.
        StructureError: the arguments do not fit the program.
    """
    call, exported = bind(model, args, kwargs), _program_behind(program)
    if exported:
        taken = exported_call(exported, record_of(exported).signature)
        call = bind(model, *conform_or_raise(taken, *call.values()))
    function = program.module() if isinstance(program, ExportedProgram) else program
    trials, report = Trials(exported, call.leaves()), Verified()

    def attempt(trial: Trial) -> bool:
        sizes, is_example = trials.describe(trial), trial is trials.example
        where = ", ".join(f"{axis} = {size}" for axis, size in sizes.items()) or "static sizes"
        if not trials.is_affordable(trial):
            report.skipped.append((sizes, "too large to try"))
            return True
        try:
            expected = run(model, call, trials.inputs(trial))
        except Exception as error:
            if is_example:
                raise
            report.skipped.append((sizes, f"the model fails: {error}"))
            return False
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", SizeWarning)
                actual = run(function, call, trials.inputs(trial))
        except Exception as error:
            if is_example or not (isinstance(error, SizeError) or str(error).startswith(_REFUSALS)):
                raise AssertionError(f"the program fails at {where}: {error}") from error
            report.refused.append((sizes, str(error)))
            return False
        warned = [str(each.message) for each in caught if each.category is SizeWarning][:1]
        if found := list(differences(actual, expected, rtol, atol))[:10]:
            found += [line.strip() for each in warned for line in each.splitlines()[1:-1]]
            headline = f"the program differs from the model at {where}"
            raise AssertionError("\n  ".join([headline, *found]))
        report.warned += [(sizes, each) for each in warned]
        report.extend([] if sizes in report else [sizes])
        return True

    for trial in trials:
        if not attempt(trial):
            any(map(attempt, trials.with_a_companion(trial)))

    tried = [*report, *(sizes for sizes, _ in report.refused + report.skipped)]
    stuck = [
        axis
        for axis in report[0]
        if len({each[axis] for each in report}) == 1 < len({each[axis] for each in tried})
    ]
    if stuck:
        raise AssertionError(f"found no other size for {', '.join(stuck)} that both of them take")
    return report


def _program_behind(program: Any) -> ExportedProgram | None:
    """None for a callable that says nothing of its sizes, which is run at the example's."""
    if isinstance(program, ExportedProgram):
        return program
    check = check_of(program) or getattr(program, "_check", None)
    return getattr(check, "program", None)
