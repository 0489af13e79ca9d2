"""Look through the graphs of a program, and copy them so that they can be edited."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.fx import GraphModule, Node

from ..._compat import nodes_in
from . import internals
from .nodes import NodeInfo


@dataclasses.dataclass(frozen=True)
class Graphs:
    """The graph of a program, and those of its branches, loops and blocks."""

    program: ExportedProgram

    def nodes(self) -> Iterator[Node]:
        return nodes_in(self.program.graph_module)

    def calls(self) -> list[Node]:
        """Return the nodes that call an operator."""
        return [node for node in self.nodes() if NodeInfo(node).is_operator]

    def collectives(self) -> list[Node]:
        return [node for node in self.nodes() if NodeInfo(node).is_collective]

    def has_blocks(self) -> bool:
        return any(NodeInfo(node).is_block for node in self.nodes())

    @property
    def output(self) -> Node:
        """The output node of the outermost graph."""
        output: Node = next(iter(reversed(self.program.graph.nodes)))
        return output

    def rename_outputs(self) -> None:
        """Bring the signature up to date, after nodes that the graph returns have been replaced."""
        specs = self.program.graph_signature.output_specs
        results = self.output.args[0]
        assert isinstance(results, tuple | list)
        for place, (spec, result) in enumerate(zip(specs, results, strict=True)):
            if isinstance(result, Node) and not isinstance(spec.arg, ConstantArgument):
                argument = dataclasses.replace(spec.arg, name=result.name)
                specs[place] = dataclasses.replace(spec, arg=argument)

    def erase_unused_arithmetic(self) -> None:
        for node in reversed(list(self.nodes())):
            if NodeInfo(node).is_arithmetic and not node.users:
                node.graph.erase_node(node)


def editable(program: ExportedProgram) -> ExportedProgram:
    """Return a copy with graphs of its own, which shares the weights."""
    return internals.with_graph_module(program, copied(program.graph_module))


@contextmanager
def edited(program: ExportedProgram) -> Iterator[ExportedProgram]:
    """Give the block a copy to edit, and then bring its signature and its code up to date."""
    result = editable(program)
    yield result
    Graphs(result).rename_outputs()
    for module in result.graph_module.modules():
        if isinstance(module, GraphModule):
            module.recompile()


def copied(module: GraphModule) -> GraphModule:
    """Return a module with graphs of its own, whose nodes keep their names."""
    graph = copy.deepcopy(module.graph)
    for old, new in zip(module.graph.nodes, graph.nodes, strict=True):
        new.name = old.name  # a copy renames one that hides a builtin, such as `input`
    result = GraphModule(module, graph)
    result.meta = dict(module.meta)
    for name, child in result.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, copied(child))
    return result
