"""Make what a program writes, to its inputs and its state, come out of IREE as in eager."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from ..._calls.graph.editing import Emitter
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.graph.programs import Graphs
from ..._patches.steps import step
from .rules import aten, overloads_of, rule

SCATTERS = overloads_of(
    """index_put _unsafe_index_put index_copy scatter select_scatter slice_scatter diagonal_scatter
    masked_scatter as_strided_scatter"""
)
# These read only the shape of their first argument.
_READ_A_SHAPE = overloads_of("copy fill zero sym_size")


@rule("iree-operators", aten.slice_scatter.default)
def scatter_of_nothing(emit: Emitter, node: Node) -> Node | None:
    """Drop a write of no elements. IREE's runtime refuses the copy that it makes of one."""
    tensor, source, *_ = node.args
    is_empty = any(type(each) is int and each == 0 for each in value_of(source).shape)
    return emit(aten.clone.default, tensor) if is_empty else None


@rule("negative-indices", aten.select_scatter.default)
def select_from_the_start(emit: Emitter, node: Node) -> Node | None:
    """Count an index from the start, if it may be negative."""
    tensor, source, axis, index = NodeInfo(node).arguments.values()
    if type(index) is int and index >= 0:
        return None
    combine = operator.add if type(index) is int else operator.mod
    from_the_start = emit.compute(combine, index, emit.size(tensor, axis))
    return emit(aten.select_scatter.default, tensor, source, axis, from_the_start)


@rule("negative-indices", aten.index_put.default, aten._unsafe_index_put.default)
def put_from_the_start(emit: Emitter, node: Node) -> Node:
    """Count each negative index from the start."""
    tensor, indices, *rest = NodeInfo(node).arguments.values()
    wrapped = []
    axis = 0
    for index in indices:
        is_mask = index is not None and value_of(index).dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            from_end = emit(aten.add.Scalar, index, emit.size(tensor, axis))
            index = emit(aten.where.self, emit(aten.lt.Scalar, index, 0), from_end, index)
        wrapped.append(index)
        axis += value_of(index).dim() if is_mask else 1
    if not any(index is not None and value_of(index).dtype == torch.bool for index in indices):
        emit.result_of(_ask_whether_values_fit, (tensor, indices, rest[0]), {})
    return emit(NodeInfo(node).target, tensor, wrapped, *rest)


def _ask_whether_values_fit(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], values: torch.Tensor
) -> None:
    forbid_broadcasting(values, aten.index(x, indices).shape)


def forbid_broadcasting(values: torch.Tensor, shape: Sequence[int]) -> None:
    """Make it a condition of every call that the dynamic sizes of `values` match those of `shape`.

    Torch's tracer does not ask this of `index_put`, and IREE takes it for granted.
    """
    for given, wanted in zip(reversed(values.shape), reversed(shape), strict=False):
        if isinstance(given, torch.SymInt):
            bool(given == wanted)


@rule("copied-inputs", aten.slice_scatter.default)
def shift_out_of_place(emit: Emitter, node: Node) -> Node | None:
    """Concatenate for `x[:-1] = x[1:].clone()`, where IREE overwrites rows that it has to read."""
    base, source, axis, start, end, step = NodeInfo(node).arguments.values()
    reads = [each for each in lineage_of(source) if each.target is aten.slice.Tensor]
    *_, origin = lineage_of(base)
    shifted = [x for x in reads if origin in lineage_of(x) and x.args[1:4] != node.args[2:5]]
    if step != 1 or not shifted:
        return None
    parts = [emit(aten.slice.Tensor, base, axis, 0, start)] if start else []
    parts.append(source)
    if end not in (None, sys.maxsize):
        parts.append(emit(aten.slice.Tensor, base, axis, end, sys.maxsize))
    return emit(aten.cat.default, parts, axis)


