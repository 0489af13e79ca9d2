"""The argument tree of an exported program."""

from __future__ import annotations

import re
from collections.abc import Iterator
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, SymIntArgument, TensorArgument

from .call import Call, argument_paths
from .tree import Kind, Node, build_from_spec, child_specs

# In the graph module's `meta`, which decompositions keep and `save` does not write.
_SIGNATURE = "shim.signature"


def remember_signature(program: ExportedProgram, signature: Signature) -> None:
    """Keep the model's parameter names and their order; defaults could hold anything."""
    bare = [Parameter(each.name, each.kind) for each in signature.parameters.values()]
    program.graph_module.meta[_SIGNATURE] = Signature(bare)


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The graph's placeholders for the leaves of the call, in order."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    pairs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def input_values(program: ExportedProgram, call: Call) -> dict[Node, Any]:
    """What the graph holds for each leaf of a call that fits it: a fake tensor, or a constant."""
    placeholders, values = user_inputs(program), {}
    # Go by the program's structure, in which a module among the arguments is several inputs.
    specs = [spec for part in child_specs(program.call_spec.in_spec) for spec in child_specs(part)]
    pending, index = list(zip(call.arguments, specs, strict=True))[::-1], 0
    while pending:
        node, spec = pending.pop()
        if node.type is not None:
            pending += list(zip(node.children, child_specs(spec), strict=True))[::-1]
            continue
        if spec.is_leaf():
            values[node] = placeholders[index].meta.get("val")
        index += spec.num_leaves
    return values


def symbolic_sizes(program: ExportedProgram) -> Iterator[torch.SymInt]:
    for node in user_inputs(program):
        value = node.meta.get("val")
        for size in value.shape if isinstance(value, torch.Tensor) else [value]:
            if isinstance(size, torch.SymInt) and getattr(size.node, "shape_env", None):
                yield size


def shape_env_of(program: ExportedProgram) -> Any:
    """Where the program's symbolic sizes live, or None if all of its inputs are static."""
    return next((size.node.shape_env for size in symbolic_sizes(program)), None)


def has_call(program: ExportedProgram) -> bool:
    """False for a program that was put together, or had its inputs changed, by hand."""
    spec = program.call_spec.in_spec
    if spec is None or [part.type for part in child_specs(spec)] != [tuple, dict]:
        return False
    kinds = [each.kind for each in program.graph_signature.input_specs]
    return bool(spec.num_leaves == kinds.count(InputKind.USER_INPUT))


def exported_call(program: ExportedProgram) -> Call:
    """The call that a program was exported for. Its tensors are the graph's fake ones."""
    specs = program.graph_signature.input_specs
    kinds = (spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT)
    inputs = zip(kinds, user_inputs(program), strict=True)

    def leaf(path: str) -> Node:
        argument, placeholder = next(inputs)
        if isinstance(argument, TensorArgument | SymIntArgument):
            return Node(path, Kind.TENSOR, placeholder.meta.get("val"))
        return Node(path, Kind.CONSTANT, getattr(argument, "value", argument))

    args, kwargs = child_specs(program.call_spec.in_spec)
    keywords = tuple(kwargs.context)
    known = program.graph_module.meta.get(_SIGNATURE)
    signature = known or _stored_signature(_stored_names(program, args))
    paths = argument_paths(signature, args.num_children, keywords)
    arguments = zip(child_specs(args) + child_specs(kwargs), paths, strict=True)
    nodes = tuple(build_from_spec(spec, path, leaf) for spec, path in arguments)
    return Call("the exported program", (signature,), nodes, keywords, known is not None)


def _stored_signature(names: list[str]) -> Signature:
    """A saved program lists keywords in the order of the example, not in that of the parameters."""
    try:
        return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    except ValueError:  # what was recovered are not the names of parameters
        return Signature()


def _stored_names(program: ExportedProgram, args: Any) -> list[str]:
    """The names of the arguments that were passed by position, as far as they can be found."""
    stored = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    if stored := stored or program.graph_module.meta.get("forward_arg_names"):
        return list(stored[: args.num_children])
    # A placeholder is named after its parameter, followed by the keys that lead down to it.
    placeholders, names = user_inputs(program), []
    for index, spec in enumerate(child_specs(args)):
        name = placeholders[0].name if spec.num_leaves else f"arg{index}"
        placeholders = placeholders[spec.num_leaves :]
        named = not re.fullmatch(r"arg\d+_1", name)
        names.append(
            name.rsplit("_", _underscores_in_first_path(spec))[0] if named else f"arg{index}"
        )
    return names


def _underscores_in_first_path(spec: Any) -> int:
    count = 0
    while spec.num_leaves and not spec.is_leaf():
        node = build_from_spec(spec, "", lambda path: Node(path, Kind.TENSOR))
        index, spec = next((i, s) for i, s in enumerate(child_specs(spec)) if s.num_leaves)
        by_key = node.keys and node.kind is not Kind.REGISTERED
        count += len(re.split(r"[^a-zA-Z0-9]", str(node.keys[index] if by_key else index)))
    return count
