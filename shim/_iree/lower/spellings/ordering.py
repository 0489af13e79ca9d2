"""Order floats as eager does, where NaN is larger than an infinity. IREE's comparisons skip it."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from ...._compat import arguments_of, target_of
from ...._graph.editing import Emitter, Replacement, aten, value_of
from ..rules import overloads_of, rule, spelling

_POOLS = overloads_of("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")


def _keys(operand: Tensor) -> Tensor:
    """Finite numbers in the same order. Halving makes room at the top."""
    x = operand.to(torch.promote_types(operand.dtype, torch.float32))
    largest = torch.finfo(x.dtype).max
    return torch.where(x.isnan(), largest, torch.where(x == math.inf, 0.75 * largest, x * 0.5))


def _takes_floats(node: Node) -> bool:
    x = value_of(node.args[0])
    return bool(x.is_floating_point() and x.dim())


@rule("awkward-values", aten.sort.default, aten.argsort.default, aten.topk.default)
def sort(emit: Emitter, node: Node) -> Replacement | None:
    """Sort the keys, and gather the values."""

    def spelt(x: Tensor, *args: object, **kwargs: object) -> list[Tensor]:
        indices = pytree.tree_leaves(target_of(node)(_keys(x), *args, **kwargs))[-1]
        if node.target is aten.argsort.default:
            return [indices]
        return [x.gather(arguments_of(node)["dim"] % x.dim(), indices), indices]

    return emit.trace(spelt) if _takes_floats(node) else None


@rule("awkward-values", aten.argmax.default, aten.argmin.default)
def place_of_an_extreme(emit: Emitter, node: Node) -> Replacement | None:
    """Find the largest key. A NaN wins in both directions."""

    def spelt(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        place: Tensor = target_of(node)(sign * _keys(sign * x), dim, keepdim)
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


@rule("awkward-values", *_POOLS)
def pool_with_indices(emit: Emitter, node: Node) -> Replacement | None:
    """Take the indices from a pool of the keys."""

    def spelt(x: Tensor, *args: object, **kwargs: object) -> list[Tensor]:
        pool = target_of(node)
        return [pool(x, *args, **kwargs)[0], pool(_keys(x), *args, **kwargs)[1]]

    reads_indices = any(item.args[1] and item.users for item in node.users)
    return emit.trace(spelt) if reads_indices and _takes_floats(node) else None
