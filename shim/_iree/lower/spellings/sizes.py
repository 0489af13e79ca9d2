"""Operators that take a number which is computed from sizes, and may have any sign or magnitude."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from ...._calls.graph.editing import Emitter, Replacement
from ...._calls.graph.nodes import NodeInfo, value_of
from ...errors import LoweringError
from ..measured import sizes_of
from ..rules import aten, overloads_of, rule
from . import indexing

_CONVOLUTIONS = overloads_of(
    """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    _convolution _convolution_mode"""
)
_ADAPTIVE_POOLS = overloads_of(
    """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d
    _adaptive_avg_pool3d"""
)


@rule("size-operands", aten.pad.default, aten.constant_pad_nd.default)
def pad(emit: Emitter, node: Node) -> Replacement | None:
    """Pad by an amount that may be negative. IREE would then write beyond its tensor."""
    arguments = NodeInfo(node).arguments
    amounts = list(map(value_of, arguments["pad"]))
    is_plain = all(type(each) is int for each in amounts)
    is_safe = is_plain and (min(amounts, default=0) >= 0 or sizes_of(node) == "static")
    if is_safe or arguments.get("mode", "constant") != "constant":
        return None

    def spelt(x: Tensor, amounts: Sequence[int], *rest: object, **named: object) -> Tensor:
        value = [0, *(each for each in (*rest, *named.values()) if each not in ("constant", None))]
        for number, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            x = _padded(x, x.dim() - number, *pair, value[-1])
        return x

    return emit.trace(spelt)


def _padded(x: Tensor, axis: int, before: int, after: int, value: object) -> Tensor:
    """Pad one axis by a gather, in which each new place reads one element of padding."""
    later_axes = [0, 0] * (x.dim() - 1 - axis)
    result: Tensor
    if type(before) is type(after) is int and min(before, after) >= 0:
        result = (
            aten.constant_pad_nd(x, [*later_axes, before, after], value) if before + after else x
        )
        return result
    length = x.shape[axis]
    places = torch.arange(length + before + after, device=x.device) - before
    is_inside = (places >= 0).logical_and(places < length)
    padded: Tensor = aten.constant_pad_nd(x, [*later_axes, 1, 0], value)
    return padded.index_select(axis, torch.where(is_inside, places + 1, 0))


@rule("size-operands", aten.roll.default)
def roll(emit: Emitter, node: Node) -> Replacement | None:
    """Roll by a dynamic shift. IREE does nothing once that exceeds the axis."""
    is_dynamic = _is_dynamic(NodeInfo(node).arguments["shifts"])
    return indexing.roll.rewrite(emit, node) if is_dynamic else None


@rule("size-operands", *_CONVOLUTIONS)
def convolution(emit: Emitter, node: Node) -> Replacement | None:
    """Pad apart by a dynamic amount, which IREE's convolution gets wrong."""
    arguments = NodeInfo(node).arguments
    is_transposed = arguments.get("transposed", "transpose" in str(node.target))
    _refuse_dynamic(node, "dilation", *["padding"] * is_transposed)
    if not _is_dynamic(arguments["padding"]):
        return None
    rank = value_of(arguments["weight"]).dim() - 2
    per_axis = (list(arguments["padding"]) * rank)[:rank]
    amounts = [each for each in reversed(per_axis) for _ in ("before", "after")]
    padded = emit(aten.constant_pad_nd.default, arguments["input"], amounts)
    changed = arguments | {"input": padded, "padding": [0] * rank}
    return emit(NodeInfo(node).target, *changed.values())


@rule("size-operands", *overloads_of("dist multi_margin_loss norm"))
def power_of_a_norm(emit: Emitter, node: Node) -> None:
    """Refuse a dynamic `p`, for which torch's decompositions choose a formula only once."""
    _refuse_dynamic(node, "p")


@rule("size-operands", *_ADAPTIVE_POOLS)
def pool_to_a_dynamic_size(emit: Emitter, node: Node) -> None:
    """Make the binary refuse an output size of 0, by which it would divide."""
    for size in map(value_of, NodeInfo(node).arguments["output_size"]):
        bool(size > 0)  # the answer becomes a condition of the program


@rule("size-operands", aten.pow.Scalar)
def power_of_a_size(emit: Emitter, node: Node) -> None:
    """Make the binary refuse a base that the result's float16 cannot hold."""
    base = value_of(node.args[0])
    if _is_dynamic(base) and value_of(node).dtype is torch.float16:
        limit = int(torch.finfo(torch.float16).max)
        bool(-limit <= base <= limit)  # the answers become conditions of the program


def _is_dynamic(argument: object) -> bool:
    values = map(value_of, pytree.tree_leaves(argument))
    return any(isinstance(each, torch.SymInt | torch.SymFloat) for each in values)


def _refuse_dynamic(node: Node, *names: str) -> None:
    for name in names:
        if _is_dynamic(NodeInfo(node).arguments[name]):
            raise LoweringError.of(f"`{name}` depends on a dynamic size in {NodeInfo(node)}")
