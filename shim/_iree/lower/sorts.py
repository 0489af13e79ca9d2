"""Give each sort tensors of its own, which IREE would share or put on the stack."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from iree.compiler import ir
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._calls.graph.editing import Emitter, Replacement
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._patches.steps import step
from . import mlir
from .measured import sizes_of
from .rules import aten, rule

_SORTS = (aten.sort.default, aten.argsort.default, aten.topk.default)


@rule("dynamic-sorts", aten.argsort.default, aten.topk.default)
def as_a_whole_sort(emit: Emitter, node: Node) -> Replacement | None:
    """Sort the whole axis at dynamic sizes, so that `keep_in_memory` reaches both results."""
    arguments = NodeInfo(node).arguments
    axis = arguments["dim"]

    def spelt(x: torch.Tensor, *args: Any, **_: object) -> list[torch.Tensor]:
        if node.target is aten.argsort.default:
            return [x.sort(axis, arguments["descending"]).indices]
        return [aten.slice(each, axis, 0, args[0]) for each in x.sort(axis, arguments["largest"])]

    return emit.trace(spelt) if sizes_of(node) == "dynamic" else None


@step("dynamic-sorts")
def keep_in_memory(function: ir.Operation) -> None:
    """Put a barrier after each dynamic sort. IREE would keep an unread result on the stack."""
    for sort in mlir.operations_in(function, "torch.aten.sort"):
        for result in sort.results if None in mlir.shape_of(sort.results[0]) else ():
            uses = [(use.owner, use.operand_number) for use in result.uses]
            following = ir.InsertionPoint(mlir.operation_after(sort))
            with sort.location, following:
                kept = mlir.awaited(result)
            for user, number in uses:
                user.operands[number] = kept


@rule("shared-indices", *_SORTS)
def at_a_length_of_its_own(emit: Emitter, node: Node) -> Replacement | None:
    """Pad the sorted axis until no other sort has its length. The padding comes out last.

    IREE lets sorts of one length reorder the same tensor of indices, in turn.
    """
    others = [each for each in node.graph.nodes if each.target in _SORTS and each is not node]
    taken = {str(_length(each)) for each in others}
    length = _length(node)
    extra = next(n for n in itertools.count() if str(length + n) not in taken)
    if extra == 0 or str(length) in ("0", "1"):
        return None
    arguments = NodeInfo(node).arguments
    axis = arguments["dim"]
    is_descending = arguments["largest" if node.target is aten.topk.default else "descending"]

    def sort_padded(x: torch.Tensor, *args: object, **kwargs: object) -> list[torch.Tensor]:
        size = x.shape[axis]
        shape = list(x.shape)
        shape[axis] = extra
        padding = x.new_full(shape, _last_value(x.dtype, is_descending))
        padded = torch.cat([x, padding], axis)
        results = pytree.tree_leaves(NodeInfo(node).target(padded, *args, **kwargs))
        if node.target is not aten.topk.default:
            results = [aten.slice(each, axis, 0, size) for each in results]
        # A NaN upsets IREE's order, and must not let an index of the padding out.
        results[-1] = results[-1].clamp(max=size - 1)
        return results

    return emit.trace(sort_padded)


def _length(sort: Node) -> int | torch.SymInt:
    arguments = NodeInfo(sort).arguments
    x: torch.Tensor = value_of(arguments["self"])
    return x.shape[arguments["dim"]] if x.dim() else 1


def _last_value(dtype: torch.dtype, is_descending: bool) -> float:
    """Return the value that no other one comes after."""
    if dtype.is_floating_point:
        return -math.inf if is_descending else math.inf
    return torch.iinfo(dtype).min if is_descending else torch.iinfo(dtype).max
