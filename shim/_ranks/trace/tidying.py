"""Shorten the first trace of a rank. Each later step, up to the binary, pays for every node."""

from __future__ import annotations

import math
import operator

import torch
from torch.fx import Graph, Node

from ..._calls.graph.nodes import NodeInfo, value_of

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def tidy(graph: Graph) -> None:
    """Erase what tracing below DTensor has added to the model's own operators."""
    _erase_dead_code(graph)
    # An operator such as `t_` changes a view and not its base, which must then stay two tensors.
    if not any(NodeInfo(node).has_tag(torch.Tag.inplace_view) for node in graph.nodes):
        for node in graph.nodes:
            _restore_linear(node)
            _skip_idle_view(node)
        _erase_dead_code(graph)
    for node in graph.nodes:  # 2.13 and 2.14 record one `mul` of three sizes
        if node.target is operator.mul and len(node.args) > 2:
            node.target = math.prod
            node.args = (node.args,)


def _erase_dead_code(graph: Graph) -> None:
    """Erase the pure nodes that nothing reads.

    To learn a result's shape, DTensor calls each operator on empty tensors of the whole size.
    """
    for node in reversed(graph.nodes):
        if NodeInfo(node).namespace == "aten":
            schema = NodeInfo(node).schema
            is_pure = bool(schema.returns) and not schema.is_mutable
        else:
            is_size = isinstance(value_of(node), torch.SymInt | torch.SymBool)
            is_pure = is_size or node.target is operator.getitem
        if is_pure and node.op == "call_function" and not node.users:
            graph.erase_node(node)


def _restore_linear(node: Node) -> None:
    """Make one `linear` again of the four nodes in `view(mm(view(x), t(weight)))`."""
    product = node.prev
    if not (node.target in _RESHAPES and list(product.users) == [node]):
        return
    if product.target is not aten.mm.default or len(product.all_input_nodes) != 2:
        return
    rows, transposed = product.all_input_nodes
    if rows.target not in _RESHAPES or transposed.target is not aten.t.default:
        return
    x = rows.all_input_nodes[0]
    weight = transposed.all_input_nodes[0]
    features, width = _sizes_of(weight)
    batch = _sizes_of(node)[:-1]
    if _sizes_of(x) == [*batch, width] and _sizes_of(node) == [*batch, features]:
        node.target = aten.linear.default
        node.args = (x, weight)


def _skip_idle_view(node: Node) -> None:
    """Let the users of a view that changes nothing read its base. A result stays as it is."""
    if node.target in _RESHAPES:
        base = node.all_input_nodes[0]
        is_idle = _layout_of(base) == _layout_of(node)
        if is_idle and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(base)


def _sizes_of(node: Node) -> list[str]:
    """Return a tensor's sizes as text, which can be compared without a guard."""
    return list(map(str, value_of(node).shape))


def _layout_of(node: Node) -> list[str]:
    return [*_sizes_of(node), *map(str, value_of(node).stride())]
