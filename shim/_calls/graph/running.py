"""Run the graph of a program in eager, without the checks of its module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind


def graph_inputs(
    program: ExportedProgram, leaves: Sequence[Any], weights: Mapping[str, Any]
) -> list[Any]:
    """Return a value for each placeholder, from the leaves of a call and the weights by name."""
    rest = iter(leaves)
    inputs = []
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(next(rest))
        else:
            # An input without a target is a token that orders effects, for which torch passes an
            # empty tensor.
            inputs.append(weights.get(spec.target) if spec.target else torch.empty(0))
    return inputs


def run_graph(program: ExportedProgram, inputs: Sequence[Any]) -> list[Any]:
    """Return the leaves of the result, and store in `inputs` what the graph returns for them."""
    signature = program.graph_signature
    # The placeholders come first in a graph. On 2.3 the spec of a constant has no name.
    placeholders = zip(program.graph.nodes, signature.input_specs, inputs, strict=False)
    by_name = {(spec.target is None, spec.target or x.name): each for x, spec, each in placeholders}
    # Call `forward` directly, since fx's `__call__` prints each failure to stderr.
    outputs = program.graph_module.forward(*inputs)
    results = []
    for spec, value in zip(signature.output_specs, outputs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.target:
            is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
            # Through `.data`, a backward pass that is pending sees no write.
            by_name[is_input, spec.target].data.copy_(value)
    return results
