"""Find which values of a graph may share their memory, and which of its inputs it writes to."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from .nodes import NodeInfo

# These may return their input or a view of it, though their schemas do not say so.
UNDECLARED_VIEWS = frozenset(
    {"einsum", "type_as", "atleast_1d", "atleast_2d", "atleast_3d", "sum_to_size", "_unsafe_view"}
    | {"conj_physical"}
    | {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout"}
)


def bases_of(node: Node) -> Iterator[Node]:
    """Yield the node, then what it may be a view of, and so on down to the owner of the memory."""
    while True:
        yield node
        if not (node.all_input_nodes and _may_alias_its_input(node)):
            return
        out = node.kwargs.get("out")
        node = out if isinstance(out, Node) else node.all_input_nodes[0]


def base_of(node: Node) -> Node:
    *_, owner = bases_of(node)
    return owner


def written_by(node: Node) -> list[Node]:
    """Return the arguments that a node writes to in place."""
    info = NodeInfo(node)
    if info.is_block:
        return _written_by_block(node)
    if not (info.is_operator and info.schema.is_mutable):
        return []
    arguments = info.arguments
    written: list[Node] = []
    for each in info.schema.arguments:
        if each.alias_info and each.alias_info.is_write:
            torch.fx.node.map_arg(arguments[each.name], written.append)
    return written


def written_placeholders(program: ExportedProgram) -> set[Node]:
    """Return the inputs, weights and buffers that a program writes to, in place or by a result."""
    signature = program.graph_signature
    names = {spec.target: spec.arg.name for spec in signature.input_specs if spec.target}
    stored = {
        spec.target if spec.kind == OutputKind.USER_INPUT_MUTATION else names.get(spec.target or "")
        for spec in signature.output_specs
    }
    by_results = {x for x in program.graph.nodes if x.op == "placeholder" and x.name in stored}
    return by_results | _written_in_place(program.graph)


def _written_in_place(graph: torch.fx.Graph) -> set[Node]:
    owners = {base_of(each) for node in graph.nodes for each in written_by(node)}
    return {each for each in owners if each.op == "placeholder"}


def _written_by_block(node: Node) -> list[Node]:
    """Return the operands that a block under `no_grad` or `autocast` writes to."""
    body, *operands = node.all_input_nodes
    module = getattr(node.graph.owning_module, str(body.target), None)
    if not isinstance(module, GraphModule):
        return []
    written = _written_in_place(module.graph)
    placeholders = [each for each in module.graph.nodes if each.op == "placeholder"]
    return [outer for outer, inner in zip(operands, placeholders, strict=False) if inner in written]


def _may_alias_its_input(node: Node) -> bool:
    if node.target is operator.getitem:
        return _may_alias_its_input(node.all_input_nodes[0])
    info = NodeInfo(node)
    if not info.is_operator:
        return False
    is_declared = any(each.alias_info is not None for each in info.schema.returns)
    return is_declared or info.name in UNDECLARED_VIEWS
