"""Copy a program so that it can be edited, and look through its graphs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.fx import GraphModule, Node

from .. import _compat
from .._sizes.operations import nodes_in
from . import internals


def editable(program: ExportedProgram) -> ExportedProgram:
    """A copy with graphs of its own, which shares the weights."""
    return internals.with_graph_module(program, copied(program.graph_module))


@contextmanager
def edited(program: ExportedProgram) -> Iterator[ExportedProgram]:
    """Give the block a copy to edit, and then bring its signature and its code up to date."""
    result = editable(program)
    yield result
    rename_outputs(result)
    for module in result.graph_module.modules():
        if isinstance(module, GraphModule):
            module.recompile()


def with_tensors(
    program: ExportedProgram, change: Callable[[torch.Tensor], torch.Tensor]
) -> ExportedProgram:
    """A copy with each weight, buffer and constant changed. Tied ones are still one."""
    changed = {each: change(each) for each in _compat.tensors_of(program).values()}

    def with_changes(holder: Mapping[str, object]) -> dict[str, object]:
        return {name: changed[x] if torch.is_tensor(x) else x for name, x in holder.items()}

    state_dict = with_changes(program.state_dict)
    return internals.with_values(program, state_dict, with_changes(program.constants))


def copied(module: GraphModule) -> GraphModule:
    """A module with graphs of its own, whose nodes keep their names."""
    graph = copy.deepcopy(module.graph)
    for old, new in zip(module.graph.nodes, graph.nodes, strict=True):
        new.name = old.name  # a copy renames one that hides a builtin, such as `input`
    result = GraphModule(module, graph)
    result.meta = dict(module.meta)
    for name, child in result.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, copied(child))
    return result


def nodes_of(program: ExportedProgram) -> Iterator[Node]:
    return nodes_in(program.graph_module)


def calls_in(program: ExportedProgram) -> list[Node]:
    """The nodes that call an operator."""
    return [node for node in nodes_of(program) if isinstance(node.target, _compat.OpOverload)]


def output_of(program: ExportedProgram) -> Node:
    output: Node = next(iter(reversed(program.graph.nodes)))
    return output


def rename_outputs(program: ExportedProgram) -> None:
    """Bring the signature up to date, after nodes that the graph returns have been replaced."""
    specs = program.graph_signature.output_specs
    results = output_of(program).args[0]
    assert isinstance(results, tuple | list)
    for place, (spec, result) in enumerate(zip(specs, results, strict=True)):
        if isinstance(result, Node) and not isinstance(spec.arg, ConstantArgument):
            argument = dataclasses.replace(spec.arg, name=result.name)
            specs[place] = dataclasses.replace(spec, arg=argument)


def is_block(node: Node) -> bool:
    """Whether it runs a subgraph under `no_grad` or `autocast`. Decomposing inlines those."""
    return getattr(node.target, "__name__", "").startswith("wrap_with_")
