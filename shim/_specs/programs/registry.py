"""Complete the pytree registrations that export needs more of than their authors gave.

What is added stays after `uninstall`, because programs that exist by then depend on it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from ..._patches.steps import step


def complete() -> None:
    """Give each registered class the functions for keys and for specs that it lacks."""
    _add_functions_for_keys()
    _add_functions_for_specs()


@step("keyless-nodes")
def _add_functions_for_keys() -> None:
    for cls, entry in list(pytree.SUPPORTED_NODES.items()):
        if entry.flatten_with_keys_fn is None:
            with_keys = _with_places(entry.flatten_fn)
            pytree.SUPPORTED_NODES[cls] = entry._replace(flatten_with_keys_fn=with_keys)


@step("flatten-specs")
def _add_functions_for_specs() -> None:
    for cls in pytree.SUPPORTED_NODES.keys() - fx_pytree.SUPPORTED_NODES.keys():
        fx_pytree.register_pytree_flatten_spec(cls, _flatten_as_specified)


def complete_first(init: Callable[..., Any], /, *args: object, **kwargs: object) -> None:
    """Complete the registrations before a program is made."""
    complete()
    init(*args, **kwargs)


def _with_places(flatten: Callable[..., Any]) -> Callable[..., Any]:
    def flatten_with_keys(value: object) -> tuple[list[Any], Any]:  # dynamo cannot trace a partial
        children, context = flatten(value)
        return [(pytree.SequenceKey(place), each) for place, each in enumerate(children)], context

    return flatten_with_keys


def _flatten_as_specified(value: object, spec: pytree.TreeSpec) -> list[Any]:
    children, context = pytree.SUPPORTED_NODES[spec.type].flatten_fn(value)
    children = list(children)
    if len(children) != spec.num_children or context != spec.context:
        raise RuntimeError(f"this {spec.type.__name__} differs from the one that was traced")
    return children
