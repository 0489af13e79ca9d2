"""Mends of torch's steps below the entry. Other callers reach them too, and are left alone."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..arguments.snapshot import preserved
from ..arguments.tree import TreeNode
from ..dynamic_shapes.dims import is_dynamic
from ..dynamic_shapes.emit import emit_node
from .state import current


def order_constraints(
    make_constraints: Callable[..., Any], *args: object, **kwargs: object
) -> object:
    """Give torch the spec in the order of the graph's inputs.

    Torch pairs the graph's inputs with a spec that it flattens in the order of the signature.

    Sorting the keywords instead would reorder the program's inputs.
    """
    export = current.get()
    if not (export and export.call.keywords and export.specs):
        return make_constraints(*args, **kwargs)
    bound = inspect.signature(make_constraints).bind(*args, **kwargs)
    nodes = export.call.arguments
    specs = export.specs_for_torch()
    bound.arguments["combined_args"] = {node.path: node.replace(export.examples) for node in nodes}
    bound.arguments["dynamic_shapes"] = {node.path: emit_node(node, specs) for node in nodes}
    return make_constraints(*bound.args, **bound.kwargs)


def keep_unread_axes(init: Callable[..., Any], *args: object, **kwargs: object) -> None:
    """Keep the dynamic axes of inputs that the model does not read.

    Dynamo makes up a placeholder for a tensor that it did not visit, and misses some axes.
    """
    export = current.get()
    if export is None:
        init(*args, **kwargs)
        return
    wanted: dict[int, set[int]] = {}
    for axis in export.axes:
        if is_dynamic(export.torch_dims.get(axis, axis.dim)):
            tensor = export.examples.get(axis.node, axis.node.value)
            wanted.setdefault(id(tensor), set()).add(axis.index)
    bound = inspect.signature(init).bind(*args, **kwargs)
    given = bound.arguments
    pairs = zip(given["flat_args"], given["flat_args_dynamic_dims"], strict=True)
    given["flat_args_dynamic_dims"] = [axes | wanted.get(id(x), set()) for x, axes in pairs]
    init(*bound.args, **bound.kwargs)


def keep_containers(
    trace: Callable[..., Any],
    f: object,
    args: object,
    kwargs: object = None,
    *rest: object,
    **options: object,
) -> object:
    """Restore the caller's containers right after dynamo, before export flattens them again."""
    if current.get() is None:
        return trace(f, args, kwargs, *rest, **options)
    nodes = TreeNode.of((args, kwargs), "").walk()
    with preserved(node.value for node in nodes if node.type is not None):
        return trace(f, args, kwargs, *rest, **options)
