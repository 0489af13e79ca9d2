"""The other ways into export: one that only some releases have, and two that bypass the entry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from ..arguments.tree import TreeNode
from ..dynamic_shapes.dims import DimHint, as_hint, axes_of, is_dynamic
from . import dims
from .pipeline import in_progress, read_call, write_spec
from .state import one_at_a_time


def export_for_training(
    mod: torch.nn.Module, args: Any, kwargs: Any = None, **options: Any
) -> ExportedProgram:
    """Export as `torch.export.export` does, under the name that some releases have for it."""
    return torch.export.export(mod, args, kwargs, **options)


def read_hints(
    entry: Callable[..., Any],
    f: Any,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    """Let `capture_pre_autograd_graph` and `aot_compile` take the hints that the shim has added."""
    if not any(isinstance(each, DimHint) for each in pytree.tree_leaves(dynamic_shapes)):
        return entry(f, args, kwargs, dynamic_shapes=dynamic_shapes, **options)
    with one_at_a_time():
        export = read_call(f, args, kwargs, dynamic_shapes, {"strict": True})
        export.specs = {node: _with_named_bounds(node, spec) for node, spec in export.specs.items()}
        # Torch 2.5 reads `Dim.AUTO` only in its main entry, which these two bypass.
        export.torch_dims = dims.for_torch(export, reads_auto=False)
        with in_progress(export):
            result = entry(f, *export.call.values(), dynamic_shapes=write_spec(export), **options)
    if isinstance(result, torch.fx.GraphModule):
        inputs = [node.meta.get("val") for node in result.graph.nodes if node.op == "placeholder"]
        traced: Any = dict(zip(export.call.leaves(), inputs, strict=True))
        axes = [axis for axis in export.axes if is_dynamic(axis.dim)]
        dims.check_promises(export, {axis: traced[axis.node].shape[axis.index] for axis in axes})
    return result


def _with_named_bounds(node: TreeNode, spec: object) -> Any:
    """Give torch a hint that has bounds as a named dim, since no record will hold them."""
    axes = axes_of(spec)
    for index, dim in axes.items():
        hint = as_hint(dim)
        if hint and (hint.min or hint.max):
            axes[index] = Dim(f"bounded_{id(node)}_{index}", min=hint.min, max=hint.max)
    return axes or spec
