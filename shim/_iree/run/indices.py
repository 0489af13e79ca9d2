"""Name the input, and its value, that is an index out of range. A binary can name neither."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.program.calls import CallCheck
from ..._calls.sizes.expressions import Shapes
from ..._errors import Problems
from ..devices import names_a_device
from ..lower.indices import uses_in
from ..lower.rules import aten, overloads_of

_COPIES = overloads_of("clone _to_copy _unsafe_view repeat flip") | {
    torch.ops.prims.convert_element_type.default,
    operator.getitem,
}


class Indices:
    """The uses of a program's inputs as indices, directly or through views and copies."""

    def __init__(self, check: CallCheck) -> None:
        self._check = check
        self._inputs = {node: leaf for leaf, node in enumerate(check.placeholders)}
        self._symbols = check.symbols
        uses = (use for node in check.program.graph.nodes for use in uses_in(node))
        distinct = {(x.indices, str(x.size), x.may_be_negative, x.ignored): x for x in uses}
        self._uses = [x for x in distinct.values() if self._leaf_behind(x.indices) is not None]

    def add_problems(self, leaves: Sequence[object], problems: Problems) -> None:
        """Add a problem for each use in which a call has an index out of range."""
        shapes = self._check.shapes_of(leaves)
        for use in self._uses:
            values = self._value(use.indices, leaves, shapes)
            limit = self._number(use.size, shapes)
            assert isinstance(values, torch.Tensor)
            least = -limit if use.may_be_negative else 0
            outside = values[((values < least) | (values >= limit)) & (values != use.ignored)]
            if outside.numel():
                allowed = f"an index from {least} to {limit - 1}"
                path = self._check.leaves[self._leaf_behind(use.indices) or 0].path
                problems.add(
                    path, f"holds {outside[0]}, and must be {allowed} for {NodeInfo(use.node)}"
                )

    def _leaf_behind(self, node: Node) -> int | None:
        """Return the input whose values the node holds, if no operator has computed with them."""
        while node not in self._inputs:
            only_moves = node.target in _COPIES or NodeInfo(node).is_view
            if not (only_moves or names_a_device(node)) or not node.all_input_nodes:
                return None
            node, *others = node.all_input_nodes
            if not all(self._is_known(value_of(each)) for each in others):
                return None
        return self._inputs[node]

    def _is_known(self, size: object) -> bool:
        return isinstance(size, torch.SymInt) and self._symbols.restate_or_none(size) is not None

    def _value(self, node: Node, leaves: Sequence[object], shapes: Shapes) -> object:
        if node in self._inputs:
            return leaves[self._inputs[node]]
        if isinstance(value_of(node), torch.SymInt):
            return self._number(value_of(node), shapes)
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._value(x, leaves, shapes))  # type: ignore[arg-type,return-value]
        is_a_view = node.target in (aten.view.default, aten._unsafe_view.default)
        # A call's tensor may have strides that a view cannot take.
        function = aten.reshape.default if is_a_view else NodeInfo(node).target
        return function(*args, **kwargs)

    def _number(self, size: int | torch.SymInt, shapes: Shapes) -> int:
        """Evaluate a size. One that depends on data is not known here, and sets no limit."""
        is_known = isinstance(size, int) or self._is_known(size)
        return self._symbols.size_at(size, shapes) if is_known else 2**62
