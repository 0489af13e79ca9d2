"""A copy of a program that gives the tensors inside it, for a search among its operators."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.export import graph_signature as signatures
from torch.fx import Node

from ..._calls.graph.editing import Emitter
from ..._calls.graph.nodes import value_of
from ..._calls.graph.programs import Graphs, editable
from ..devices import names_a_device
from ..lower.rules import aten


def tensor_nodes(program: ExportedProgram) -> list[Node]:
    """Return the calls whose result is one tensor, and is read."""
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return [node for node in calls if torch.is_tensor(value_of(node)) and node.users]


def giving(program: ExportedProgram, nodes: Sequence[Node]) -> ExportedProgram:
    """Return a copy that gives these nodes, takes its weights as inputs, and runs on one device."""
    copy = editable(program)
    copied = {node.name: node for node in copy.graph.nodes}
    for node in filter(names_a_device, copy.graph.nodes):
        Emitter(node).become(aten.clone.default, node.args[1])
    Graphs(copy).output.args = (tuple(copied[node.name] for node in nodes),)
    for node in reversed(copy.graph.nodes):
        if node.op == "call_function" and not node.users:
            copy.graph.erase_node(node)
    signature = copy.graph_signature
    signature.input_specs = [
        signatures.InputSpec(signatures.InputKind.USER_INPUT, spec.arg, None)
        for spec in signature.input_specs
    ]
    signature.output_specs = [
        signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, argument, None)
        for argument in (signatures.TensorArgument(node.name) for node in nodes)
    ]
    return copy
