"""Keep IREE from fusing two operators that it gets wrong, or cannot compile, as one."""

from __future__ import annotations

import operator

import torch
from iree.compiler import ir
from torch.fx import Node

from ..._calls.graph.editing import Emitter
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._patches.steps import step
from . import mlir
from .measured import sizes_of
from .rules import aten, overloads_of, rule

_GATHERS = overloads_of(
    """index index_select gather embedding flip take_along_dim repeat_interleave diagonal diag
    diagonal_copy diag_embed nll_loss nll_loss_forward grid_sampler grid_sampler_2d
    upsample_bilinear2d upsample_nearest3d"""
)
_GATHER_NAMES = {str(each).removesuffix(".default") for each in _GATHERS}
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
    return emit(NodeInfo(node).target, _in_memory(emit, source), *rest, **node.kwargs)


@step("iree-operators")
def copy_slices_with_steps(function: ir.Operation) -> None:
    """Put a barrier between a slice with a step and a gather from it, which IREE cannot fuse."""
    for operation in mlir.operations_in(function, "torch.aten.slice.Tensor"):
        if mlir.constant_of(operation.operands[4]) != 1 and _is_gathered(operation.results[0]):
            mlir.replace(operation, lambda old: mlir.awaited(old.clone().results[0]))


def _is_gathered(value: ir.Value, steps: int = 6) -> bool:
    users = [use.owner.operation for use in value.uses if use.operand_number == 0]
    if any(each.name.removeprefix("torch.") in _GATHER_NAMES for each in users):
        return True
    results = (result for each in users for result in each.results)
    return steps > 0 and any(_is_gathered(each, steps - 1) for each in results)


@rule("fused-scans", aten.cumsum.default, aten.cumprod.default)
def scan_a_copy(emit: Emitter, node: Node) -> Node | None:
    """Scan a copy at dynamic sizes. Fused with a cast, the scan gets too small a buffer."""
    source, axis = node.args[:2]
    if not isinstance(source, Node) or sizes_of(node) == "static":
        return None
    cast = emit.cast(source, value_of(node).dtype)
    if cast.op == "placeholder":
        return None
    return emit(NodeInfo(node).target, _in_memory(emit, cast), axis)


def _in_memory(emit: Emitter, tensor: Node) -> Node:
    """Copy a tensor by appending a row and dropping it. IREE folds a plain copy away."""
    longer = emit(aten.cat.default, [tensor, emit(aten.slice.Tensor, tensor, 0, 0, 1)])
    return emit(aten.slice.Tensor, longer, 0, 0, emit.size(tensor, 0))


def _is_strided(node: Node) -> bool:
    """Return whether it stems from a slice that leaves gaps between its elements."""
    if node.target in _SLICES:
        arguments = NodeInfo(node).arguments
        if arguments["dim"] != 0 or arguments.get("step", 1) != 1:
            return True
    is_view = NodeInfo(node).is_view
    if is_view or node.target in _COPIES | _SLICES or node.target is operator.getitem:
        return _is_strided(node.all_input_nodes[0])
    return False
