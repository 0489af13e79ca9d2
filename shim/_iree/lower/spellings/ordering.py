"""Order floats as eager does, where NaN is larger than an infinity. IREE's comparisons skip it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from ...._calls.graph.editing import Emitter, Replacement
from ...._calls.graph.nodes import NodeInfo, value_of
from ..internals import registered_decomposition
from ..rules import aten, overloads_of, rule, spelling

# The max pools that return indices, each with the number of axes that it pools.
POOLS: dict[object, int] = {
    each: rank
    for rank in (1, 2, 3)
    for each in overloads_of(f"max_pool{rank}d_with_indices adaptive_max_pool{rank}d")
}
_DROP_NAN = aten.adaptive_max_pool1d.default, aten.adaptive_max_pool3d.default


def _keys(operand: Tensor) -> Tensor:
    """Finite numbers in the same order. Halving makes room at both ends."""
    x = operand.to(torch.promote_types(operand.dtype, torch.float32))
    largest = torch.finfo(x.dtype).max
    halves = torch.where(x.isinf(), x.sign() * (0.75 * largest), x * 0.5)
    return torch.where(x.isnan(), largest, halves)


def _takes_floats(node: Node) -> bool:
    x = value_of(node.args[0])
    return bool(x.is_floating_point() and x.dim())


@rule("awkward-values", aten.sort.default, aten.argsort.default, aten.topk.default)
def sort(emit: Emitter, node: Node) -> Replacement | None:
    """Sort the keys, and gather the values."""

    def spelt(x: Tensor, *args: object, **kwargs: object) -> list[Tensor]:
        indices = pytree.tree_leaves(NodeInfo(node).target(_keys(x), *args, **kwargs))[-1]
        if node.target is aten.argsort.default:
            return [indices]
        return [x.gather(NodeInfo(node).arguments["dim"] % x.dim(), indices), indices]

    return emit.trace(spelt) if _takes_floats(node) else None


@rule("awkward-values", aten.argmax.default, aten.argmin.default)
def place_of_an_extreme(emit: Emitter, node: Node) -> Replacement | None:
    """Find the largest key. A NaN wins in both directions."""

    def spelt(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        place: Tensor = NodeInfo(node).target(sign * _keys(sign * x), dim, keepdim)
        return place

    sign = 1 if node.target is aten.argmax.default else -1
    return emit.trace(spelt) if _takes_floats(node) else None


@spelling("iree-operators", aten.max.dim)
def largest(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    axis = dim % max(x.dim(), 1)
    return [x.amax(axis, keepdim), x.argmax(axis, keepdim)]


@spelling("awkward-values", aten.min.dim)
def smallest(x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    axis = dim % max(x.dim(), 1)
    return [x.amin(axis, keepdim), x.argmin(axis, keepdim)]


@spelling("awkward-values", aten.min.default)
def smallest_of_all(x: Tensor) -> Tensor:
    """Use `amin`. Up to IREE 3.12, `min` starts from the largest finite number."""
    return x.amin(list(range(x.dim())))


@rule("awkward-values", *POOLS)
def pool_with_indices(emit: Emitter, node: Node) -> Replacement | None:
    """Pool the keys, and gather the values."""

    def spelt(x: Tensor, *args: object, **kwargs: object) -> list[Tensor]:
        first = x.dim() - POOLS[node.target]
        if first == 1:  # IREE needs an axis for the batch
            return [each[0] for each in spelt(x[None], *args, **kwargs)]
        indices = NodeInfo(node).target(_keys(x), *args, **kwargs)[1]
        return [x.flatten(first).gather(first, indices.flatten(first)).view_as(indices), indices]

    reads_indices = any(item.args[1] and item.users for item in node.users)
    is_affected = reads_indices or node.target in _DROP_NAN
    return emit.trace(spelt) if is_affected and _takes_floats(node) else None


@spelling("iree-operators", aten.bucketize.Tensor)
def bucket_of_a_scalar(x: Tensor, boundaries: Tensor, **options: bool) -> Tensor:
    """Give a scalar an axis, since torch's decomposition would read its value."""
    if x.dim():
        raise NotImplementedError("it has an axis")
    bucketize = registered_decomposition(aten.bucketize.Tensor)
    assert bucketize
    buckets: Tensor = bucketize(x[None], boundaries, **options)
    return buckets[0]
