"""Keep complex numbers as pairs of floats. IREE cannot always view one as the other."""

from __future__ import annotations

import torch
from torch.fx import Node

from ..._calls.graph.editing import Emitter
from ..._calls.graph.nodes import NodeInfo, value_of
from .rules import aten, overloads_of, rule

_PARTS = {aten.real.default: 0, aten.imag.default: 1}
_VIEWS = (aten.slice.Tensor, aten.select.int, aten.transpose.int, aten.unsqueeze.default)
_COPIES = overloads_of("clone contiguous alias")


@rule("iree-operators", aten.view_as_real.default, aten.abs.default, *_PARTS, *_VIEWS, *_COPIES)
def read_as_pairs(emit: Emitter, node: Node) -> Node | None:
    """Read the pairs that a complex tensor was made from, in place of that tensor."""
    source = node.all_input_nodes[0]
    if source.target is not aten.view_as_complex.default:
        return None
    pairs = source.all_input_nodes[0]
    if node.target in _PARTS:
        return emit(aten.select.int, pairs, -1, _PARTS[node.target])
    if node.target is aten.abs.default:
        squares = emit(aten.mul.Tensor, pairs, pairs)
        return emit(aten.sqrt.default, emit(aten.sum.dim_IntList, squares, [-1]))
    if node.target in _VIEWS:
        rank = max(value_of(source).dim(), value_of(node).dim())
        info = NodeInfo(node)
        _, *rest = (x % rank if "dim" in name else x for name, x in info.arguments.items())
        pairs = emit(info.target, pairs, *rest)
    copy = emit(aten.clone.default, pairs, memory_format=torch.contiguous_format)
    if node.target is aten.view_as_real.default:
        return copy
    return emit(aten.view_as_complex.default, copy)


def erase_unused(graph: torch.fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.view_as_complex.default and not node.users:
            graph.erase_node(node)
