"""Give turbine's importer a copy of each program, in the spellings that it and IREE get right.

Every route ends in `import_exported_program`: a module, a program, a builder and a class.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from iree.compiler.extras import fx_importer
from iree.turbine.aot import compiled_module
from torch.export import ExportedProgram
from torch.fx import Node

from ... import _compat
from ..._compat import Original
from ..._errors import CompileWarning, StructureError
from ..._graph import editing, rewriting
from ..._patches import mends
from ..._patching.changes import Releases, iree_release
from ..._program.groups import collectives_in
from . import attention, dtypes, operators, overwrites, spellings, weights, writes

# Across devices, spelt-out attention can be wrong in every row there: worse than the fault.
_KEEPS_SHARDED_MASKS = Releases("3.1", "3.8")


class Lowered(NamedTuple):
    decomposed: ExportedProgram  # which may take fewer sizes than the user's
    respelt: ExportedProgram


# For each `CompiledModule`, by the user's program.
_LOWERED: weakref.WeakKeyDictionary[Any, dict[ExportedProgram, Lowered]]
_LOWERED = weakref.WeakKeyDictionary()


def import_program(
    import_it: Original,
    module_builder: Any,
    exported_program: ExportedProgram,
    *args: Any,
    **options: Any,
) -> Any:
    known = _lower_all_programs(module_builder)
    lowered = known.get(exported_program) or _lower(exported_program, module_builder)
    function = import_it(module_builder, lowered.respelt, *args, **options)
    may_race = mends("copied-inputs") and writes.may_race(lowered.respelt)
    spans_devices = editing.spans_devices(lowered.respelt.graph)
    if may_race and spans_devices:
        overwrites.read_from_snapshots(function.entry_func_op)
    if mends("written-integers"):
        overwrites.read_integers_signless(function.entry_func_op)
    if may_race and not spans_devices:
        overwrites.overwrite_last(function.entry_func_op)
    return function


def decomposed(module: Any, program: ExportedProgram) -> ExportedProgram:
    """One of a `CompiledModule`'s programs, as it was before it was respelt."""
    lowered = _LOWERED.get(module, {}).get(program)
    return lowered.decomposed if lowered else program


def _lower_all_programs(module_builder: Any) -> dict[ExportedProgram, Lowered]:
    """At the first of them, since what a later one writes decides how an earlier one reads it."""
    for module, info in list(compiled_module._all_compiled_module_instance_infos.items()):
        if info.module_builder is module_builder:
            if module not in _LOWERED:
                programs = [each.exported_program for _, each in info.class_info.exported_programs]
                _LOWERED[module] = {each: _lower(each, module_builder) for each in programs}
                if mends("shared-state"):
                    writes.declare_state(
                        module_builder, [x.respelt for x in _LOWERED[module].values()]
                    )
            return _LOWERED[module]
    return {}


def _lower(program: ExportedProgram, module_builder: Any) -> Lowered:
    def is_known(target: Any) -> bool:
        name = f"torch.{target}".removesuffix(".default")
        return target in fx_importer.SYMBOLIC_TORCH_OPS or bool(
            module_builder.context.is_registered_operation(name)
        )

    if any(collectives_in(program.graph_module)):
        raise StructureError(
            "IREE takes no collectives, and this is one rank's program of a sharded model. "
            "Export it on each rank, and give IREE the result of shim.link(programs)."
        )
    spans_devices = editing.spans_devices(program.graph)
    if spans_devices and mends("lost-transfers"):
        _warn(
            "IREE 3.2 may lose a tensor that moves between devices, and compute wrong results. "
            "Use IREE 3.3 or later."
        )
    mends_masks = mends("attention-masks")
    if mends_masks and spans_devices and (iree_release() or ()) in _KEEPS_SHARDED_MASKS:
        mends_masks = False
        if any(map(attention.is_masked, rewriting.nodes_of(program))):
            _warn(
                "In a program that spans devices, this IREE's attention gives NaN where a row of "
                "the mask hides every key. Use IREE 3.9 or later."
            )
    if mends("iree-operators"):
        program = operators.without_refused(program, is_known)
    copy = rewriting.editable(program)  # the importer itself rewrites nodes, too
    if mends("compiled-checks"):
        spellings.drop_size_assertions(copy)
    rules: list[Callable[[Node], None]] = [
        *[spellings.respell] * mends("iree-spellings"),
        functools.partial(attention.respell, mends_masks=mends_masks),
        *[attention.respell_softmax] * mends("dynamic-softmax"),
        *[weights.respell_norm] * mends("weight-norm"),
        *[writes.wrap_negative_indices] * mends("negative-indices"),
        *[writes.shift_out_of_place] * mends("copied-inputs"),
        dtypes.respell,
    ]
    for rule in rules:
        for node in rewriting.nodes_of(copy):
            rule(node)
    if mends("written-parameters"):
        writes.parameters_as_buffers(copy)
    if mends("copied-inputs"):
        writes.keep_copies(copy)
    if mends("iree-spellings"):
        spellings.drop_constants(copy)
    return Lowered(program, copy)


def _warn(message: str) -> None:
    warnings.warn(message, CompileWarning, stacklevel=_compat.frames_to_caller())
