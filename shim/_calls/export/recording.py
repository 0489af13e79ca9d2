"""Leave the record with a program that has been traced, and try it on the caller's example."""

from __future__ import annotations

import functools
from inspect import Signature

import torch

from ... import _compat
from ..._errors import SizeError
from ..._patches import patcher
from ..._patches.steps import step, unchanged
from ..._specs.arguments.tree import TreeNode
from ..._specs.dynamic_shapes.dims import is_named, name_of
from ..._specs.export.state import Traced
from ..graph.programs import Graphs
from ..program import groups
from ..program.modules import check_of
from ..program.reads import Reads
from ..program.record import Record
from ..sizes.check import SizeCheck
from ..sizes.contract import Contract, Finding
from ..sizes.expressions import Place
from ..sizes.shape_env import torch_bounds
from ..trials import small_sizes
from ..trials.trials import Trials
from . import kept_state, round_trips, trying, undeclared_views, variants, writes
from .state import WatchedExport
from .trying import ModelPair


def record(export: WatchedExport, traced: Traced) -> None:
    """Store the program's record. Raise if the program is wrong on its example, or refuses it."""
    has_nested = any(torch.is_tensor(each) and each.is_nested for each in traced.inputs)
    contract = None if has_nested else _contract(export, traced)
    found = export.before_trials(Record(_signature(export), contract, left_out=_left_out()), traced)
    if contract:
        has_peers = bool(found.rank or Graphs(traced.program).collectives())
        with trying.trials_of(export, traced, contract, has_peers=has_peers) as trials:
            found = export.after_trials(_after_trials(found, export, traced, trials))
    else:
        _settle_writes(export, traced, None)
    found.store_in(traced.program)
    groups.forget_names(traced.program.graph_module)


def _left_out() -> tuple[str, ...]:
    """Return the patches of this layer that the user has switched off."""
    return tuple(each.id for each in patcher.table.patches_of("calls") if patcher.is_left_out(each))


def _after_trials(
    record: Record, export: WatchedExport, traced: Traced, trials: Trials[ModelPair]
) -> Record:
    """Add to a record what only a run in eager can tell. Each trial needs a cause in the trace."""
    if not export.runs_the_model:
        trying.note_changes(export, traced, trials)
    _settle_writes(export, traced, trials)
    fields = round_trips.needed_fields(export, trials)
    kept_state.refuse_state(export, trials)
    kept_state.refuse_texts(export, trials)
    contract = small_sizes.settled(trials.contract, trials)
    _try_example(export, traced, contract)
    reads = _with_changed_containers(_reads(export, traced, trials), export, traced)
    return record._replace(contract=contract, reads=reads.merged(Reads(fields=fields)))


def _settle_writes(export: WatchedExport, traced: Traced, trials: Trials[ModelPair] | None) -> None:
    writes.refuse_lost(export, traced)
    if writes.keep_old_values(traced.program, export.changes.assigned) and trials:
        trials.close()  # a child would still have the graph as it was
    undeclared_views.refuse_lost_writes(export, trials)


@step("parameter-names")
def _signature(export: WatchedExport) -> Signature | None:
    return export.call.signatures[-1]


@step("lost-writes", otherwise=unchanged)
def _with_changed_containers(reads: Reads, export: WatchedExport, traced: Traced) -> Reads:
    changes = export.changes
    if changes.refills and traced.program.example_inputs:
        # A call on the caller's example changes that, and the program's own has to stay as it is.
        example = TreeNode.of(traced.program.example_inputs, "")
        _compat.set_example_inputs(traced.program, example.rebuild({}))
    return reads.merged(Reads(changed=tuple(changes.containers), refills=tuple(changes.refills)))


@step("read-inputs", otherwise=lambda *_: Reads())
def _reads(export: WatchedExport, traced: Traced, trials: Trials[ModelPair]) -> Reads:
    """Collect what the model has read of its inputs, in this trace, an earlier one or eager."""
    count = len(trials.example)
    # The counts differ if a module is among the inputs, which torch opens into several.
    if count != len(traced.inputs):
        return Reads()
    reads = Reads.of(export.capture, traced.inputs)
    reads = reads.merged(variants.told_apart(export, traced, trials))
    if trials.can_run:
        variants.refuse_repeated(export, traced, reads)
    earlier = export.earlier_reads()
    if earlier is not None:
        return reads.merged(earlier)
    check = check_of(export.model)
    return reads.merged(check.reads) if check and len(check.leaves) == count else reads


@step("size-contract")
def _contract(export: WatchedExport, traced: Traced) -> Contract | None:
    # Torch runs the graph of a program's module directly, so its check has not seen this call.
    check = check_of(export.model)
    if check and len(check.leaves) == len(traced.inputs):
        with export.capture.active():
            try:
                check.check_leaves(traced.inputs, is_plain=True)
            except SizeError as refusal:
                leaves = [leaf.value for leaf in export.call.leaves()]
                torch_check = functools.partial(_compat.check_sizes, check.program, leaves)
                raise check.with_torchs_words(refusal, torch_check, leaves) from None
    return export.capture.contract(
        traced.program.graph_module, traced.inputs, _declared(export, traced)
    )


def _declared(export: WatchedExport, traced: Traced) -> dict[Place, object]:
    named = {name_of(axis.dim): axis.dim for axis in export.axes if is_named(axis.dim)}
    declared = {
        (traced.numbers[axis.node], axis.index): named.get(name_of(axis.dim), axis.dim)
        for axis in export.axes
    }
    # Only torch knows what a dynamic int, a marked tensor or a spec of its own declares.
    return torch_bounds(traced.program, traced.inputs) | declared


def _try_example(export: WatchedExport, traced: Traced, contract: Contract) -> None:
    """Raise if the contract refuses the example, unless that is only for want of a trial."""
    if not contract.axes:
        return
    paths = [""] * len(traced.inputs)
    shapes = list(map(list, contract.example))
    for leaf, number in traced.numbers.items():
        paths[number] = leaf.path
    for axis in export.enlarged:
        shapes[traced.numbers[axis.node]][axis.index] = axis.example
    untried = [x for x in contract.guards if x.is_excusable and len(x.findings) <= 1]
    # Let an untried size pass here, since the user needs the program in order to vouch for it.
    trusted = [x._replace(findings=((True, Finding.VOUCHED),)) for x in untried]
    guards = (*(x for x in contract.guards if x not in untried), *trusted)
    graph_module = traced.program.graph_module
    check = SizeCheck(contract._replace(guards=guards), paths, traced.inputs, graph_module)
    check(tuple(map(tuple, shapes)))
