"""The changes that a model makes to its caller's containers, as data, and the way to repeat them.

A graph has no such changes. They can be repeated after a call if each container ends up holding
only inputs and results of that call. Saved records hold these classes as lists.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any, NamedTuple

from torch.utils import _pytree as pytree

from ... import _compat
from ..._specs.arguments.snapshot import refill
from ..._specs.arguments.tree import Kind, TreeNode

# The way down to a value: a key for each mapping, and a position for any other container.
Steps = tuple[str | int, ...]
# Where a value comes from: `("input", *steps)`, `("result", *steps)`, `("constant", value)`, or a
# new container, as `("list", *sources)`, `("tuple", *sources)` or `("dict", *(key, source))`.
Source = tuple[Any, ...]


class Refill(NamedTuple):
    """The new contents of one container of a call."""

    steps: Steps  # from the arguments, in the program's order
    # A source for a dict or a list of its children, or for a result that is the container itself.
    contents: Source
    context: str | None = None  # of a registered node, as JSON, if it has changed


def steps_to_nodes(root: TreeNode, steps: Steps = ()) -> dict[TreeNode, Steps]:
    """Return the way to each node of a tree. Those below a key that JSON lacks have none."""
    found = {root: steps}
    keys: Sequence[object] = root.keys if root.kind is Kind.MAPPING else range(len(root.children))
    for key, child in zip(keys, root.children, strict=True):
        if type(key) is str or type(key) is int:
            found |= steps_to_nodes(child, (*steps, key))
    return found


def apply(refills: Sequence[Refill], arguments: Sequence[object], result: object) -> None:
    """Change the containers among the caller's arguments, as the model would have."""
    roots = {"input": arguments, "result": result}
    # All sources are read first, since each refers to the containers as they were.
    changes = [(_at(arguments, each.steps), _made(each.contents, roots), each) for each in refills]
    for container, contents, each in changes:
        if _is_registered(container):
            _refill_node(container, contents, each.context)
        elif isinstance(container, MutableMapping):
            refill(container, contents.items())
        elif isinstance(container, MutableSequence):
            refill(container, contents)


def _refill_node(node: Any, contents: Any, context: str | None) -> None:
    """Give a registered node the attributes of a new one, which its own function builds."""
    if type(contents) is not type(node):
        entry = pytree.SUPPORTED_NODES[type(node)]
        own = entry.flatten_fn(node)[1] if context is None else json.loads(context)
        contents = entry.unflatten_fn(contents, own)
    if isinstance(node, dict):
        dict.update(node, contents)
    for name, value in vars(contents).items():
        # A plain attribute of the new node may be a default, for one that flattening drops.
        if name not in vars(node) or not isinstance(value, bool | int | float | str):
            vars(node)[name] = value


def _made(source: Source, roots: Mapping[str, object]) -> Any:
    kind, *parts = source
    if kind in roots:
        return _at(roots[kind], parts)
    if kind == "constant":
        return parts[0]
    if kind == "dict":
        return {key: _made(each, roots) for key, each in parts}
    values = [_made(each, roots) for each in parts]
    return tuple(values) if kind == "tuple" else values


def _at(value: Any, steps: Sequence[str | int]) -> Any:
    for step in steps:
        if _is_registered(value):
            value = list(pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0])
        value = value[step]
    return value


def _is_registered(value: object) -> bool:
    node_type = _compat.node_type(value)
    is_builtin = node_type in pytree.BUILTIN_TYPES or node_type.__module__.startswith("torch.fx")
    return node_type in pytree.SUPPORTED_NODES and not is_builtin
