"""Complete the pytree registrations that export needs more of than their authors gave.

What is added stays after `uninstall`, because programs that exist by then depend on it.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from ._types import Original


def add_keys(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    for cls, entry in list(pytree.SUPPORTED_NODES.items()):
        if entry.flatten_with_keys_fn is None:
            with_keys = functools.partial(_flatten_with_places, entry.flatten_fn)
            pytree.SUPPORTED_NODES[cls] = entry._replace(flatten_with_keys_fn=with_keys)
    return original(*args, **kwargs)


def add_flatten_specs(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    for cls in pytree.SUPPORTED_NODES.keys() - fx_pytree.SUPPORTED_NODES.keys():
        fx_pytree.register_pytree_flatten_spec(cls, _flatten_as_specified)
    return original(*args, **kwargs)


def _flatten_with_places(flatten: Original, value: Any) -> tuple[list[Any], Any]:
    children, context = flatten(value)
    return [(pytree.SequenceKey(index), child) for index, child in enumerate(children)], context


def _flatten_as_specified(value: Any, spec: pytree.TreeSpec) -> list[Any]:
    children, context = pytree.SUPPORTED_NODES[spec.type].flatten_fn(value)
    children = list(children)
    if len(children) != spec.num_children or context != spec.context:
        raise RuntimeError(f"this {spec.type.__name__} differs from the one that was traced")
    return children
