"""Upsampling, as a gather along one axis at a time.

Torch's decompositions hold only on one side of the size up to which eager ignores a factor, and on
2.3 the bicubic one cannot be traced with a factor at dynamic sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor
from torch.fx import Node

from ...._calls.export.upsampling import most_by_sizes
from ...._calls.graph.editing import Emitter, Replacement
from ...._calls.graph.nodes import NodeInfo, value_of
from ..rules import overloads_of, rule

_NEAREST = overloads_of("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
_EXACT = overloads_of(
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"
)
_LINEAR = overloads_of("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")
_CUBIC = overloads_of("upsample_bicubic2d")
_UPSAMPLE = _NEAREST | _EXACT | _LINEAR | _CUBIC
_SHARPNESS = -0.75  # the parameter `a` of torch's cubic kernel


@rule("iree-operators", *_UPSAMPLE)
def upsample_to_a_dynamic_size(emit: Emitter, node: Node) -> Replacement | None:
    """Spell out upsampling to a dynamic size.

    IREE computes such a size in floats, which it cannot compile or a convolution cannot take.
    """
    is_static = all(isinstance(size, int) for size in value_of(node).shape[2:])
    return None if is_static else upsample.rewrite(emit, node)


@rule("iree-operators", *_UPSAMPLE)
def upsample(emit: Emitter, node: Node) -> Replacement | None:
    """Resample each spatial axis in turn."""
    if not value_of(node).is_floating_point() and node.target not in _NEAREST | _EXACT:
        return None
    arguments = NodeInfo(node).arguments
    each_scale = [value for name, value in arguments.items() if name.startswith("scales")]
    factors = arguments.get("scale_factors") or each_scale or [None] * 3
    if any(isinstance(each, Node) for each in factors):
        return None

    def spelt(x: Tensor, sizes: Sequence[int] | None, *_: object, **__: object) -> Tensor:
        result = x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
        sizes = sizes or list(map(_scaled, x.shape[2:], factors))
        for axis, size, factor in zip(range(2, x.dim()), sizes, factors, strict=False):
            step = _step(x, axis, sizes, factor, node)
            result = _resample(
                result, axis, size, step, node, arguments.get("align_corners", False)
            )
        return result.to(x.dtype)

    return emit.trace(spelt)


def _scaled(size: int, factor: float) -> int:
    """Scale a size in whole numbers. The test below refuses a call where floats would differ."""
    ratio = Fraction(factor).limit_denominator(1000)
    scaled = size * ratio.numerator // ratio.denominator
    if ratio != factor and scaled != torch.sym_int(size * factor):
        return int(size * factor)
    return scaled


def _step(
    x: Tensor, axis: int, sizes: Sequence[int], factor: float | None, node: Node
) -> Tensor | float:
    """Return how far apart two neighbours of the result lie in the input.

    At some sizes eager ignores a fractional factor, and goes by the sizes alone.
    """
    is_nearest = node.target in _NEAREST and len(sizes) > 1
    may_be_ignored = factor and factor % 1 and (is_nearest or node.target in _LINEAR)
    if factor and not may_be_ignored:
        return 1 / factor
    old = _as_tensor(x.shape[axis], x)
    new = _as_tensor(sizes[axis - 2], x)
    if not factor:
        return old / new
    is_ignored = new == old
    if is_nearest:
        is_small = _as_tensor(sum(sizes), x) <= float(most_by_sizes(x))
        is_ignored = is_ignored.logical_or(new == old * 2).logical_and(is_small)
    return torch.where(is_ignored, old / new, _as_tensor(1 / factor, x))


def _resample(
    x: Tensor, axis: int, size: int, step: Tensor | float, node: Node, aligns: bool
) -> Tensor:
    """Resample one axis to `size`, by the kernel of the node's operator."""
    last = x.shape[axis] - 1
    places = torch.arange(size, device=x.device).float()
    if node.target in _NEAREST | _EXACT:
        centres = places + 0.5 if node.target in _EXACT else places
        return x.index_select(axis, _clamped((centres * step).long(), last))
    if aligns:
        sources = places * (_as_tensor(last, x) / _as_tensor(size - 1, x).clamp(min=1))
    else:
        sources = (places + 0.5) * step - 0.5
    if node.target in _LINEAR:
        sources = sources.clamp(min=0)
    below = sources.floor()
    beyond = (sources - below).view(size, *[1] * (x.dim() - 1 - axis))
    weights = {0: -beyond + 1, 1: beyond} if node.target in _LINEAR else _cubic_weights(beyond)
    taps = (
        x.index_select(axis, _clamped(below.long() + at, last)) * w for at, w in weights.items()
    )
    return functools.reduce(torch.add, taps)


def _cubic_weights(beyond: Tensor) -> dict[int, Tensor]:
    """Return the weight of each neighbour, by its offset from the one below."""

    def near(distance: Tensor) -> Tensor:
        return (distance * (_SHARPNESS + 2) - (_SHARPNESS + 3)) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return (((distance - 5) * distance + 8) * distance - 4) * _SHARPNESS

    return {-1: far(beyond + 1), 0: near(beyond), 1: near(-beyond + 1), 2: far(-beyond + 2)}


def _as_tensor(number: float, beside: Tensor) -> Tensor:
    return torch.ones((), device=beside.device) * number


def _clamped(places: Tensor, last: int) -> Tensor:
    return (places.clamp(min=0) - last).clamp(max=0) + last
