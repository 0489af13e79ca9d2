"""Spell a convolution as one tiled product, of its windows and its kernels.

The windows are gathered straight into the tiles that IREE's microkernel takes, since packing them
afterwards would cost half as much as the product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler import ir

from ..lower import mlir, tensors
from ..lower.mlir import constant_of, dtype_of, is_tensor, shape_of
from ..lower.tensors import Size, flatten, narrow, permute, size, view

OPERATIONS = tuple(f"torch.aten.{name}" for name in ("conv1d", "conv2d", "convolution"))
# The pixels in one tile, which are neighbours along the last axis.
_PIXELS = 8
# The most copies of its input that a convolution may hold, one for each place in its kernel.
_MOST_COPIES = 49


class _Axis(NamedTuple):
    """How the kernel moves along one axis of the image."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def as_a_product(convolution: ir.Operation, lanes: int) -> ir.Value | None:
    """Compute a dense convolution of float32, on a CPU whose vectors hold `lanes` floats."""
    image, weight, bias, *_ = convolution.operands
    axes = _axes_of(convolution)
    if axes is None:
        return None
    rank = len(axes)
    filters = size(weight, 0)
    assert isinstance(filters, int)
    counts = [
        tensors.shifted_quotient(size(image, at), 2 * x.padding - x.reach + x.stride, x.stride)
        for at, x in enumerate(axes, 2)
    ]
    tiles = [
        size(image, 0),
        *counts[:-1],
        tensors.shifted_quotient(counts[-1], _PIXELS - 1, _PIXELS),
    ]
    windows = _windows(image, axes, tiles)
    kernels = tensors.tiled(flatten(weight, 1, rank + 1), lanes)
    total = tensors.zeros([size(windows, 0), size(kernels, 0), _PIXELS, lanes])
    product = tensors.linalg("mmt4d", [windows, kernels], total)
    # The barrier frees the windows. At dynamic sizes IREE would hold those of all layers at once.
    result = mlir.awaited(product)

    result = view(result, [*tiles, size(kernels, 0), _PIXELS, lanes])
    result = permute(result, [0, rank + 1, rank + 3, *range(1, rank + 1), rank + 2])
    result = flatten(flatten(result, rank + 2, rank + 3), 1, 2)
    result = narrow(narrow(result, 1, 0, filters), rank + 1, 0, counts[-1])
    if is_tensor(bias):
        result = tensors.aten("add.Tensor", None, result, view(bias, [filters] + [1] * rank), 1)
    return result


def _axes_of(convolution: ir.Operation) -> list[_Axis] | None:
    """Return the axes of a convolution, or None if it is of a kind that is left to IREE."""
    image, weight, _, stride, padding, dilation, *rest, groups = convolution.operands
    shape = shape_of(weight)
    is_transposed = bool(rest) and constant_of(rest[0])
    is_dense = constant_of(groups) == 1 and not is_transposed
    result = shape_of(convolution.results[0])
    is_plain = dtype_of(image) == "f32" and len(result) == len(shape) and 0 not in result
    lists = [list(map(constant_of, each.owner.operands)) for each in (stride, padding, dilation)]
    if not (is_dense and is_plain and all(shape)) or any(None in each for each in lists):
        return None
    rank = len(shape) - 2
    axes = list(map(_Axis, shape[2:], *((each * rank)[:rank] for each in lists)))
    return axes if math.prod(x.kernel / x.stride for x in axes) <= _MOST_COPIES else None


def _windows(image: ir.Value, axes: Sequence[_Axis], tiles: Sequence[Size]) -> ir.Value:
    """Gather the windows of an image as `[tile, channel and place in the kernel, pixel, 1]`."""
    rank = len(axes)
    amounts = [(each.padding, each.padding) for each in axes]
    amounts[-1] = axes[-1].padding, axes[-1].padding + (_PIXELS - 1) * axes[-1].stride
    image = tensors.pad(image, amounts)
    indices = ["d0", f"d{rank + 1}"]
    for at, (axis, count) in enumerate(zip(axes, tiles[1:], strict=True), 1):
        per_tile = _PIXELS if at == rank else 1
        pixel = f"(d{at} * {_PIXELS} + d{2 * rank + 2})" if at == rank else f"d{at}"
        indices.append(f"{pixel} * {axis.stride} + d{rank + 1 + at} * {axis.dilation}")
        if isinstance(count, int):  # MLIR may demand that all of a static axis is read
            image = narrow(image, at + 1, 0, (count * per_tile - 1) * axis.stride + axis.reach)
    empty = tensors.zeros([*tiles, size(image, 1), *(each.kernel for each in axes), _PIXELS])
    windows = flatten(flatten(_gathered(image, indices, empty), rank + 1, 2 * rank + 1), 0, rank)
    return tensors.aten("unsqueeze", [*shape_of(windows), 1], windows, 3)


def _gathered(source: ir.Value, indices: Sequence[str], like: ir.Value) -> ir.Value:
    """Return a tensor whose element at `d0, d1, ...` is the source's at these affine indices."""
    copy = tensors.elementwise(indices, len(shape_of(like)))
    body = "{ ^body(%element: f32, %old: f32): linalg.yield %element : f32 }"
    return tensors.linalg(copy, [source], like, body)
