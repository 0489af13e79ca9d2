"""Find turbine's operators that put a tensor on a device."""

from __future__ import annotations

from torch.export import ExportedProgram
from torch.fx import Node


def spans_devices(program: ExportedProgram) -> bool:
    return any(map(names_a_device, program.graph.nodes))


def names_a_device(node: Node) -> bool:
    """Return whether a node is a transfer or a barrier of turbine's, which name a device."""
    return "logical_device" in str(node.target)
