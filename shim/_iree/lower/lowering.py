"""Give turbine's importer a copy of each program, in the spellings that it and IREE get right.

Every route ends in `import_exported_program`: a module, a program, a builder and a class.
"""

from __future__ import annotations

import traceback
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from iree.turbine.aot import compiled_module
from iree.turbine.aot.support.ir_utils import ModuleBuilder
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ... import _compat
from ..._compat import Original
from ..._errors import CompileWarning, LoweringError, StructureError, joined
from ..._export.decomposing import with_further_guards
from ..._graph.programs import calls_in, editable, nodes_of, rename_outputs, spans_devices
from ..._patches import mends
from ..._patches.iree import MASKS_ACROSS_DEVICES
from ..._program.groups import collectives_in
from ..._sizes.lines import described
from . import (
    assertions,
    attention,
    branches,
    dtypes,
    gathers,
    importer,
    operators,
    overwrites,
    pairs,
    reshapes,
    rules,
    sorts,
    weights,
    writes,
)
from .functional import functional
from .spellings import formulas, indexing, resampling

# The first rule that rewrites a node wins, and all of them then see the nodes that it has added.
RULES = (
    branches.cond,
    branches.while_loop,
    importer.bitwise,
    attention.with_a_mask,
    attention.with_a_scale,
    attention.with_shared_keys,
    attention.softmax,
    weights.weight_norm,
    pairs.read_as_pairs,
    reshapes.reshape,
    resampling.upsample_by_a_factor,
    writes.select_from_the_start,
    indexing.put_under_a_mask,
    writes.put_from_the_start,
    writes.shift_out_of_place,
    dtypes.unsigned_bytes,
    dtypes.bools,
    dtypes.range_of_floats,
    dtypes.half_reductions,
    dtypes.half_products,
    formulas.negated_minimum,
    operators.decompose,
    gathers.from_a_copy,
    sorts.at_a_length_of_its_own,
)
_FIRST: ContextVar[Sequence[rules.Rule]] = ContextVar("first_rules", default=())


class Lowered(NamedTuple):
    """The two copies that lowering makes of a program."""

    reference: ExportedProgram  # with the user's operators, and the sizes of the compiled code
    rewritten: ExportedProgram  # for the importer


# For each `CompiledModule`, by the user's program.
_LOWERED: weakref.WeakKeyDictionary[compiled_module.CompiledModule, dict[ExportedProgram, Lowered]]
_LOWERED = weakref.WeakKeyDictionary()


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
        reference, rewritten = known.get(exported_program) or _lower(exported_program)
    try:
        imported = import_it(module_builder, rewritten, *args, **options)
    except Exception as error:
        node = _node_being_imported(error)
        if node:
            refusal = LoweringError.of(f"turbine cannot import {described(node)}")
            raise joined(refusal, error) from error
        raise
    function = imported.entry_func_op
    may_race = mends("copied-inputs") and writes.may_race(rewritten)
    if may_race and spans_devices(rewritten):
        overwrites.read_from_snapshots(function)
    if mends("written-integers"):
        overwrites.read_integers_signless(function)
    if may_race and not spans_devices(rewritten):
        overwrites.overwrite_last(function)
    if mends("compiled-sizes"):
        assertions.add(function, reference)
    return imported


@contextmanager
def with_first(*first: rules.Rule) -> Iterator[None]:
    """Within the block, apply these rules ahead of the others to each program for one device."""
    token = _FIRST.set(first)
    try:
        yield
    finally:
        _FIRST.reset(token)


def reference_of(
    module: compiled_module.CompiledModule, program: ExportedProgram
) -> ExportedProgram:
    """What the compiled code of one of a module's programs is to be compared with."""
    lowered = _LOWERED.get(module, {}).get(program)
    return lowered.reference if lowered else program


def _lower_all_programs(module_builder: ModuleBuilder) -> dict[ExportedProgram, Lowered]:
    """Lower all programs of a module at once, since one may read what a later one writes."""
    infos = list(compiled_module._all_compiled_module_instance_infos.items())
    for module, info in infos:
        if info.module_builder is not module_builder:
            continue
        if module not in _LOWERED:
            programs = [each.exported_program for _, each in info.class_info.exported_programs]
            _LOWERED[module] = {each: _lower(each) for each in programs}
            if mends("shared-state"):
                rewritten = [each.rewritten for each in _LOWERED[module].values()]
                writes.declare_state(module_builder, rewritten)
        return _LOWERED[module]
    return {}


def _lower(program: ExportedProgram) -> Lowered:
    """Apply the rules to a copy of a program, and then the passes over its whole graph."""
    if any(collectives_in(program.graph_module)):
        raise StructureError(
            "IREE takes no collectives, and this is one rank's program of a sharded model. "
            "Export it on each rank, and give IREE the result of shim.link(programs)."
        )
    chosen = _rules_across_devices(program) if spans_devices(program) else (*_FIRST.get(), *RULES)
    if mends("iree-operators"):
        program = functional(program)
    reference = editable(program)
    copy = editable(program)  # the importer itself rewrites nodes, too
    if mends("iree-spellings"):
        importer.settle_sizes(copy)
    with with_further_guards(reference):
        for module in list(copy.graph_module.modules()):
            if isinstance(module, GraphModule) and module in copy.graph_module.modules():
                rules.apply(chosen, module.graph)
                branches.erase_unused(module)
                pairs.erase_unused(module.graph)
    rename_outputs(copy)
    if mends("iree-operators"):
        operators.judge(calls_in(copy))
    if mends("written-parameters"):
        writes.parameters_as_buffers(copy)
    if mends("copied-inputs"):
        writes.keep_copies(copy)
    if mends("compiled-checks"):
        importer.drop_size_assertions(copy)
    if mends("iree-spellings"):
        importer.respell_sizes(copy)
        importer.drop_constants(copy)
    return Lowered(reference, copy)


def _rules_across_devices(program: ExportedProgram) -> tuple[rules.Rule, ...]:
    """The rules for a program that spans devices. Warn of what this IREE gets wrong there."""
    if mends("lost-transfers"):
        _warn(
            "IREE 3.2 may lose a tensor that moves between devices, and compute wrong results. "
            "Use IREE 3.3 or later."
        )
    if MASKS_ACROSS_DEVICES.has_installed_iree() or not mends("attention-masks"):
        return RULES
    if any(map(attention.is_masked, nodes_of(program))):
        _warn(
            "In a program that spans devices, this IREE's attention gives NaN where a row of "
            "the mask hides every key. Use IREE 3.9 or later."
        )
    return tuple(each for each in RULES if each is not attention.with_a_mask)


def _node_being_imported(error: Exception) -> Node | None:
    """Find the node that the importer has failed on, among the locals of its frames."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [frame.f_locals.get("node") for frame in frames]
    return next((x for x in nodes if isinstance(x, Node) and x.op == "call_function"), None)


def _warn(message: str) -> None:
    warnings.warn(message, CompileWarning, stacklevel=_compat.frames_to_caller())
