"""Convolutions of a kind that IREE cannot compile, by those that it can."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from ...._calls.graph.editing import Emitter, Replacement
from ...._calls.graph.nodes import NodeInfo, value_of
from ..measured import sizes_of
from ..rules import aten, overloads_of, rule


@rule(
    "iree-operators", *overloads_of("conv_transpose1d conv_transpose2d"), aten.convolution.default
)
def grouped_transposed(emit: Emitter, node: Node) -> Replacement | None:
    """Spread the pixels apart, and convolve them with the mirrored kernels of each group."""
    arguments = NodeInfo(node).arguments
    groups = arguments["groups"]
    rank: int = value_of(arguments["weight"]).dim() - 2
    if groups == 1 or not arguments.get("transposed", True) or rank > 2:
        return None

    def per_axis(name: str) -> list[int]:
        return (list(arguments[name]) * rank)[:rank]

    def spelt(x: Tensor, weight: Tensor, bias: Tensor | None = None, *_: object) -> Tensor:
        options = map(per_axis, ("stride", "padding", "output_padding", "dilation"))
        for axis, kernel, *own in zip(range(-rank, 0), weight.shape[2:], *options, strict=True):
            x = _spread(x, axis, kernel, own)
        by_group = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        kernels = by_group.flip(list(range(2, 2 + rank)))
        convolve = functional.conv1d if rank == 1 else functional.conv2d
        return convolve(x, kernels, bias, dilation=per_axis("dilation"), groups=groups)

    return emit.trace(spelt)


@rule("iree-operators", aten.conv1d.default, aten.conv2d.default)
def in_plain_steps(emit: Emitter, node: Node) -> Replacement | None:
    """At dynamic sizes, add the bias of a grouped convolution apart, and cut off unread pixels."""
    x, weight, bias, stride, padding, dilation, groups = NodeInfo(node).arguments.values()
    if sizes_of(node) == "static":
        return None
    shape = value_of(weight).shape
    rank = len(shape) - 2
    padding, dilation = ((list(each) * rank)[:rank] for each in (padding, dilation))
    read = x
    for axis in range(-rank, 0):
        length, count = value_of(x).shape[axis], value_of(node).shape[axis]
        reach = (shape[axis] - 1) * dilation[axis] + 1
        # IREE drops a result's axis of size 1, and then reads all of that axis as one window.
        if type(length) is type(count) is int and count == 1 and length + 2 * padding[axis] > reach:
            amounts = [0, 0] * (-1 - axis) + [padding[axis]] * 2
            padded = emit(aten.constant_pad_nd.default, read, amounts) if any(amounts) else read
            read = emit(aten.slice.Tensor, padded, axis, 0, reach)
            padding[axis] = 0
    apart = bias if groups > 1 and shape[1] > 1 else None
    if read is x and apart is None:
        return None
    options = stride, padding, dilation, groups
    result = emit(NodeInfo(node).target, read, weight, None if apart else bias, *options)
    if apart is None:
        return result
    return emit(aten.add.Tensor, result, emit(aten.view.default, apart, [-1] + [1] * rank))


def _spread(x: Tensor, axis: int, kernel: int, options: Sequence[int]) -> Tensor:
    """Put zeros between the pixels of one axis, and around them."""
    stride, padding, output_padding, dilation = options
    later_axes = [0, 0] * (-1 - axis)
    if stride > 1:
        x = functional.pad(x.unsqueeze(axis), [*later_axes, 0, stride - 1]).flatten(axis - 1, axis)
    around = (kernel - 1) * dilation - padding
    return functional.pad(x, [*later_axes, around, around + output_padding - (stride - 1)])
