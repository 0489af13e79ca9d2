"""Find the inputs that a call must not pass overlapping tensors for.

A functional graph computes the new value of an input and stores it at the end. If another input
shares that memory, it still has the old value where the model would see the new one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from ... import _compat
from ..._specs.programs.inputs import user_inputs
from ..graph.nodes import NodeInfo


class Aliases:
    """The inputs that a graph writes to, and when."""

    def __init__(self, program: ExportedProgram) -> None:
        self._inputs = user_inputs(program)
        self._order = {node: place for place, node in enumerate(program.graph.nodes)}
        nodes = {node.name: node for node in self._order}
        new_values = {
            nodes.get(target): nodes[name]
            for name, target in program.graph_signature.user_inputs_to_mutate.items()
        }
        # For each written input's number, the point in the graph at which it is first written.
        self.written = {
            number: self._first_write(node, new_values[node])
            for number, node in enumerate(self._inputs)
            if node in new_values
        }

    def conflicts(self, leaves: Sequence[Any]) -> Iterator[tuple[int, int]]:
        """Yield the numbers of an input that is written to, and of one that would miss it."""
        holders: dict[int, list[int]] = {}
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                holders.setdefault(_memory_of(leaf), []).append(number)
        for number, time in self.written.items():
            for other in holders.get(_memory_of(leaves[number]), ()):
                is_missed = other in self.written or self._is_read_after(other, time)
                if other != number and is_missed and _overlap(leaves[number], leaves[other]):
                    yield number, other

    def _first_write(self, placeholder: torch.fx.Node, node: torch.fx.Node) -> int:
        """Follow a new value back to its first write, through the first input of each step."""
        while node.all_input_nodes and node.all_input_nodes[0] is not placeholder:
            node = node.all_input_nodes[0]
        return self._order[node] if node.all_input_nodes else 0

    def _is_read_after(self, number: int, time: int) -> bool:
        return any(
            self._order[user] > time or NodeInfo(user).is_view
            for user in self._inputs[number].users
            if user.target is not torch.ops.aten.sym_size.int
        )


def _memory_of(leaf: object) -> int:
    """Return a number that the views of one storage have in common."""
    if isinstance(leaf, torch.Tensor) and _compat.address_of(leaf):
        return leaf.untyped_storage().data_ptr()
    return id(leaf)


def overlapping(
    tensors: Iterable[torch.Tensor], others: Iterable[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each pair of two different tensors, one from each side, that share an element."""
    holders: dict[int, list[torch.Tensor]] = {}
    for other in others:
        holders.setdefault(_memory_of(other), []).append(other)
    for tensor in tensors:
        for other in holders.get(_memory_of(tensor), ()):
            if tensor is not other and _overlap(tensor, other):
                yield tensor, other


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Return whether two views of one storage share an element. Their rows may interleave."""
    if one is other:
        return True
    starts = [each.data_ptr() for each in (one, other)]
    ends = [start + _bytes_spanned(x) for start, x in zip(starts, (one, other), strict=True)]
    if max(starts) >= min(ends):
        return False
    width = one.element_size()
    if width != other.element_size():
        return True
    marks = torch.zeros((max(ends) - min(starts)) // width, dtype=torch.bool, device="cpu")
    ours, theirs = (
        marks.as_strided(each.shape, each.stride(), (start - min(starts)) // width)
        for start, each in zip(starts, (one, other), strict=True)
    )
    ours.fill_(True)
    return bool(theirs.any())


def _bytes_spanned(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0
