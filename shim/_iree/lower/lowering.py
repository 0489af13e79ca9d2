"""Give turbine's importer a copy of each program, in the spellings that it and IREE get right.

Every route ends in `import_exported_program`: a module, a program, a builder and a class.
"""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from iree.turbine.aot import compiled_module
from iree.turbine.aot.support.ir_utils import ModuleBuilder
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ... import _compat
from ..._compat import Original
from ..._errors import LoweringError, StructureError, joined
from ..._export.decomposing import with_further_guards
from ..._graph.moving import moved_to_cpu
from ..._graph.programs import editable, nodes_of, rename_outputs, spans_devices, with_plain_weights
from ..._patches import is_in_force
from ..._patches.iree import MASKS_ACROSS_DEVICES
from ..._program.groups import collectives_in
from ..._sizes.lines import described
from . import (
    assertions,
    attention,
    branches,
    importer,
    operators,
    overwrites,
    pairs,
    registry,
    rules,
    seeds,
    state,
    value_checks,
    weights,
    writes,
)
from .functional import functional


class Lowered(NamedTuple):
    """The two copies that lowering makes of a program."""

    reference: ExportedProgram  # with the user's operators, and the sizes of the compiled code
    rewritten: ExportedProgram  # for the importer


# For each `CompiledModule`, by the user's program.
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
    rename_outputs(program)


def _refuse_across_devices(program: ExportedProgram) -> None:
    """Refuse what an early IREE gets wrong in a program that spans devices."""
    if not spans_devices(program):
        return
    if is_in_force("lost-transfers"):
        raise LoweringError.of(
            "IREE 3.2 may lose a tensor that moves between devices. Use IREE 3.3 or later"
        )
    masked = next(filter(attention.is_masked, nodes_of(program)), None)
    if masked and not MASKS_ACROSS_DEVICES.has_installed_iree():
        raise LoweringError.of(
            f"across devices, this IREE may get the mask wrong in {described(masked)}. "
            "Use IREE 3.9 or later"
        )


class _Pass(NamedTuple):
    """A change to a whole program, and the id of the patch that it belongs to."""

    patch: str | None  # None if it asks for itself
    run: Callable[[ExportedProgram], None]


PASSES = (
    _Pass(None, _refuse_across_devices),
    _Pass("iree-spellings", importer.settle_sizes),
    _Pass("compiled-values", value_checks.add),
    _Pass(None, apply_rules),
    _Pass("iree-operators", operators.judge),
    _Pass("compiled-values", value_checks.gather),
    _Pass("written-parameters", state.parameters_as_buffers),
    _Pass("copied-inputs", writes.keep_copies),
    _Pass("compiled-checks", importer.drop_size_assertions),
    _Pass("iree-spellings", importer.respell_sizes),
    _Pass("iree-spellings", importer.drop_constants),
)


def import_program(
    import_it: Original,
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
            refusal = LoweringError.of(f"turbine cannot import {described(node)}")
            raise joined(refusal, error) from error
        raise
    function = imported.entry_func_op
    value_checks.emit_in(function)
    may_race = is_in_force("copied-inputs") and writes.may_race(rewritten)
    if may_race and spans_devices(rewritten):
        overwrites.read_from_snapshots(function)
    if is_in_force("written-integers"):
        overwrites.read_integers_signless(function)
    if may_race and not spans_devices(rewritten):
        overwrites.overwrite_last(function)
    if is_in_force("compiled-sizes"):
        assertions.add(function, reference)
    if is_in_force("random-seeds") and seeds.is_random(rewritten):
        seeds.add_function(module_builder.module_op)
    return imported


def lowered_in(module: compiled_module.CompiledModule, program: ExportedProgram) -> Lowered:
    """What has been made of one of a module's programs."""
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
    rewritten = list(copies)
    if is_in_force("stored-state"):
        state.refuse_views(rewritten, state.written_tensors(rewritten))
        rewritten = state.with_bools_as_bytes(rewritten)
        for each in rewritten:
            state.store_last(each)
    if is_in_force("shared-state"):
        for tensor, name in state.written_tensors(rewritten[1:]).items():
            state.declare(module_builder, tensor, name)
    if is_in_force("bfloat16-weights"):
        for name, tensor in (x for each in rewritten for x in _compat.tensors_of(each).items()):
            if weights.is_small_bfloat16(tensor):
                state.declare(module_builder, tensor, name)
    return dict(zip(programs, map(Lowered, references, rewritten), strict=True))


def _lower(program: ExportedProgram) -> Lowered:
    """Run the passes on a functional copy of a program."""
    if any(collectives_in(program.graph_module)):
        raise StructureError(
            "IREE takes no collectives, and this is one rank's program of a sharded model. "
            "Export it on each rank, and give IREE the result of shim.link(programs)."
        )
    if is_in_force("iree-operators"):
        try:
            program = functional(with_plain_weights(moved_to_cpu(program)))
        except RuntimeError:  # torch names no tensor if this is why
            state.refuse_views([program], {x: name for name, x in program.named_buffers()})
            raise
    reference = editable(program)
    copy = editable(program)  # the importer itself rewrites nodes, too
    with with_further_guards(reference):
        for each in PASSES:
            if each.patch is None or is_in_force(each.patch):
                each.run(copy)
    return Lowered(reference, copy)


def _node_being_imported(error: Exception) -> Node | None:
    """Find the node that the importer has failed on, among the locals of its frames."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [frame.f_locals.get("node") for frame in frames]
    return next((x for x in nodes if isinstance(x, Node) and x.op == "call_function"), None)
