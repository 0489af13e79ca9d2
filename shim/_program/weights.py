"""Find a program's weights among its placeholders, and those that it writes to.

A weight is a parameter, a buffer or a constant tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from .._compat import tensors_of
from .._graph.aliasing import written_placeholders
from .aliases import share_elements


def weight_names(program: ExportedProgram) -> dict[Node, str]:
    """The name of the weight behind each placeholder that has one."""
    # A graph begins with its placeholders, in the order of the signature.
    pairs = zip(program.graph.nodes, program.graph_signature.input_specs, strict=False)
    return {node: spec.target for node, spec in pairs if spec.target}


def written_weights(program: ExportedProgram) -> list[str]:
    """The names of the weights that a program writes to."""
    written = written_placeholders(program)
    return [name for node, name in weight_names(program).items() if node in written]


def shared_memory(
    programs: Sequence[ExportedProgram], written: Mapping[torch.Tensor, str]
) -> str | None:
    """Say which written tensor shares elements with another that the programs read, if any does."""
    used: dict[torch.Tensor, str] = {}
    for program in programs:
        read = {name for node, name in weight_names(program).items() if node.users}
        used |= {x: name for name, x in tensors_of(program).items() if name in read}
    for (tensor, name), other in itertools.product(written.items(), used):
        if tensor is not other and share_elements(tensor, other):
            return (
                f"{name} and {used[other]} share memory, which the program writes. "
                "Keep one of them, and make the view in `forward`"
            )
    return None
