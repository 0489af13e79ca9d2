"""The one form of a rule, and how rules are applied to a graph."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._calls.graph.editing import Emitter, Replacement
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._compat import Operator
from ..._errors import refusals_of
from ..._patches import is_in_force

aten = torch.ops.aten

# Adds nodes ahead of the given one, and returns what takes its place. None leaves it as it is.
Rewrite = Callable[[Emitter, Node], Replacement | None]


class Rule(NamedTuple):
    """A rewrite of the calls of some operators."""

    patch: str  # the id of its patch, which has its releases of IREE
    overloads: Collection[object] | None  # None for all of torch's own operators
    rewrite: Rewrite


class Table(dict[object, list[Rule]]):
    """The rules that are in force for each operator, in order."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = [each for each in rules if is_in_force(each.patch)]

    def __missing__(self, target: object) -> list[Rule]:
        is_torchs = getattr(target, "namespace", None) in ("aten", "prims")
        self[target] = [
            x for x in self._rules if (is_torchs if x.overloads is None else target in x.overloads)
        ]
        return self[target]


def rule(id: str, *overloads: object) -> Callable[[Rewrite], Rule]:
    """Make a rule of a function that edits the graph. `id` names its patch."""
    return lambda rewrite: Rule(id, frozenset(overloads) or None, rewrite)


def spelling(id: str, *overloads: object) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function of tensors, which takes the operator's own arguments.

    The function raises `NotImplementedError` for arguments that it is not for. It needs a
    message, since torch's tracer reads one.
    """

    def as_rule(function: Callable[..., Any]) -> Rule:
        def rewrite(emit: Emitter, node: Node) -> Replacement | None:
            try:
                return emit.trace(function)
            except NotImplementedError:
                return None

        return rule(id, *overloads)(rewrite)

    return as_rule


def overloads_of(names: str) -> frozenset[Operator]:
    """Return all overloads of these operators of aten. An older torch may lack one of them."""
    packets = (getattr(aten, name) for name in names.split() if hasattr(aten, name))
    return frozenset(getattr(each, overload) for each in packets for overload in each.overloads())


def apply(table: Table, graph: torch.fx.Graph) -> None:
    """Rewrite each node by the first rule that will, and then the nodes that this has added."""
    traced_with = {node: _static_axes_of_inputs(node) for node in graph.nodes}
    for node, before in traced_with.items():
        # A rule may find a size static that torch could not, and IREE's types must then agree.
        if _static_axes_of_inputs(node) != before and _follows_from_shapes(node):
            Emitter(node).renew_value()
        _rewrite(table, node, frozenset())


def _static_axes_of_inputs(node: Node) -> list[list[bool]]:
    values = pytree.tree_leaves(list(map(value_of, node.all_input_nodes)))
    return [[type(size) is int for size in x.shape] for x in values if torch.is_tensor(x)]


def _follows_from_shapes(node: Node) -> bool:
    """Return whether the node gives tensors, whose shapes do not depend on data."""
    info = NodeInfo(node)
    if not (info.is_operator or node.target is operator.getitem):
        return False
    depends_on_data = info.has_tag(torch.Tag.dynamic_output_shape)
    # An item of a node that has been replaced is erased, and has lost its inputs.
    is_erased = not node.all_input_nodes
    return info.gives_tensors and not depends_on_data and not is_erased


def _rewrite(table: Table, node: Node, lineage: frozenset[object]) -> None:
    """Rewrite one node, and then the nodes that this adds.

    `lineage` has the steps that led to the node. None is taken twice, so that rewriting ends.
    """
    for each in table[node.target]:
        step = each.rewrite, node.target
        if step in lineage:
            continue
        previous = node.prev
        with refusals_of(each.patch):
            replacement = each.rewrite(Emitter(node), node)
        if replacement is not None:
            added = list(itertools.takewhile(lambda x: x is not node, _nodes_after(previous)))
            Emitter(node).replace(replacement)
            for new in added:
                if NodeInfo(new).is_operator or NodeInfo(new).is_higher_order:
                    _rewrite(table, new, lineage | {step})
            return


def _nodes_after(node: Node) -> Iterator[Node]:
    while True:
        node = node.next
        yield node
