"""Give turbine's importer a copy of each program, in the spellings that it and IREE get right.

Every route ends in `import_exported_program`: a module, a program, a builder and a class.
"""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from iree.compiler.extras.fx_importer import TORCH_DTYPE_TO_MLIR_TYPE_ASM as _DTYPES
from iree.turbine.aot import compiled_module
from iree.turbine.aot.support.ir_utils import ModuleBuilder
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ..._calls.export.decomposing import with_further_guards
from ..._calls.graph.nodes import NodeInfo
from ..._calls.graph.programs import Graphs, editable
from ..._calls.program.calls import CallCheck
from ..._errors import Problems, StructureError, joined
from ..._files.devices import portable
from ..._patches.steps import step, unchanged
from ..._specs.programs.inputs import has_call
from ..devices import spans_devices
from ..errors import LoweringError
from . import (
    angles,
    arguments,
    assertions,
    attention,
    branches,
    dtypes,
    experts,
    failures,
    fusions,
    importer,
    operators,
    overwrites,
    padding,
    pairs,
    registry,
    rules,
    scatters,
    seeds,
    sorts,
    state,
    value_checks,
    writes,
)
from .functional import functional
from .spellings import windows


class Lowered(NamedTuple):
    """The two copies that lowering makes of a program."""

    reference: ExportedProgram  # with the user's operators, and the sizes of the compiled code
    rewritten: ExportedProgram  # for the importer


# What has been made of each program of each `CompiledModule`.
_LOWERED: weakref.WeakKeyDictionary[compiled_module.CompiledModule, dict[ExportedProgram, Lowered]]
_LOWERED = weakref.WeakKeyDictionary()


def apply_rules(program: ExportedProgram) -> None:
    """Rewrite each graph of a program in place, by the rules of the registry."""
    table = rules.Table(registry.RULES)
    for module in list(program.graph_module.modules()):
        if isinstance(module, GraphModule) and module in program.graph_module.modules():
            rules.apply(table, module.graph)
            branches.erase_unused(module)
            pairs.erase_unused(module.graph)
    Graphs(program).rename_outputs()


def _refuse_unknown_dtypes(program: ExportedProgram) -> None:
    """Name each input of a dtype that IREE lacks, on which turbine would raise a `KeyError`."""
    problems = Problems()
    for leaf in CallCheck(program).leaves if has_call(program) else ():
        if isinstance(leaf.value, Tensor) and leaf.value.dtype not in _DTYPES:
            problems.add(leaf.path, f"is {leaf.value.dtype}; cast it in the caller")
    problems.raise_any("IREE lacks the dtype of an input")


@step("lost-transfers")
def _refuse_lost_transfers(program: ExportedProgram) -> None:
    if spans_devices(program):
        raise LoweringError.of(
            "IREE 3.2 may lose a tensor that moves between devices. Use IREE 3.3 or later"
        )


@step("masks-across-devices")
def _refuse_masks_across_devices(program: ExportedProgram) -> None:
    masked = next(filter(attention.is_masked, Graphs(program).nodes()), None)
    if masked and spans_devices(program):
        raise LoweringError.of(
            f"across devices, this IREE may get the mask wrong in {NodeInfo(masked)}. "
            "Use IREE 3.9 or later"
        )


# The steps of lowering, in order. Each changes a whole program in place, or refuses it.
PASSES: Sequence[Callable[[ExportedProgram], None]] = (
    _refuse_unknown_dtypes,
    _refuse_masks_across_devices,
    _refuse_lost_transfers,
    importer.settle_sizes,
    value_checks.add,
    apply_rules,
    dtypes.round_numbers,
    windows.write_out_lists,
    operators.judge,
    value_checks.gather,
    state.parameters_as_buffers,
    writes.keep_copies,
    importer.drop_size_assertions,
    importer.respell_sizes,
    importer.drop_constants,
)


