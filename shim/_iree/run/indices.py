"""Refuse an input that is used as an index and is out of range. IREE would read stray memory."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from ... import _compat
from ..._errors import Problems
from ..._graph.editing import aten, value_of
from ..._graph.programs import names_a_device
from ..._program.inputs import traced_inputs, user_inputs
from ..._sizes.expressions import Shapes, evaluator
from ..._sizes.lines import described
from ..._sizes.shape_env import Symbols
from ..lower.rules import overloads_of

_INTO_ROWS = overloads_of("embedding embedding_bag _embedding_bag _embedding_bag_forward_only")
_ALONG_A_DIM = overloads_of(
    """index_select gather scatter scatter_add scatter_reduce index_add index_copy index_fill
    index_reduce"""
)
_ALONG_EACH_AXIS = overloads_of("index _unsafe_index index_put _unsafe_index_put")
_INDEXING = _INTO_ROWS | _ALONG_A_DIM | _ALONG_EACH_AXIS
_COPIES = overloads_of("clone _to_copy _unsafe_view repeat flip") | {
    torch.ops.prims.convert_element_type.default,
    operator.getitem,
}


class _Use(NamedTuple):
    """An operator that takes `indices` along an axis of `size`."""

    node: Node
    indices: Node
    size: int | torch.SymInt
    may_be_negative: bool


class Indices:
    """The uses of a program's inputs as indices, directly or through views and copies."""

    def __init__(self, program: ExportedProgram) -> None:
        self._inputs = {node: leaf for leaf, node in enumerate(user_inputs(program))}
        self._symbols = Symbols(traced_inputs(program))
        uses = (use for node in program.graph.nodes for use in _uses_in(node))
        distinct = {(x.indices, str(x.size), x.may_be_negative): x for x in uses}
        self._uses = [x for x in distinct.values() if self._leaf_behind(x.indices) is not None]

    def add_problems(
        self, leaves: Sequence[object], shapes: Shapes, paths: Sequence[str], problems: Problems
    ) -> None:
        """Add a problem for each use in which a call has an index out of range."""
        for node, index, size, may_be_negative in self._uses:
            values = self._value(index, leaves, shapes)
            limit = self._number(size, shapes)
            assert isinstance(values, torch.Tensor)
            least = -limit if may_be_negative else 0
            outside = values[(values < least) | (values >= limit)]
            if outside.numel():
                allowed = f"an index from {least} to {limit - 1}"
                path = paths[self._leaf_behind(index) or 0]
                problems.add(
                    path, f"holds {outside[0]}, and must be {allowed} for {described(node)}"
                )

    def _leaf_behind(self, node: Node) -> int | None:
        """The input whose values the node holds, if no operator has computed with them."""
        while node not in self._inputs:
            only_moves = node.target in _COPIES or getattr(node.target, "is_view", False)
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
        function = aten.reshape.default if is_a_view else _compat.target_of(node)
        return function(*args, **kwargs)

    def _number(self, size: int | torch.SymInt, shapes: Shapes) -> int:
        """Evaluate a size. One that depends on data is not known here, and sets no limit."""
        expr = self._symbols.restate_or_none(size)
        return 2**62 if expr is None else int(evaluator(expr)(shapes))


def _uses_in(node: Node) -> Iterator[_Use]:
    if node.target not in _INDEXING:
        return
    arguments = _compat.arguments_of(node)
    if node.target in _INTO_ROWS:
        yield _Use(node, arguments["indices"], value_of(arguments["weight"]).shape[0], False)
        return
    shape = value_of(arguments["self"]).shape or (1,)
    if node.target in _ALONG_A_DIM:
        wraps = _compat.target_of(node).overloadpacket is aten.index_fill
        yield _Use(node, arguments["index"], shape[arguments["dim"]], wraps)
        return
    axis = 0
    for index in arguments["indices"]:
        is_mask = index is not None and value_of(index).dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            yield _Use(node, index, shape[axis], True)
        axis += value_of(index).dim() if is_mask else 1
