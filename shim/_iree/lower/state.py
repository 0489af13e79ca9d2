"""Make a global of each buffer that is written, and have the importer store to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from iree.turbine.aot.support.ir_utils import ModuleBuilder
from iree.turbine.aot.support.procedural.exported_program import (
    AutoGlobalTensorDef,
    GlobalAttributes,
)
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from ..._calls.graph.editing import Emitter
from ..._calls.graph.nodes import value_of
from ..._calls.graph.programs import Graphs
from ..._calls.program.weights import Weights
from ..._patches.steps import step, unchanged
from ..errors import LoweringError
from .rules import aten
from .weights import is_small_bfloat16
from .writes import computed_copy, lineage_of


@step("written-parameters")
def parameters_as_buffers(program: ExportedProgram) -> None:
    """Declare written parameters as buffers, since the importer stores only to those."""
    signature = program.graph_signature
    written = set()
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


@step("stored-state", otherwise=unchanged)
def with_stores(programs: list[ExportedProgram]) -> list[ExportedProgram]:
    """Rewrite the programs of one module so that the importer stores all that they write."""
    refuse_views(programs, _written_tensors(programs))
    programs = _with_bools_as_bytes(programs)
    for each in programs:
        _store_last(each)
    return programs


@step("shared-state")
def declare_shared(module_builder: ModuleBuilder, programs: list[ExportedProgram]) -> None:
    """Make a global of what a later entry point writes, before the first one inlines it."""
    for tensor, name in _written_tensors(programs[1:]).items():
        _declare(module_builder, tensor, name)


@step("bfloat16-weights")
def declare_small_bfloat16(module_builder: ModuleBuilder, programs: list[ExportedProgram]) -> None:
    for program in programs:
        for name, tensor in Weights(program).items():
            if is_small_bfloat16(tensor):
                _declare(module_builder, tensor, name)


def _store_last(program: ExportedProgram) -> None:
    """Load each written buffer first, and give it its new value last, from a node of its own.

    The importer loads a buffer when it is first read. It stores when a call has made the new
    value, and only to a buffer that it has loaded.
    """
    output = Graphs(program).output
    results = list(value_of(output.args[0]))
    first = next(each for each in program.graph.nodes if each.op != "placeholder")
    inputs = _inputs_by_name(program)
    stored: set[Node] = set()
    for place, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.BUFFER_MUTATION:
            buffer = inputs[spec.target]
            Emitter(first)(aten.clone.default, buffer)
            new = Emitter(output).cast(results[place], value_of(buffer).dtype)
            *_, source = lineage_of(new)
            # IREE elides a clone, and later updates in place. So a buffer must not end up in the
            # memory of another buffer, or of an input, which the host may reuse.
            if source in stored or (source.op == "placeholder" and source is not buffer):
                new = computed_copy(Emitter(output), new)
            stored.add(source)
            results[place] = Emitter(output)(aten.clone.default, new)
    output.args = (tuple(results),)
    Graphs(program).rename_outputs()


def refuse_views(programs: Sequence[ExportedProgram], state: Mapping[torch.Tensor, str]) -> None:
    """Refuse a tensor of the state that shares elements with another that is in use."""
    for program in programs:
        reason = Weights(program).shared_memory(state)
        if reason:
            raise LoweringError.of(reason)


def _with_bools_as_bytes(programs: Sequence[ExportedProgram]) -> list[ExportedProgram]:
    """Keep written bools as int8. The importer copies bools, and so loses their global."""
    as_bytes = {x: x.to(torch.int8) for x in _written_tensors(programs) if x.dtype == torch.bool}
    if not as_bytes:
        return list(programs)
    for program in programs:
        inputs = _inputs_by_name(program)
        for name, tensor in Weights(program).items():
            if tensor in as_bytes and name in inputs:
                _read_from_bytes(inputs[name])
    return [Weights(each).program_with(lambda x: as_bytes.get(x, x)) for each in programs]


def _declare(module_builder: ModuleBuilder, tensor: torch.Tensor, name: str) -> None:
    """Make a global of a tensor, if it has none yet. The importer would inline a small one."""
    if module_builder.global_ref_tracker.track(tensor).is_empty:
        symbol = module_builder.unique_auto_symbol(name)
        AutoGlobalTensorDef(symbol, tensor, GlobalAttributes()).track(module_builder, "_auto")


def _written_tensors(programs: Sequence[ExportedProgram]) -> dict[torch.Tensor, str]:
    """Return each buffer that one of the programs writes, with its name."""
    return {
        Weights(program)[spec.target]: spec.target
        for program in programs
        for spec in program.graph_signature.output_specs
        if spec.kind == OutputKind.BUFFER_MUTATION and spec.target
    }


def _inputs_by_name(program: ExportedProgram) -> dict[str | None, Node]:
    return {name: node for node, name in Weights(program).placeholders().items()}


def _read_from_bytes(buffer: Node) -> None:
    readers = list(buffer.users)
    buffer.meta["val"] = value_of(buffer).to(torch.int8)
    buffer.meta.pop("tensor_meta", None)
    first = next(each for each in buffer.graph.nodes if each.op != "placeholder")
    bools = Emitter(first)(aten.ne.Scalar, buffer, 0)
    for reader in readers:
        reader.replace_input_with(buffer, bools)
