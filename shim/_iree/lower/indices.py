"""Which operands of an operator are indices, and the range that eager allows each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._calls.graph.nodes import NodeInfo, value_of
from .rules import overloads_of

_INTO_ROWS = overloads_of("embedding embedding_bag _embedding_bag _embedding_bag_forward_only")
_WRAP_ALONG_A_DIM = overloads_of("index_fill take_along_dim")
_ALONG_A_DIM = _WRAP_ALONG_A_DIM | overloads_of(
    "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce"
)
_ALONG_EACH_AXIS = overloads_of("index _unsafe_index index_put _unsafe_index_put")
_INTO_ALL_ELEMENTS = overloads_of("take put")
_CLASSIFY = overloads_of(
    """cross_entropy_loss nll_loss nll_loss_nd nll_loss_forward nll_loss2d nll_loss2d_forward
    multi_margin_loss"""
)
_UNPOOL = overloads_of("max_unpool2d max_unpool3d")
_ONE_HOT = overloads_of("one_hot")


class Use(NamedTuple):
    """An operator that takes `indices` into `size` places."""

    node: Node
    indices: Node
    # The tensor that is indexed along `axes`. If there is none, `axes` holds the sizes themselves.
    table: Node | None
    axes: tuple[int | Node, ...]
    may_be_negative: bool = False
    ignored: int | None = None  # an index that is allowed although it is out of range

    @property
    def size(self) -> int | torch.SymInt:
        size = 1
        for each in self.axes:
            size *= value_of(self.table).shape[each] if self.table else value_of(each)
        return size


def uses_in(node: Node) -> Iterator[Use]:
    """Yield the uses of indices in one call. A mask, or a probability for each class, is none."""
    if NodeInfo(node).namespace == "aten":
        for use in _operands_of(node):
            if value_of(use.indices).dtype in (torch.int32, torch.int64):
                yield use


def _operands_of(node: Node) -> Iterator[Use]:
    arguments = NodeInfo(node).arguments
    table = arguments.get("self")
    rank = value_of(table).dim() if torch.is_tensor(value_of(table)) else 0
    indices: Any = arguments.get("index", arguments.get("indices"))
    if node.target in _INTO_ROWS:
        yield Use(node, indices, arguments["weight"], (0,))
    elif node.target in _ALONG_A_DIM | _INTO_ALL_ELEMENTS:
        axis = arguments.get("dim")
        axes = tuple(range(rank)) if axis is None or not rank else (axis % rank,)
        yield Use(node, indices, table, axes, node.target in _WRAP_ALONG_A_DIM | _INTO_ALL_ELEMENTS)
    elif node.target in _CLASSIFY:
        axes = (min(1, rank - 1),) if rank else ()
        yield Use(node, arguments["target"], table, axes, ignored=arguments.get("ignore_index"))
    elif node.target in _UNPOOL:
        yield Use(node, indices, None, tuple(arguments["output_size"]))
    elif node.target in _ONE_HOT and arguments["num_classes"] != -1:
        yield Use(node, arguments["self"], None, (arguments["num_classes"],))
    elif node.target in _ALONG_EACH_AXIS:
        axis = 0
        for index in indices:
            is_mask = index is not None and value_of(index).dtype in (torch.bool, torch.uint8)
            if index is not None:
                yield Use(node, index, table, (axis,), may_be_negative=True)
            axis += value_of(index).dim() if is_mask else 1
