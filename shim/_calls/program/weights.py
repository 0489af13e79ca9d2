"""A program's weights: their values, their placeholders, and those that it writes to."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..graph.aliasing import written_placeholders
from . import internals
from .aliases import overlapping


class Weights(dict[str, torch.Tensor]):
    """The parameters, buffers and constant tensors of a program, by name."""

    def __init__(self, program: ExportedProgram) -> None:
        held = program.state_dict | program.constants
        super().__init__({name: x for name, x in held.items() if isinstance(x, torch.Tensor)})
        self._program = program

    def placeholders(self) -> dict[Node, str]:
        """Return the name of the weight behind each placeholder that has one."""
        specs = self._program.graph_signature.input_specs
        # A graph begins with its placeholders, in the order of the signature.
        pairs = zip(self._program.graph.nodes, specs, strict=False)
        return {node: spec.target for node, spec in pairs if spec.target}

    def written(self) -> dict[str, torch.Tensor]:
        """Return those that the program writes to."""
        nodes = written_placeholders(self._program)
        names = {name for node, name in self.placeholders().items() if node in nodes}
        return {name: tensor for name, tensor in self.items() if name in names}

    def shared_memory(self, written: Mapping[torch.Tensor, str]) -> str | None:
        """Say which written tensor shares elements with a weight that is read, if any does."""
        read = {name for node, name in self.placeholders().items() if node.users}
        used = {tensor: name for name, tensor in self.items() if name in read}
        for tensor, other in overlapping(written, used):
            return (
                f"{written[tensor]} and {used[other]} share memory, which the program writes. "
                "Keep one of them, and make the view in `forward`"
            )
        return None

    def program_with(self, change: Callable[[torch.Tensor], torch.Tensor]) -> ExportedProgram:
        """Copy the program, with each weight changed. Tied ones are still one."""
        changed = {each: change(each) for each in self.values()}

        def with_changes(holder: Mapping[str, object]) -> dict[str, object]:
            return {name: changed[x] if torch.is_tensor(x) else x for name, x in holder.items()}

        state_dict = with_changes(self._program.state_dict)
        constants = with_changes(self._program.constants)
        return internals.with_values(self._program, state_dict, constants)
