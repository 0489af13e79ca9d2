"""Elementwise functions that IREE gets wrong at NaN, at an infinity, or far from 1."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node

from ...._calls.graph.editing import Emitter, Replacement
from ...._calls.graph.nodes import NodeInfo, value_of
from ...releases import RAISES_LARGE_NUMBERS
from ..rules import aten, overloads_of, rule, spelling

_DROP_NAN = overloads_of(
    """clamp clamp_min clamp_max hardtanh relu6 hardshrink threshold maximum minimum logaddexp
    logaddexp2"""
) | {aten.max.other, aten.min.other}
_HUGE = 2**24  # from here on, `x * x + 1` rounds to `x * x`


def _floats(*operands: Tensor | float) -> tuple[list[Tensor], torch.dtype]:
    """Return the operands in float32 or wider, and the dtype that eager gives their result."""
    dtype = torch.result_type(operands[0], operands[-1])
    if not dtype.is_floating_point:
        raise NotImplementedError("only for floats")
    wide = torch.promote_types(dtype, torch.float32)
    like = next(each for each in operands if isinstance(each, Tensor))
    tensors = [x if isinstance(x, Tensor) else like.new_full((), x, dtype=wide) for x in operands]
    return [each.to(wide) for each in tensors], dtype


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())


def _is_negative(x: Tensor) -> Tensor:
    """Return whether the sign bit of a number is set, as it is for -0."""
    return (x < 0).logical_or(x.reciprocal() < 0)


def _negated_where(condition: Tensor, x: Tensor) -> Tensor:
    return torch.where(condition, -x, x)


@rule("awkward-values", *_DROP_NAN)
def keep_nan(emit: Emitter, node: Node) -> Node | None:
    """Give NaN wherever an operand has it. IREE compares, and so picks the other one."""
    if not value_of(node).is_floating_point():
        return None
    result = emit(NodeInfo(node).target, *node.args, **node.kwargs)
    for each in node.all_input_nodes:
        if torch.is_tensor(value_of(each)) and value_of(each).is_floating_point():
            operand = emit.cast(each, value_of(node).dtype)
            result = emit(aten.where.self, emit(aten.isnan.default, each), operand, result)
    return result


@spelling("awkward-values", aten.eq.Tensor)
def equal(x: Tensor, y: Tensor) -> Tensor:
    """Compare both ways. IREE takes `x == x` for true, which it is not for NaN."""
    if not (x.is_floating_point() and y.is_floating_point()):
        raise NotImplementedError("only for floats")
    return (x <= y).logical_and(x >= y)


@spelling("awkward-values", aten.gelu.default)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Use a sigmoid. The `tanh` of IREE 3.9 never reaches -1, which a large `x` magnifies."""
    if approximate != "tanh":
        raise NotImplementedError("only for the approximation")
    (wide,), dtype = _floats(x)
    inner = (wide + wide * wide * wide * 0.044715) * math.sqrt(8 / math.pi)
    return (wide * inner.sigmoid()).to(dtype)


@spelling("awkward-values", aten.lerp.Tensor, aten.lerp.Scalar)
def lerp(first: Tensor, last: Tensor, weight: Tensor | float) -> Tensor:
    """Go from the nearer end, as eager does. That decides the result if one end is infinite."""
    (start, part, end), dtype = _floats(first, weight, last)
    step = end - start
    return torch.where(part.abs() < 0.5, start + part * step, end - step * (-part + 1)).to(dtype)


@spelling("awkward-values", aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    return _is_negative(_as_float(x))


@spelling("awkward-values", aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(size: Tensor, sign: Tensor | float) -> Tensor:
    (x, y), dtype = _floats(_as_float(size), sign)
    return _negated_where(_is_negative(y), x.abs()).to(dtype)


@spelling("awkward-values", aten.atan2.default)
def atan2(rise: Tensor, run: Tensor) -> Tensor:
    (y, x), dtype = _floats(_as_float(rise), run)
    slope = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), (y / x).abs())
    angle = torch.where(_is_negative(x), -slope.atan() + math.pi, slope.atan())
    return _negated_where(_is_negative(y), angle).to(dtype)


