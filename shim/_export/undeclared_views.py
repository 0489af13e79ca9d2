"""Catch a write through an operator that returns a view without declaring so, such as `type_as`.

Where torch makes a graph functional, it takes such a result for a copy, and loses the write.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from .. import _compat
from .._errors import StructureError
from .._graph.aliasing import UNDECLARED_VIEWS, bases_of, written_by
from .._graph.editing import aten
from .._graph.programs import editable, rename_outputs
from .._patches.steps import step, unchanged
from .._sizes.contract import Finding
from .._trials import subjects
from .._trials.tolerance import Tolerance
from .state import current
from .trying import Eager

_WATCHED = UNDECLARED_VIEWS | {"broadcast_tensors", "meshgrid", "cartesian_prod"}
# The default one asks a run in float64, in which `type_as` makes a copy and so excuses the loss.
_TOLERANCE = Tolerance(rtol=1e-3, atol=1e-5)


def note_writes(
    correct_aliasing: Callable[..., object],
    operator: _compat.OpOverload,
    args: object,
    kwargs: object,
    result: object,
) -> object:
    """Note if functionalization writes to the operand or the result of such an operator."""
    result = correct_aliasing(operator, args, kwargs, result)
    export = current.get()
    name = _compat.name_of_function(operator)
    if export and name in _WATCHED:
        export.undeclared_views |= dict.fromkeys(_storages_in((args, result)), name)
    elif export and _compat.schema_of(operator).is_mutable:
        shared = export.undeclared_views.keys() & _storages_in(result)
        export.written_views |= {export.undeclared_views[each] for each in shared}
    return result


def refuse_lost_writes(eager: Eager) -> None:
    """Compare the program with its model if there was such a write, and refuse it if it differs."""
    if not (eager.export.written_views and eager.can_run):
        return
    shapes = [getattr(each, "shape", ()) for each in eager.example]
    calls = (subjects.inputs_at(eager.example, shapes, seed) for seed in (0, 1))
    comparison = eager.comparison()
    if any(comparison.on(each, tolerance=_TOLERANCE) is Finding.DIFFERS for each in calls):
        names = " or ".join(sorted(eager.export.written_views))
        raise StructureError(
            f"the program would differ from {eager.export.call.title}: this torch loses a write "
            f"to a view that {names} returns. Write to the tensor itself, or use torch 2.6 or later"
        )


@step("lost-writes", otherwise=unchanged)
def without_idle_dropouts(program: ExportedProgram) -> ExportedProgram:
    """Bypass each dropout that is switched off and shares memory that is written."""
    if not _written_dropouts(program):
        return program
    copy = editable(program)
    for node in _written_dropouts(copy):
        node.replace_all_uses_with(node.all_input_nodes[0])
        copy.graph.erase_node(node)
    rename_outputs(copy)
    copy.graph_module.recompile()
    return copy


def _written_dropouts(program: ExportedProgram) -> list[Node]:
    nodes = program.graph.nodes
    written = {base for node in nodes for each in written_by(node) for base in bases_of(each)}
    idle = (x for x in nodes if x.target is aten.dropout.default and not (x.args[1] and x.args[2]))
    return [each for each in idle if not written.isdisjoint(bases_of(each))]


def _storages_in(tree: object) -> set[StorageWeakRef]:
    # The tensor inside a functional one shares its storage with its declared views.
    inner = (each.elem for each in pytree.tree_leaves(tree) if hasattr(each, "elem"))
    return {StorageWeakRef(x.untyped_storage()) for x in inner if x.layout == torch.strided}
