"""Bring a later call into the structure that a program was exported for, or refuse it."""

from __future__ import annotations

import re
from collections import namedtuple
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _compat
from .._errors import CallError, Problems, with_article
from .call import Arguments, Call, argument_paths
from .match import by_key, match, match_keys
from .tree import Kind, TreeNode, build


def conform_or_raise(call: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    """Return the arguments in the containers of `call`, or raise a `CallError`."""
    problems = Problems(ours="the program takes", theirs="the call has")
    arguments = conform(call, args, kwargs, problems)
    problems.raise_any(f"the call does not fit {call.title}", CallError)
    return arguments


def conform(
    call: Call, args: tuple[object, ...], kwargs: dict[str, object], problems: Problems
) -> Arguments:
    """Put the arguments into the containers of `call`. If there are problems, change nothing."""
    given: dict[str, object] = {}
    paths = argument_paths(call.signatures[-1], len(args), kwargs)
    for path, value in zip(paths, [*args, *kwargs.values()], strict=True):
        if path in given:
            problems.add(path, "is passed both by position and by keyword")
        given[path] = value

    if not call.knows_signature:
        surplus = paths[len(call.arguments) - len(call.keywords) : len(args)]
        given = _assign_to_keywords(call, given, surplus)

    expected = by_key("", {node.path: node for node in call.arguments})
    pairs = match_keys(expected, given, problems, "argument", whole=True)
    if problems and not call.knows_signature:
        problems.add("", "a program without a record knows only part of its model's signature")
        problems.add("", "pass each argument as it was passed at export")
    values = [_conform(node, value, problems) for node, value in pairs]
    return (args, kwargs) if problems else call.split(values)


def was_none(node: TreeNode) -> bool:
    """Whether the graph ignores this input, with no check of torch's to say so."""
    return node.kind is Kind.CONSTANT and node.value is None


def is_opaque(node: TreeNode) -> bool:
    """Whether the node is a module, which the shim cannot look into.

    Torch registers the class of a module that is an input only while the program runs.
    """
    return node.type is not None and node.type not in pytree.SUPPORTED_NODES


def _assign_to_keywords(
    call: Call, given: dict[str, object], surplus: list[str]
) -> dict[str, object]:
    """Give surplus positional arguments to the keywords that the call lacks.

    Where the order of the parameters is lost, a positional can only go where alone it fits.
    """
    positional, keywords = call.split(call.arguments)
    unfilled = [node for node in keywords.values() if node.path not in given]
    after_star = positional and re.search(r"_\d+$", positional[-1].path)  # as torch names *args
    if after_star or len(unfilled) != len(surplus):
        return given
    names = {}
    for path in surplus:
        match [node for node in unfilled if len(unfilled) == 1 or _could_be(node, given[path])]:
            case [node]:
                names[path] = node.path
    if len(set(names.values())) < len(surplus):
        return given
    return {names.get(path, path): value for path, value in given.items()}


def _could_be(node: TreeNode, value: object) -> bool:
    """Whether a value has the structure and the static sizes of an exported argument."""
    problems = Problems()
    leaves = build(_conform(node, value, problems), "").leaves()
    return not problems and all(map(_leaf_could_be, node.leaves(), leaves))


def _leaf_could_be(ours: TreeNode, theirs: TreeNode) -> bool:
    if not (torch.is_tensor(ours.value) and theirs.kind is Kind.TENSOR):
        return bool(torch.is_tensor(ours.value)) == (theirs.kind is Kind.TENSOR)
    sizes = zip(ours.value.shape, theirs.value.shape, strict=False)
    same_sizes = all(type(size) is not int or size == given for size, given in sizes)
    return same_sizes and bool(ours.value.dim() == theirs.value.dim())


def _conform(node: TreeNode, value: object, problems: Problems) -> Any:
    """Put one value into the containers of its node."""
    if isinstance(value, torch.fx.Proxy) or is_opaque(node):
        return value
    if node.type is None:
        if was_none(node) and value is not None:
            problems.add(
                node.path, f"was None at export, so the program would ignore {with_article(value)}"
            )
        elif _compat.node_type(value) in pytree.SUPPORTED_NODES:
            problems.add(
                node.path, f"{problems.ours} 1 value, {problems.theirs} {with_article(value)}"
            )
        return value
    if node.kind is Kind.REGISTERED and str(type(value)) != str(node.type):
        problems.add(
            node.path,
            f"{problems.ours} a {node.type.__name__}, {problems.theirs} {with_article(value)}",
        )
        return value

    before = problems.count
    pairs = match(node, value, problems, whole=True)
    values = [_conform(*pair, problems) for pair in pairs]
    if problems.count > before:
        return value
    if node.kind is Kind.REGISTERED:
        _, context = pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)
        if context != node.context:
            problems.add(
                node.path,
                f"{problems.ours} the context {node.context!r}, {problems.theirs} {context!r}",
            )
            return value
        if all(new is old for new, (_, old) in zip(values, pairs, strict=True)):
            return value
    return tuple.__new__(node.context, values) if node.type is namedtuple else node.holding(values)
