"""Find the inputs that a call must not pass one tensor for.

A functional graph computes the new value of an input and stores it at the end. If another input
is the same tensor, it still has the old value where the model would see the new one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._compat import Leaf
from .inputs import user_inputs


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
        # When each input is first written to, by its number.
        self.written = {
            number: self._first_write(node, new_values[node])
            for number, node in enumerate(self._inputs)
            if node in new_values
        }

    def conflicts(self, leaves: Sequence[Leaf]) -> Iterator[tuple[int, int]]:
        """The numbers of an input that is written to, and of one that would miss it."""
        holders: dict[int, list[int]] = {}
        for number, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                holders.setdefault(_address(leaf), []).append(number)
        for number, time in self.written.items():
            for other in holders.get(_address(leaves[number]), ()):
                if other != number and (other in self.written or self._is_read_after(other, time)):
                    yield number, other

    def _first_write(self, placeholder: torch.fx.Node, node: torch.fx.Node) -> int:
        """Follow a new value back to its first write, through the first input of each step."""
        while node.all_input_nodes and node.all_input_nodes[0] is not placeholder:
            node = node.all_input_nodes[0]
        return self._order[node] if node.all_input_nodes else 0

    def _is_read_after(self, number: int, time: int) -> bool:
        return any(
            self._order[user] > time or getattr(user.target, "is_view", False)
            for user in self._inputs[number].users
            if user.target is not torch.ops.aten.sym_size.int
        )


def _address(leaf: object) -> int:
    return (isinstance(leaf, torch.Tensor) and _compat.address_of(leaf)) or id(leaf)