@spelling("awkward-values", aten.asinh.default)
def asinh(operand: Tensor) -> Tensor:
    (x,), dtype = _floats(_as_float(operand))
    size = x.abs()
    near = (size + size * size / ((size * size + 1).sqrt() + 1)).log1p()
    return _negated_where(x < 0, torch.where(size > _HUGE, size.log() + math.log(2), near)).to(
        dtype
    )


@spelling("awkward-values", aten.acosh.default)
def acosh(operand: Tensor) -> Tensor:
    (x,), dtype = _floats(_as_float(operand))
    near = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > _HUGE, x.log() + math.log(2), near).to(dtype)


@spelling("awkward-values", aten.atanh.default)
def atanh(operand: Tensor) -> Tensor:
    (x,), dtype = _floats(_as_float(operand))
    return ((x.log1p() - (-x).log1p()) * 0.5).to(dtype)


@spelling("awkward-values", aten.sinh.default)
def sinh(operand: Tensor) -> Tensor:
    """Use `expm1` near 0, where the difference of two exponentials is all rounding."""
    (x,), dtype = _floats(_as_float(operand))
    near = (x.expm1() - (-x).expm1()) * 0.5
    return torch.where(x.abs() < 1, near, x.sinh()).to(dtype)


@spelling("awkward-values", aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(dividend: Tensor, divisor: Tensor | float) -> Tensor:
    """Use the remainder of the magnitudes, which is exact. IREE's `fmod` divides."""
    (x, y), dtype = _floats(dividend, divisor)
    return _negated_where(x < 0, x.abs().remainder(y.abs())).to(dtype)


@spelling(
    "awkward-values", *overloads_of("floor_divide"), aten.div.Tensor_mode, aten.div.Scalar_mode
)
def floor_divide(dividend: Tensor, divisor: Tensor | float, rounding_mode: str = "floor") -> Tensor:
    """Divide what is left without the remainder, so that `1 // 0.1` is 9."""
    if rounding_mode != "floor":
        raise NotImplementedError("only for rounding down")
    (x, y), dtype = _floats(dividend, divisor)
    rest = x.fmod(y)
    is_above = (rest != 0).logical_and((x < 0).logical_xor(y < 0))
    quotient = ((x - rest) / y).round() - is_above.to(x.dtype)
    return torch.where(y == 0, x / y, quotient).to(dtype)


@spelling("awkward-values", aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    """Raise the magnitude, and then put right the sign and the special cases."""
    if isinstance(exponent, int | float) and (exponent in (0.5, -0.5) or exponent in range(17)):
        raise NotImplementedError("IREE multiplies, or takes a root")
    (x, y), dtype = _floats(base, exponent)
    if RAISES_LARGE_NUMBERS.has_installed_iree():
        size = aten.pow.Tensor_Tensor(x.abs(), y).abs()  # IREE 3.9 gives -inf for `0 ** -1`
    else:
        size = (y * x.abs().log()).exp()
    size = torch.where((y == 0).logical_or(x.abs() == 1), 1.0, size)
    is_whole = y.floor() == y
    is_odd = is_whole.logical_and((y * 0.5).floor() * 2 != y)
    is_complex = (x < 0).logical_and(x > -math.inf).logical_and(is_whole.logical_not())
    result = _negated_where(is_odd.logical_and(_is_negative(x)), size)
    return torch.where(is_complex, math.nan, result).to(dtype)


@rule("awkward-values", aten.std.default, aten.std.dim, aten.std.correction)
def deviation(emit: Emitter, node: Node) -> Replacement | None:
    """Scale huge numbers down first. Eager sums their squares in doubles."""
    if value_of(node.args[0]).dtype != torch.float32:
        return None
    axes = NodeInfo(node).arguments.get("dim") or range(value_of(node.args[0]).dim())

    def spelt(x: Tensor, *args: object, **kwargs: object) -> Tensor:
        factor = torch.where(x.abs().amax(list(axes), keepdim=True) > 2.0**48, 2.0**-80, 1.0)
        result: Tensor = NodeInfo(node).target(x * factor, *args, **kwargs)
        return result / factor.reshape(result.shape)

    return emit.trace(spelt)
