"""Keep sorts apart. IREE lets those of one length reorder the same tensor of indices, in turn."""

from __future__ import annotations

import itertools
import math

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._graph.editing import Emitter, Replacement
from ..._graph.nodes import NodeInfo, value_of
from .rules import aten, rule

_SORTS = (aten.sort.default, aten.argsort.default, aten.topk.default)


@rule("shared-indices", *_SORTS)
def at_a_length_of_its_own(emit: Emitter, node: Node) -> Replacement | None:
    """Pad the sorted axis until no other sort has its length. The padding comes out last."""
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
    """The value that no other one comes after."""
    if dtype.is_floating_point:
        return -math.inf if is_descending else math.inf
    return torch.iinfo(dtype).min if is_descending else torch.iinfo(dtype).max
