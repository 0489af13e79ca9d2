"""Arithmetic on integers that IREE does in floats, or not at all."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..rules import aten, overloads_of, spelling

_LARGEST_EXPONENT = 8


def _integers(x: Tensor, other: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return both operands as tensors of the result's dtype."""
    dtype = torch.result_type(x, other)
    if dtype.is_floating_point or dtype.is_complex:
        raise NotImplementedError("only for integers")
    y = other if isinstance(other, Tensor) else torch.ones_like(x, dtype=dtype) * other
    return x.to(dtype), y.to(dtype)


@spelling("awkward-values", aten.neg.default)
def negate(operand: Tensor) -> Tensor:
    x, _ = _integers(operand, operand)
    return x * -1


@spelling(
    "awkward-values", *overloads_of("floor_divide"), aten.div.Tensor_mode, aten.div.Scalar_mode
)
def floor_divide(dividend: Tensor, divisor: Tensor | float, rounding_mode: str = "floor") -> Tensor:
    """Round towards 0, which IREE does exactly, and step down where that was upwards."""
    if rounding_mode != "floor":
        raise NotImplementedError("only for rounding down")
    x, y = _integers(dividend, divisor)
    quotient = x.div(y, rounding_mode="trunc")
    is_above = (quotient * y != x).logical_and((x < 0).logical_xor(y < 0))
    return quotient - is_above.to(x.dtype)


@spelling("iree-operators", aten.fmod.Scalar)
def fmod(dividend: Tensor, divisor: float) -> Tensor:
    return torch.fmod(*_integers(dividend, divisor))


@spelling("awkward-values", *overloads_of("bitwise_left_shift __lshift__"))
def shift_left(operand: Tensor, distance: Tensor | int) -> Tensor:
    """Give 0 beyond the dtype's width, where IREE's result is undefined."""
    x, places = _integers(operand, distance)
    is_within = (places >= 0).logical_and(places < torch.iinfo(x.dtype).bits)
    return torch.where(is_within, aten.bitwise_left_shift.Tensor(x, places), 0)


@spelling("awkward-values", *overloads_of("bitwise_right_shift __rshift__"))
def shift_right(operand: Tensor, distance: Tensor | int) -> Tensor:
    """Shift the complement of a negative number. IREE may shift in zeros."""
    x, places = _integers(operand, distance)
    sign = torch.where(x < 0, -1, 0).to(x.dtype)
    last = torch.iinfo(x.dtype).bits - 1
    places = torch.where(places < 0, last, places.clamp(max=last))
    shifted: Tensor = aten.bitwise_right_shift.Tensor(x.bitwise_xor(sign), places)
    return shifted.bitwise_xor(sign)


@spelling("awkward-values", aten.pow.Tensor_Scalar)
def power(base: Tensor, exponent: float) -> Tensor:
    x, _ = _integers(base, exponent)
    if not (type(exponent) is int and 0 <= exponent <= _LARGEST_EXPONENT):
        raise NotImplementedError("only for a small exponent")
    return functools.reduce(torch.mul, [x] * exponent, torch.ones_like(x))


@spelling("awkward-values", aten.scatter_reduce.two)
def scattered_mean(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """Round a mean of integers down. IREE rounds it towards 0."""
    if reduce != "mean" or x.is_floating_point():
        raise NotImplementedError("only for a mean of integers")
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    ones = torch.ones_like(x), torch.ones_like(source)
    return total // ones[0].scatter_reduce(dim, index, ones[1], "sum", include_self=include_self)
