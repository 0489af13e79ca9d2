"""The sizes at which an operator that takes a number made of sizes starts to do something else."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils import _pytree as pytree

from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.graph.programs import Graphs
from ..._calls.program.calls import CallCheck
from ..._calls.sizes.expressions import Expr

# These arguments are the shape of a result, which the second call varies anyway.
_SHAPES = frozenset({"size", "sizes", "shape", "output_size", "stride"})
_LARGEST = {torch.float16: 65504, torch.int8: 127, torch.uint8: 255, torch.int16: 32767}


def of(check: CallCheck) -> list[Expr]:
    """Conditions on a call's sizes that turn at 0, at an axis's length, or at a dtype's limit."""
    found = (each for node in Graphs(check.program).calls() for each in _of_node(node, check))
    return list(dict.fromkeys(found))


def _of_node(node: torch.fx.Node, check: CallCheck) -> Iterator[Expr]:
    if not NodeInfo(node).gives_tensors:
        return
    arguments = NodeInfo(node).arguments
    operands = pytree.tree_leaves([x for name, x in arguments.items() if name not in _SHAPES])
    values = list(map(value_of, operands))
    numbers = [check.symbols.restate_or_none(x) for x in values if isinstance(x, torch.SymInt)]
    tensors = list(filter(torch.is_tensor, values))
    # A pointwise operator does not set its number against an axis.
    shape = tensors[0].shape if tensors and not NodeInfo(node).has_tag(torch.Tag.pointwise) else ()
    limits = [*map(check.symbols.restate_or_none, shape), *(_LARGEST.get(x.dtype) for x in tensors)]
    for number in (each for each in numbers if isinstance(each, tuple)):
        yield "<", number, 0
        for limit in limits:
            if limit is not None and limit != number:
                yield ">", ("abs", number), limit
