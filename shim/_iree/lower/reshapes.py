"""Reshape dynamic axes in two plain steps. IREE guesses at any other regrouping, often wrongly."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch.fx import Node

from ..._calls.graph.editing import Emitter, Size, restrided
from ..._calls.graph.nodes import NodeInfo, value_of
from .rules import aten, rule

_TAKE_A_SHAPE = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_TAKE_A_TENSOR = (aten.view_as.default, aten.reshape_as.default)


@rule("dynamic-reshapes", *_TAKE_A_SHAPE, *_TAKE_A_TENSOR, aten.unflatten.int)
def reshape(emit: Emitter, node: Node) -> Node | None:
    """Merge the axes that change into one, and split that by sizes of which none is -1."""
    tensor = node.all_input_nodes[0]
    old = NodeInfo(tensor).shape
    new = NodeInfo(node).shape
    start = _common_length(old, new)
    end = _common_length(old[start:][::-1], new[start:][::-1])
    changed = old[start : len(old) - end] + new[start : len(new) - end]
    if all(isinstance(size, int) for size in changed) and not _infers_a_dynamic_size(node):
        return None
    sizes = _explicit_sizes(emit, node, tensor)
    last = len(old) - end - 1
    if last > start:
        tensor = emit(aten.flatten.using_ints, tensor, start, last)
    if NodeInfo(tensor).shape == new:
        return tensor
    result = emit(aten.view.default, tensor, sizes)
    # Torch may trace a size that was given as 4 as `n // (n // 4)`.
    value = value_of(result)
    result.meta["val"] = restrided(value, list(map(value_of, sizes)), value.stride())
    return result


def _common_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(one), len(other)))


def _infers_a_dynamic_size(node: Node) -> bool:
    if node.target not in _TAKE_A_SHAPE:
        return False
    pairs = zip(_given_sizes(node), NodeInfo(node).shape, strict=True)
    return any(given == -1 and not isinstance(size, int) for given, size in pairs)


def _given_sizes(node: Node) -> list[Size]:
    sizes = node.args[-1]
    assert isinstance(sizes, Sequence)
    return [each for each in sizes if isinstance(each, Node | int)]


def _explicit_sizes(emit: Emitter, node: Node, tensor: Node) -> list[Size]:
    if node.target in _TAKE_A_TENSOR:
        return emit.sizes(node.all_input_nodes[-1])
    sizes = _given_sizes(node)
    if node.target is aten.unflatten.int:
        around = emit.sizes(tensor)
        axis = value_of(node.args[1]) % len(around)
        sizes = around[:axis] + sizes + around[axis + 1 :]
    pairs = zip(sizes, NodeInfo(node).shape, strict=True)
    sizes = [traced if isinstance(traced, int) else given for given, traced in pairs]
    if -1 in sizes:
        total = emit.product(emit.sizes(tensor))
        others = emit.product([each for each in sizes if each != -1])
        sizes[sizes.index(-1)] = emit.compute(operator.floordiv, total, others)
    return sizes
