"""A quick test that a call has exactly the containers of the exported one.

It runs on every call of a program, and dynamo may trace it, so it is plain loops over tuples.
It explains and repairs nothing: whatever fails it goes to `conform`.
"""

from __future__ import annotations

from collections import namedtuple
from typing import Any

from torch.utils import _pytree as pytree

from .conform import is_opaque, was_none
from .tree import Node

# The children of a node by their places: the leaves; the lists and tuples of leaves, with class and
# length; and the others, also with their context and an outline of their own.
Outline = tuple[
    tuple[int, ...], tuple[tuple[int, Any, int], ...], tuple[tuple[int, Any, int, Any, Any], ...]
]


def outline(nodes: tuple[Node, ...]) -> Outline:
    leaves, flat = [], []
    others: list[tuple[int, Any, int, Any, Any]] = []
    for place, node in enumerate(nodes):
        if was_none(node):
            others.append((place, type(None), 0, None, None))
        elif node.type is None:
            leaves.append(place)
        elif not is_opaque(node):
            cls = node.context if node.type is namedtuple else node.type
            below = outline(node.children)
            if node.type in (list, tuple, namedtuple) and not any(below[1:]):
                flat.append((place, cls, len(node.children)))
            else:
                others.append((place, cls, len(node.children), node.context, below))
    return tuple(leaves), tuple(flat), tuple(others)


def fits(expected: Outline, values: Any) -> bool:
    leaves, flat, others = expected
    for place in leaves:
        cls = type(values[place])
        if cls is list or cls is tuple or cls is dict:
            return False
    for place, cls, count in flat:
        value = values[place]
        if type(value) is not cls or len(value) != count:
            return False
    for place, cls, count, context, below in others:
        value = values[place]
        if type(value) is not cls:
            return False
        if value is None:
            continue
        found = context
        if cls is dict:
            value, found = list(value.values()), list(value)
        elif cls is not list and cls is not tuple and cls is not context:
            value, found = pytree.SUPPORTED_NODES[cls].flatten_fn(value)
            value = list(value)
        if found != context or len(value) != count or not fits(below, value):
            return False
    return True
