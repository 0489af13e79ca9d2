"""Bring a later call into the structure that a program was exported for, or refuse it."""

from __future__ import annotations

import enum
import re
from collections import namedtuple
from collections.abc import Collection
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ... import _compat
from ..._errors import CallError, Problems, with_article
from .call import Arguments, Call, argument_paths
from .match import by_key, match, match_keys
from .tree import Kind, TreeNode


class Change(str, enum.Enum):
    """A way in which a call's container may differ from the example's, and still fit."""

    TUPLE = "tuple"  # a tuple of the example has another class in the call
    LIST = "list"
    DICT = "dict"
    ORDER = "order"  # a dict's keys, or the keywords, come in another order


def conform_or_raise(
    call: Call,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    refused: Collection[Change] = (),
) -> Arguments:
    """Return the arguments in the containers of `call`, or raise a `CallError`."""
    problems = Problems(ours="the program takes", theirs="the call has")
    arguments = conform(call, args, kwargs, problems)
    if refused and not problems:
        _refuse_changes(call, args, kwargs, refused, problems)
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


def given_by_path(
    call: Call, args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[str, Any]:
    """Return the arguments of a later call, by the paths that `call` has for them."""
    paths = argument_paths(call.signatures[-1], len(args), kwargs)
    return dict(zip(paths, [*args, *kwargs.values()], strict=True))


def was_none(node: TreeNode) -> bool:
    """Return whether the graph ignores this input, with no check of torch's to say so."""
    return node.kind is Kind.CONSTANT and node.value is None


def is_opaque(node: TreeNode) -> bool:
    """Return whether the node is a module, which the shim cannot look into.

    Torch registers the class of a module that is an input only while the program runs.
    """
    return node.type is not None and node.type not in pytree.SUPPORTED_NODES


def _refuse_changes(
    call: Call,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    refused: Collection[Change],
    problems: Problems,
) -> None:
    """Add a problem for each container of a fitting call that differs in one of these ways."""
    given = given_by_path(call, args, kwargs)
    keywords = [each for each in kwargs if each not in call.signatures[-1].parameters]
    if Change.ORDER in refused and keywords != [each for each in call.keywords if each in keywords]:
        problems.add("", f"the model depends on the order of its keywords, {list(call.keywords)}")
    pending = [(node, given[node.path]) for node in call.arguments if node.path in given]
    while pending:
        node, value = pending.pop(0)
        if node.type is None or is_opaque(node) or isinstance(value, torch.fx.Proxy):
            continue
        if _change_of_class(node, value) in refused:
            text = f"is {with_article(value)}, and was a {node.type.__name__} at export"
            problems.add(node.path, f"{text}; the model tells those apart")
        if node.kind is Kind.MAPPING and Change.ORDER in refused and tuple(value) != node.keys:
            problems.add(
                node.path, f"the model depends on the order of its keys, {list(node.keys)}"
            )
        pending += match(node, value, Problems(), whole=True)


def _change_of_class(node: TreeNode, value: object) -> Change | None:
    if node.kind is Kind.MAPPING:
        return None if type(value) in (node.type, node.type.__base__) else Change.DICT
    if node.type is namedtuple:
        return None if isinstance(value, tuple) else Change.TUPLE
    if node.kind is not Kind.SEQUENCE or type(value) in (node.type, node.type.__base__):
        return None
    return Change.TUPLE if node.type is tuple else Change.LIST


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
    """Return whether a value has the structure and the static sizes of an exported argument."""
    problems = Problems()
    leaves = TreeNode.of(_conform(node, value, problems), "").leaves()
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
