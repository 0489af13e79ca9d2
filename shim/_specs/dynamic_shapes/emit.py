"""Write aligned specs out in the containers that torch wants."""

from __future__ import annotations

import json
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

from torch.utils import _pytree as pytree

from ... import _compat
from ..arguments.call import Call
from ..arguments.tree import Kind, TreeNode, is_sequence

_WIDEST_SKETCH = 400


def emit(call: Call, specs: Mapping[TreeNode, object], like: object = None) -> Any:
    """Write the spec of a whole call: by position if `like` is a sequence, or else by name."""
    args, kwargs = call.split([emit_node(node, specs) for node in call.arguments])
    by_name = dict(call.signatures[0].bind_partial(*args, **kwargs).arguments)
    if not is_sequence(like):
        return by_name
    return list(by_name.values()) if isinstance(like, list) else tuple(by_name.values())


def emit_node(node: TreeNode, specs: Mapping[TreeNode, object]) -> Any:
    """Return the spec of one node, in the containers that torch wants."""
    if node.type is None or node in specs:
        return specs.get(node)
    children = [emit_node(child, specs) for child in node.children]
    if node.kind is not Kind.REGISTERED and node.type is not namedtuple:
        return node.holding(children)
    container = spec_container(node)
    if container is dict:
        return dict(zip(node.keys, children, strict=True))
    # A namedtuple's own constructor may insist on tensors.
    return tuple.__new__(container, children) if issubclass(container, tuple) else children


def spec_container(node: TreeNode) -> type:
    """Return the class of the container in which torch wants the specs of a node's children."""
    if node.kind is not Kind.REGISTERED:
        return type(node.value)
    if isinstance(node.value, dict) and _compat.MATCHES_DICT_SUBCLASS_AS_DICT:
        return dict
    children, _ = pytree.SUPPORTED_NODES[node.type].flatten_fn(node.value)
    return type(children) if isinstance(children, tuple) else list


def sketch(call: Call) -> str:
    """Return a static spec on one line, with what is long or deep left out."""
    parameters = call.parameters(call.signatures[-1])
    entries = [
        f'"{name}": {_sketch(node, depth=3)}'
        for name, node in parameters.items()
        if node.kind is not Kind.NOT_PASSED
    ]
    text = ", ".join(entries)
    return f"{{{text if len(text) <= _WIDEST_SKETCH else text[:_WIDEST_SKETCH] + '...'}}}"


def _sketch(node: TreeNode, depth: int) -> str:
    if node.type is None:
        return "None"
    by_name = node.kind is Kind.MAPPING or bool(node.keys)
    if depth == 0 or len(node.children) > 6:
        return "{...}" if by_name else "[...]"
    specs = [_sketch(child, depth - 1) for child in node.children]
    if not by_name:
        return f"[{', '.join(specs)}]"
    keys = [json.dumps(key) if isinstance(key, str) else repr(key) for key in node.keys]
    return f"{{{', '.join(f'{key}: {spec}' for key, spec in zip(keys, specs, strict=True))}}}"