def import_program(
    import_it: Callable[..., Any],
    module_builder: ModuleBuilder,
    exported_program: ExportedProgram,
    *args: object,
    **options: object,
) -> object:
    """Import the rewritten copy of a program, and then mend and guard its MLIR function."""
    with module_builder.context:
        known = _lower_all_programs(module_builder)
        if exported_program not in known:
            known = _lower_together([exported_program], module_builder)
    reference, rewritten = known[exported_program]
    try:
        imported = import_it(module_builder, rewritten, *args, **options)
    except Exception as error:
        node = _node_being_imported(error)
        if node:
            refusal = LoweringError.of(f"turbine cannot import {NodeInfo(node)}")
            raise joined(refusal, error) from error
        raise
    function = imported.entry_func_op
    failures.emit_in(function)
    angles.reduce_in(function)
    experts.expand(function)
    scatters.write_into_computed(function)
    padding.hide(function)
    fusions.copy_slices_with_steps(function)
    sorts.keep_in_memory(function)
    may_race = writes.may_race(rewritten)
    if may_race and spans_devices(rewritten):
        overwrites.read_from_snapshots(function)
    overwrites.read_integers_signless(function)
    if may_race and not spans_devices(rewritten):
        overwrites.overwrite_last(function)
    assertions.add(function, reference)
    arguments.keep_in_use(function)
    if seeds.is_random(rewritten):
        seeds.add_function(module_builder.module_op)
    return imported


def lowered_in(module: compiled_module.CompiledModule, program: ExportedProgram) -> Lowered:
    """Return what has been made of one of a module's programs."""
    return _LOWERED.get(module, {}).get(program, Lowered(program, program))


def _lower_all_programs(module_builder: ModuleBuilder) -> dict[ExportedProgram, Lowered]:
    """Lower all programs of a module at once, since one may read what a later one writes."""
    infos = list(compiled_module._all_compiled_module_instance_infos.items())
    for module, info in infos:
        if info.module_builder is not module_builder:
            continue
        if module not in _LOWERED:
            programs = [each.exported_program for _, each in info.class_info.exported_programs]
            _LOWERED[module] = _lower_together(programs, module_builder)
        return _LOWERED[module]
    return {}


def _lower_together(
    programs: Sequence[ExportedProgram], module_builder: ModuleBuilder
) -> dict[ExportedProgram, Lowered]:
    """Lower each program, and then settle the state and the weights that they share."""
    references, copies = zip(*map(_lower, programs), strict=True)
    rewritten = state.with_stores(list(copies))
    state.declare_shared(module_builder, rewritten)
    state.declare_small_bfloat16(module_builder, rewritten)
    return dict(zip(programs, map(Lowered, references, rewritten), strict=True))


def _lower(program: ExportedProgram) -> Lowered:
    """Run the passes on a functional copy of a program."""
    if Graphs(program).collectives():
        raise StructureError(
            "IREE takes no collectives, and this is one rank's program of a sharded model. "
            "Export it on each rank, and give IREE the result of shim.link(programs)."
        )
    program = _importable(program)
    reference = editable(program)
    copy = editable(program)  # the importer itself rewrites nodes, too
    with with_further_guards(reference):
        for run_pass in PASSES:
            run_pass(copy)
    return Lowered(reference, copy)


@step("iree-operators", otherwise=unchanged)
def _importable(program: ExportedProgram) -> ExportedProgram:
    """Return the program on the CPU, with plain tensors as weights, and functional."""
    try:
        return functional(portable(program))
    except (RuntimeError, AssertionError):
        # Buffers that share memory are one cause, for which torch's error names no tensor.
        state.refuse_views([program], {x: name for name, x in program.named_buffers()})
        raise


def _node_being_imported(error: Exception) -> Node | None:
    """Find the node that the importer has failed on, among the locals of its frames."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [frame.f_locals.get("node") for frame in frames]
    return next((x for x in nodes if isinstance(x, Node) and x.op == "call_function"), None)
