"""Make what a program writes, to its inputs and its state, come out of IREE as in eager."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from iree.turbine.aot.support.procedural.exported_program import (
    AutoGlobalTensorDef,
    GlobalAttributes,
)
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from ... import _compat
from ..._compat import arguments_of
from ..._graph import rewriting
from ..._graph.editing import Before, aten, replace, value_of

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


def wrap_negative_indices(node: Node) -> None:
    call: Any = node.args
    if node.target is aten.select_scatter.default:
        size, index = value_of(call[0]).shape[call[2]], call[3]
        if type(size) is type(index) is int and index < 0:  # IREE wraps it on a dynamic axis
            node.update_arg(3, size + index)
    if node.target not in _PUTS:
        return
    (tensor, indices, *rest), emit, wrapped, axis = call, Before(node), [], 0
    for index in indices:
        is_mask = index is not None and value_of(index).dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            from_end = emit(aten.add.Scalar, index, emit.size(tensor, axis))
            index = emit(aten.where.self, emit(aten.lt.Scalar, index, 0), from_end, index)
        wrapped.append(index)
        axis += value_of(index).dim() if is_mask else 1
    node.args = (tensor, wrapped, *rest)


def shift_out_of_place(node: Node) -> None:
    """As in `x[:-1] = x[1:].clone()`, where IREE would overwrite rows that it has yet to read."""
    if node.target is not aten.slice_scatter.default:
        return
    call, emit = arguments_of(node), Before(node)
    base, axis, start, end = (call[name] for name in ("self", "dim", "start", "end"))
    reads = [each for each in _lineage(call["src"]) if each.target is aten.slice.Tensor]
    if call["step"] == 1 and any(
        x.args[0] is base and x.args[1:4] != node.args[2:5] for x in reads
    ):
        parts = [emit(aten.slice.Tensor, base, axis, 0, start)] if start else []
        parts.append(call["src"])
        if end not in (None, sys.maxsize):
            parts.append(emit(aten.slice.Tensor, base, axis, end, sys.maxsize))
        replace(node, emit(aten.cat.default, parts, axis))


def keep_copies(program: ExportedProgram) -> None:
    """IREE folds a copy into its source, although one of the two is overwritten in the call."""
    signature, output = program.graph_signature, list(program.graph.nodes)[-1]
    written = set(signature.user_inputs_to_mutate.values())
    if not written:
        return
    results = list(output.args[0])
    for place, spec in enumerate(signature.output_specs):
        is_write = spec.kind == OutputKind.USER_INPUT_MUTATION
        *_, origin = None, *_lineage(results[place])
        if origin and origin.name in (
            set(signature.user_inputs) - {spec.target} if is_write else written
        ):
            results[place] = copy = _computed_copy(Before(output), results[place])
            argument = dataclasses.replace(spec.arg, name=copy.name)
            signature.output_specs[place] = dataclasses.replace(spec, arg=argument)
    output.args = (tuple(results),)


def _lineage(node: Any) -> Iterator[Node]:
    """A tensor, then the only one that it is made from, and so on. IREE may fold them into one."""
    while isinstance(node, Node) and torch.is_tensor(value_of(node)):
        yield node
        tensors = [each for each in node.all_input_nodes if torch.is_tensor(value_of(each))]
        if node.target is aten.copy.default:
            node = node.args[1]
        elif len(tensors) == 1:
            node = tensors[0]
        else:
            return


def _computed_copy(emit: Before, tensor: Node) -> Node:
    """The same values, by arithmetic that IREE does not see through."""
    dtype = value_of(tensor).dtype
    if dtype == torch.bool:
        return emit(aten.gt.Scalar, emit.cast(tensor, torch.float32), 0.5)
    if dtype.is_complex:
        return emit(aten.add.Scalar, tensor, 0.0)
    if dtype.is_floating_point:  # adding 0 would lose the sign of a zero
        return emit.where(emit(aten.le.Scalar, tensor, math.inf), tensor, math.nan)
    lowest = emit(aten.bitwise_and.Scalar, tensor, 1)
    return emit(aten.add.Tensor, emit(aten.bitwise_xor.Tensor, tensor, lowest), lowest)


def may_race(program: ExportedProgram) -> bool:
    """False where each write is an update in place, as of a cache, and the input's only reader."""
    nodes = {node.name: node for node in program.graph.nodes}
    for new, old in program.graph_signature.user_inputs_to_mutate.items():
        readers = [each for each in nodes[old].users if not rewriting.is_arithmetic(each)]
        name = _compat.name_of_function(nodes[new].target)
        is_elementwise = readers == [nodes[new]] and _compat.is_pointwise(name)
        if not (is_elementwise or (len(readers) == 1 and _scatters_into(nodes[new], nodes[old]))):
            return True
    return False


def _scatters_into(node: Any, written: Node) -> bool:
    """Whether it is `written` itself, after views and at least one scatter."""
    has_scatter = False
    while node is not written:
        if _compat.name_of_function(node.target).endswith(("index_put", "index_copy", "scatter")):
            has_scatter = True
        elif not getattr(node.target, "is_view", False):
            return False
        node = node.args[0]
    return has_scatter


def parameters_as_buffers(program: ExportedProgram) -> None:
    """The importer stores what is written to a buffer, and drops what is written to a parameter."""
    signature, written = program.graph_signature, set()
    for place, spec in enumerate(signature.output_specs):
        if spec.kind.name == "PARAMETER_MUTATION":
            written.add(spec.target)
            signature.output_specs[place] = dataclasses.replace(
                spec, kind=OutputKind.BUFFER_MUTATION
            )
    signature.input_specs = [
        dataclasses.replace(spec, kind=InputKind.BUFFER, persistent=True)
        if spec.kind == InputKind.PARAMETER and spec.target in written
        else spec
        for spec in signature.input_specs
    ]


def declare_state(module_builder: Any, programs: Sequence[ExportedProgram]) -> None:
    """Turbine inlines a small buffer, unless it has met a program that writes to it."""
    for program in programs[1:]:
        for name in program.graph_signature.buffers_to_mutate.values():
            tensor = program.state_dict.get(name, program.constants.get(name))
            if module_builder.global_ref_tracker.track(tensor).is_empty:
                symbol = module_builder.unique_auto_symbol(name)
                AutoGlobalTensorDef(symbol, tensor, GlobalAttributes()).track(
                    module_builder, "_auto"
                )
