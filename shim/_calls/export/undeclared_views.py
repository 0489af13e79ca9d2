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

from ... import _compat
from ..._errors import StructureError, made_by
from ..._patches.steps import step, unchanged
from ..graph.aliasing import UNDECLARED_VIEWS, bases_of, written_by
from ..graph.editing import Emitter, aten
from ..graph.programs import edited
from ..sizes.contract import Finding
from ..trials.tolerance import Tolerance
from ..trials.trials import Trials
from .state import WatchedExport
from .trying import ModelPair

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
    export = WatchedExport.in_progress()
    name = _compat.name_of_function(operator)
    if export and name in _WATCHED:
        if not _traced_storages_in(args).isdisjoint(_traced_storages_in(result)):
            export.undeclared_views |= dict.fromkeys(_storages_in((args, result)), name)
    elif export and _compat.schema_of(operator).is_mutable:
        shared = export.undeclared_views.keys() & _storages_in(result)
        export.written_views |= {export.undeclared_views[each] for each in shared}
    return result


def note_dropout(
    dropout: Callable[..., torch.Tensor], input: torch.Tensor, p: float, train: bool | None
) -> torch.Tensor:
    """Note that torch's decomposition copies where eager's idle dropout returns its input."""
    result = dropout(input, p, train)
    export = WatchedExport.in_progress()
    if export and not (train and p):
        export.undeclared_views |= dict.fromkeys(_storages_in((input, result)), "dropout")
    return result


def refuse_lost_writes(export: WatchedExport, trials: Trials[ModelPair] | None) -> None:
    """Refuse a program with such a write, unless it is shown to agree with its model."""
    if not export.written_views:
        return
    findings = _findings(trials) if trials and trials.can_run else set()
    if Finding.DIFFERS in findings or Finding.AGREES not in findings:
        names = " or ".join(sorted(export.written_views))
        verb = "would" if Finding.DIFFERS in findings else "cannot be tried, and may"
        raise StructureError(
            f"the program {verb} differ from {export.call.title}: this torch loses a write "
            f"to a view that {names} returns. Write to the tensor itself, or use torch 2.6 or later"
            f"\n{made_by('undeclared-views')}"
        )


def _findings(trials: Trials[ModelPair]) -> set[Finding]:
    """Compare the program with its model on the example's values, and on random ones."""
    shapes = trials.example_shapes
    results = (trials.run(ModelPair.compare_at, shapes, seed, 0, _TOLERANCE) for seed in (0, 1))
    return {finding for finding, _ in filter(None, results)}


@step("lost-writes", otherwise=unchanged)
def without_idle_dropouts(program: ExportedProgram) -> ExportedProgram:
    """Bypass each dropout that is switched off and shares memory that is written."""
    if not _written_dropouts(program):
        return program
    with edited(program) as copy:
        for node in _written_dropouts(copy):
            Emitter(node).replace(node.all_input_nodes[0])
    return copy


def _written_dropouts(program: ExportedProgram) -> list[Node]:
    nodes = program.graph.nodes
    written = {base for node in nodes for each in written_by(node) for base in bases_of(each)}
    idle = (x for x in nodes if x.target is aten.dropout.default and not (x.args[1] and x.args[2]))
    return [each for each in idle if not written.isdisjoint(bases_of(each))]


def _storages_in(tree: object) -> set[StorageWeakRef]:
    """Return the storages by which functionalization tells which tensors view one another."""
    return {StorageWeakRef(each.untyped_storage()) for each in _functional_tensors_in(tree)}


def _traced_storages_in(tree: object) -> set[StorageWeakRef]:
    """Return the storages of the fake tensors beneath, which are shared wherever eager's are."""
    fakes = map(torch._from_functional_tensor, _functional_tensors_in(tree))
    return {StorageWeakRef(each.untyped_storage()) for each in fakes}


def _functional_tensors_in(tree: object) -> list[torch.Tensor]:
    inner = (each.elem for each in pytree.tree_leaves(tree) if hasattr(each, "elem"))
    return [each for each in inner if each.layout == torch.strided]