@rule("copied-inputs", aten.slice_scatter.default, aten.select_scatter.default)
def update_a_copy(emit: Emitter, node: Node) -> Node | None:
    """Write a slice into a copy, if the old tensor is read too. IREE may write before it reads."""
    base, *rest = NodeInfo(node).arguments.values()
    if not any(_reads_values(each, base) for each in base.users if each is not node):
        return None
    return emit(NodeInfo(node).target, computed_copy(emit, base), *rest)


def _reads_values(node: Node, tensor: Node) -> bool:
    """Return whether a user of a tensor needs more than its shape, itself or by a view."""
    if NodeInfo(node).is_view:
        return any(_reads_values(each, node) for each in node.users)
    if node.target in _READ_A_SHAPE and tensor not in node.args[1:]:
        return False
    return bool(node.users) and not NodeInfo(node).is_arithmetic


@step("copied-inputs")
def keep_copies(program: ExportedProgram) -> None:
    """Compute each copy whose source or target is overwritten. IREE folds a plain one away.

    So it does with the copy beneath a scatter, and then copies the input onto itself.
    """
    signature = program.graph_signature
    written = set(signature.user_inputs_to_mutate.values())
    if not written:
        return
    output = Graphs(program).output
    results = list(value_of(output.args[0]))
    is_delayed = may_race(program)
    for place, spec in enumerate(signature.output_specs):
        is_write = spec.kind == OutputKind.USER_INPUT_MUTATION
        endangered = set(signature.user_inputs) - {spec.target} if is_write else written
        lineage = list(lineage_of(results[place]))
        is_a_copy = bool(lineage) and lineage[-1].name in endangered
        if is_a_copy or (is_write and is_delayed and lineage[-1].target in SCATTERS):
            results[place] = computed_copy(Emitter(output), results[place])
    output.args = (tuple(results),)
    Graphs(program).rename_outputs()


def lineage_of(node: object) -> Iterator[Node]:
    """Yield a tensor, the only one that it is made from, and so on. IREE may fold them."""
    while isinstance(node, Node) and torch.is_tensor(value_of(node)):
        yield node
        tensors = [each for each in node.all_input_nodes if torch.is_tensor(value_of(each))]
        if node.target is aten.copy.default:
            node = node.args[1]
        elif len(tensors) == 1:
            node = tensors[0]
        else:
            return


def computed_copy(emit: Emitter, tensor: Node) -> Node:
    """Copy a tensor by arithmetic that IREE does not see through."""
    dtype = value_of(tensor).dtype
    if dtype == torch.bool:
        return emit(aten.gt.Scalar, emit.cast(tensor, torch.float32), 0.5)
    if dtype.is_complex:
        return emit(aten.add.Scalar, tensor, 0.0)
    if dtype.is_floating_point:  # adding 0 would lose the sign of a zero
        return emit.where(emit(aten.le.Scalar, tensor, math.inf), tensor, math.nan)
    lowest = emit(aten.bitwise_and.Scalar, tensor, 1)
    return emit(aten.add.Tensor, emit(aten.bitwise_xor.Tensor, tensor, lowest), lowest)


@step("copied-inputs", otherwise=lambda _: False)
def may_race(program: ExportedProgram) -> bool:
    """Return whether a write to an input may overtake a read. A cache's update cannot."""
    nodes = {node.name: node for node in program.graph.nodes}
    for new, old in program.graph_signature.user_inputs_to_mutate.items():
        readers = [each for each in nodes[old].users if not NodeInfo(each).is_arithmetic]
        is_pointwise = NodeInfo(nodes[new]).has_tag(torch.Tag.pointwise)
        is_elementwise = readers == [nodes[new]] and is_pointwise
        if not (is_elementwise or (len(readers) == 1 and _scatters_into(nodes[new], nodes[old]))):
            return True
    return False


def _scatters_into(node: Any, written: Node) -> bool:
    """Return whether it is `written` itself, after views and at least one scatter."""
    has_scatter = False
    while node is not written:
        if node.target in SCATTERS:
            has_scatter = True
        elif not NodeInfo(node).is_view:
            return False
        node = node.args[0]
    return has_scatter
