"""Hooks for the arithmetic on sizes that sympy settles alone, or that torch gets wrong."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ... import _compat
from . import internals, shape_env
from .capture import Capture, of_this_thread
from .lines import current_line

if TYPE_CHECKING:
    import sympy
    from torch.utils._sympy.value_ranges import ValueRanges


def _compare(
    relation: str, compare: Callable[..., Any], left: torch.SymInt, right: object
) -> object:
    """Note a comparison such as `n > 0`, which sympy decides without asking `ShapeEnv`."""
    result = compare(left, right)
    capture = _capture_of_the_model()
    answer = capture and shape_env.folded(left, relation, right, result)
    if capture and answer:
        capture.note(answer)
    return result


def _choose(relation: str, choose: Callable[..., Any], left: torch.SymInt, right: object) -> object:
    """Note the comparison in `max(n, 1)`, which sympy turns into `n`."""
    result = choose(left, right)
    capture = _capture_of_the_model()
    answer = capture and shape_env.chosen(left, right, result, relation)
    if capture and answer:
        capture.note(answer)
    return result


def _capture_of_the_model() -> Capture | None:
    """Return the running capture, or None if the question comes from torch's own code."""
    capture = of_this_thread()
    if capture is None or capture.is_dispatching or capture.is_answering:
        return None
    return capture if internals.is_asked_by_the_model() else None


compare_eq = functools.partial(_compare, "==")
compare_ne = functools.partial(_compare, "!=")
compare_lt = functools.partial(_compare, "<")
compare_le = functools.partial(_compare, "<=")
compare_gt = functools.partial(_compare, ">")
compare_ge = functools.partial(_compare, ">=")
compare_sym_max = functools.partial(_choose, ">=")
compare_sym_min = functools.partial(_choose, "<=")


def as_text(show: Callable[..., Any], size: object) -> object:
    """Note that the model makes text of a size, and gets its symbol's name for a number."""
    capture = _capture_of_the_model()
    if capture and not capture.size_as_text:
        capture.size_as_text = current_line()
    return show(size)


def round_size(keep: Callable[..., Any], size: torch.SymInt, ndigits: int | None = None) -> object:
    """Round to tens or hundreds as Python does, half to even. Torch returns the size itself."""
    if ndigits is None or ndigits >= 0:
        return keep(size, ndigits)
    step = 10**-ndigits
    is_odd = size // step % 2
    return (size + (step // 2 - 1) + is_odd) // step * step


def remainder_range(
    as_in_c: Callable[..., Any], dividend: ValueRanges[sympy.Expr], divisor: ValueRanges[sympy.Expr]
) -> object:
    """Bound a remainder as Python has it. Torch gives it the dividend's sign, as C does."""
    from torch.utils._sympy.value_ranges import ValueRanges

    dividend = ValueRanges.wrap(dividend)
    divisor = ValueRanges.wrap(divisor)
    if 0 in divisor or (dividend.lower >= 0 and divisor.lower > 0):
        return as_in_c(dividend, divisor)
    if divisor.lower > 0:
        return ValueRanges(0, divisor.upper - 1)
    return ValueRanges(divisor.lower + 1, 0)


# Dynamo would compile the hooks, which are called while it watches for new frames.
_compat.never_compile(
    *(x.__code__ for x in globals().values() if inspect.isfunction(x) and x.__module__ == __name__)
)
