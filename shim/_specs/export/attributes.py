"""Keep registered nodes away from torch's check that `forward` assigns no tensor attribute.

The check maps over the module's attributes with a function that returns None, so it calls each
node's `unflatten_fn` with None for its tensors. It gets a stand-in with their leaves instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ... import _compat
from ..arguments.snapshot import preserved
from .state import current


@contextmanager
def watch(detect_assignment: Callable[..., Any], mod: torch.nn.Module) -> Iterator[None]:
    """Run torch's check for assigned attributes on a stand-in, if the module holds such nodes."""
    nodes = [node for value in vars(mod).values() for node in _nodes_in(value)]
    if not nodes or current.get() is None:
        with detect_assignment(mod):
            yield
        return
    stand_in = SimpleNamespace(**_flattened_attributes(mod))
    with preserved([mod, *nodes]), detect_assignment(stand_in):
        try:
            yield
        finally:
            stand_in.__dict__.clear()
            stand_in.__dict__.update(_flattened_attributes(mod))


def _is_node(value: object) -> bool:
    node_type = _compat.node_type(value)
    return node_type in pytree.SUPPORTED_NODES and node_type not in pytree.BUILTIN_TYPES


def _nodes_in(value: object) -> list[Any]:
    return list(filter(_is_node, pytree.tree_leaves(value, is_leaf=_is_node)))


def _flattened_attributes(mod: torch.nn.Module) -> dict[str, Any]:
    return {
        name: pytree.tree_leaves(value) if _nodes_in(value) else value
        for name, value in vars(mod).items()
    }
