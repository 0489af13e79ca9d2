"""Keep IREE from fusing two operators that it gets wrong, or cannot compile, as one."""

from __future__ import annotations

import operator

import torch
from torch import Tensor
from torch.fx import Node

from ... import _compat
from ..._graph.editing import Emitter, Replacement, aten, value_of
from .measured import sizes_of
from .rules import overloads_of, rule
from .writes import computed_copy

_GATHERS = overloads_of(
    """index index_select gather embedding flip take_along_dim repeat_interleave diagonal diag
    diagonal_copy diag_embed nll_loss nll_loss_forward grid_sampler grid_sampler_2d
    upsample_bilinear2d upsample_nearest3d"""
)
_OVERWRITES = overloads_of("copy fill zero")
_SLICES = overloads_of(
    "slice slice_copy select select_copy narrow unbind chunk split split_with_sizes"
)
# IREE drops these or fuses them into the gather, as it does with views.
_COPIES = overloads_of("clone _to_copy _unsafe_view") | {
    torch.ops.prims.convert_element_type.default
}


@rule("strided-gathers", *_GATHERS)
def gather_from_a_copy(emit: Emitter, node: Node) -> Node | None:
    """Gather from a copy of a slice. IREE would read it as if its rows lay side by side."""
    source, *rest = node.args
    if not (isinstance(source, Node) and value_of(source).dim() and _is_strided(source)):
        return None
    return emit(_compat.target_of(node), _in_memory(emit, source), *rest, **node.kwargs)


@rule("fused-scans", aten.cumsum.default, aten.cumprod.default)
def scan_a_copy(emit: Emitter, node: Node) -> Node | None:
    """Scan a copy at dynamic sizes. Fused with a cast, the scan gets too small a buffer."""
    source, axis = node.args[:2]
    if not isinstance(source, Node) or sizes_of(node) == "static":
        return None
    cast = emit.cast(source, value_of(node).dtype)
    if cast.op == "placeholder":
        return None
    return emit(_compat.target_of(node), _in_memory(emit, cast), axis)


@rule("fused-scatters", aten.slice_scatter.default, aten.select_scatter.default)
def copy_an_update(emit: Emitter, node: Node) -> Node | None:
    """Copy the result of a write into a fresh tensor, which IREE could not store in a buffer."""
    if not _is_overwritten(node.args[0]):
        return None
    return computed_copy(emit, emit(_compat.target_of(node), *node.args, **node.kwargs))


@rule("fused-scatters", aten.index_put.default)
def put_one_row(emit: Emitter, node: Node) -> Replacement | None:
    """Choose between the old values and the new, for a write of one row into a fresh tensor."""
    base, indices, _, accumulate = _compat.arguments_of(node).values()
    *whole_axes, index = map(value_of, indices)
    # Sizes are compared as text, which needs no guard.
    is_one_row = index is not None and str(list(index.shape)) == "[1]" and index.dtype.is_signed
    has_other_indices = any(each is not None for each in whole_axes)
    if accumulate or has_other_indices or not (is_one_row and _is_overwritten(base)):
        return None

    def spelt(x: Tensor, indices: list[Tensor], values: Tensor, *_: object) -> Tensor:
        axis = len(whole_axes)
        is_hit = torch.arange(x.shape[axis], device=x.device) == indices[-1]
        return torch.where(is_hit.view(-1, *[1] * (x.dim() - axis - 1)), values, x).view(x.shape)

    return emit.trace(spelt)


def _is_overwritten(tensor: object) -> bool:
    return isinstance(tensor, Node) and tensor.target in _OVERWRITES


def _in_memory(emit: Emitter, tensor: Node) -> Node:
    """Copy a tensor by appending a row and dropping it. IREE folds a plain copy away."""
    longer = emit(aten.cat.default, [tensor, emit(aten.slice.Tensor, tensor, 0, 0, 1)])
    return emit(aten.slice.Tensor, longer, 0, 0, emit.size(tensor, 0))


def _is_strided(node: Node) -> bool:
    """Whether it stems from a slice that leaves gaps between its elements."""
    if node.target in _SLICES:
        arguments = _compat.arguments_of(node)
        if arguments["dim"] != 0 or arguments.get("step", 1) != 1:
            return True
    is_view = isinstance(node.target, _compat.OpOverload) and node.target.is_view
    if is_view or node.target in _COPIES | _SLICES or node.target is operator.getitem:
        return _is_strided(node.all_input_nodes[0])
    return False
