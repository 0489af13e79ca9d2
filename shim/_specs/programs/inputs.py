"""The argument tree of an exported program."""

from __future__ import annotations

import re
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, SymIntArgument, TensorArgument
from torch.utils._pytree import TreeSpec

from ... import _compat
from ..._compat import child_specs
from ..arguments.call import Call, argument_paths
from ..arguments.tree import Kind, TreeNode, build_from_spec


def user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    """Return the graph's placeholders for the leaves of the call, in order."""
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    pairs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def traced_inputs(program: ExportedProgram) -> list[Any]:
    """Return what the graph holds for each leaf: a fake tensor, a symbolic int or a constant."""
    return [node.meta.get("val") for node in user_inputs(program)]


def input_numbers(program: ExportedProgram, call: Call) -> dict[TreeNode, int]:
    """Return the place of each leaf of a call that fits, among the graph's inputs."""
    numbers = {}
    count = 0
    # Go by the program's structure, in which a module among the arguments is several inputs.
    specs = [spec for part in child_specs(program.call_spec.in_spec) for spec in child_specs(part)]
    pending = list(zip(call.arguments, specs, strict=True))[::-1]
    while pending:
        node, spec = pending.pop()
        if node.type is not None:
            pending += list(zip(node.children, child_specs(spec), strict=True))[::-1]
            continue
        if spec.is_leaf():
            numbers[node] = count
        count += spec.num_leaves
    return numbers


def has_call(program: ExportedProgram) -> bool:
    """Return whether its inputs match its call. Not if it was put together or changed by hand."""
    spec = program.call_spec.in_spec
    if spec is None or [part.type for part in child_specs(spec)] != [tuple, dict]:
        return False
    kinds = [each.kind for each in program.graph_signature.input_specs]
    return bool(spec.num_leaves == kinds.count(InputKind.USER_INPUT))


def exported_call(program: ExportedProgram, known: Signature | None) -> Call:
    """Return the call that a program was exported for. Its tensors are the graph's fake ones."""
    specs = program.graph_signature.input_specs
    kinds = (spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT)
    inputs = zip(kinds, user_inputs(program), strict=True)

    def leaf(path: str) -> TreeNode:
        argument, placeholder = next(inputs)
        if isinstance(argument, TensorArgument | SymIntArgument):
            return TreeNode(path, Kind.TENSOR, placeholder.meta.get("val"))
        return TreeNode(path, Kind.CONSTANT, getattr(argument, "value", argument))

    args, kwargs = child_specs(program.call_spec.in_spec)
    keywords = tuple(kwargs.context)
    signature = known or stored_signature(_stored_names(program, args))
    paths = argument_paths(signature, args.num_children, keywords)
    arguments = zip(child_specs(args) + child_specs(kwargs), paths, strict=True)
    nodes = tuple(build_from_spec(spec, path, leaf) for spec, path in arguments)
    return Call("the exported program", (signature,), nodes, keywords, known is not None)


def stored_signature(names: list[str]) -> Signature:
    """Return a signature of the positional arguments. Torch does not keep the order of keywords."""
    try:
        return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    except ValueError:  # what was recovered are not the names of parameters
        return Signature()


def _stored_names(program: ExportedProgram, args: TreeSpec) -> list[str]:
    """Return the names of the arguments that were passed by position, where they are known."""
    stored = _compat.stored_argument_names(program)
    if stored:
        return stored[: args.num_children]
    # A placeholder is named after its parameter, followed by the keys that lead down to it.
    placeholders = user_inputs(program)
    names = []
    for index, spec in enumerate(child_specs(args)):
        name = placeholders[0].name if spec.num_leaves else f"arg{index}"
        placeholders = placeholders[spec.num_leaves :]
        if re.fullmatch(r"arg\d+_1", name):
            names.append(f"arg{index}")
        else:
            names.append(name.rsplit("_", _underscores_in_first_path(spec))[0])
    return names


def _underscores_in_first_path(spec: TreeSpec) -> int:
    count = 0
    while spec.num_leaves and not spec.is_leaf():
        node = build_from_spec(spec, "", lambda path: TreeNode(path, Kind.TENSOR))
        index, spec = next((i, s) for i, s in enumerate(child_specs(spec)) if s.num_leaves)
        by_key = node.keys and node.kind is not Kind.REGISTERED
        count += len(re.split(r"[^a-zA-Z0-9]", str(node.keys[index] if by_key else index)))
    return count
