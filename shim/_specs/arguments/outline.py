"""A quick way to the leaves of a call that has exactly the containers of the exported one.

It runs on every call of a program, and dynamo may trace it, so it is plain loops.
It explains and repairs nothing: whatever fails it goes to `conform`.
"""

from __future__ import annotations

from collections import namedtuple
from typing import Any

from torch.utils import _pytree as pytree

from .conform import is_opaque
from .tree import TreeNode


class Outline:
    """One container of the exported call."""

    def __init__(self, node: TreeNode) -> None:
        self.cls = node.context if node.type is namedtuple else node.type
        self.is_sequence = node.type in (list, tuple, namedtuple)
        self.context = node.context
        self.length = len(node.children)
        self.children = [
            None if child.type is None or is_opaque(child) else Outline(child)
            for child in node.children
        ]
        self.has_only_leaves = not any(self.children)


def collect(outline: Outline, container: Any, leaves: list[Any]) -> bool:
    """Append the container's leaves, or return False if it differs from the outline."""
    if type(container) is not outline.cls:
        return False
    if outline.is_sequence:
        values = container
    else:
        if outline.cls is dict:
            values = list(container.values())
            context = list(container)
        else:
            values, context = pytree.SUPPORTED_NODES[outline.cls].flatten_fn(container)
            values = list(values)
        if context != outline.context:
            return False
    if len(values) != outline.length:
        return False
    if outline.has_only_leaves:
        leaves.extend(values)
        return True
    for place, child in enumerate(outline.children):
        if child is None:
            leaves.append(values[place])
        elif not collect(child, values[place], leaves):
            return False
    return True
