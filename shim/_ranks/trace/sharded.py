"""Where this layer joins the pipeline, for a model that torch.distributed has sharded."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
import torch.distributed as dist

from ... import _compat
from ..._calls.export import small_examples
from ..._calls.export.joining import RecordedExport
from ..._calls.program import groups
from ..._calls.program.reads import Reads
from ..._calls.program.record import Record
from ..._calls.sizes.code import CodeThatRan
from ..._calls.sizes.lines import current_line
from ..._compat import is_dtensor
from ..._errors import Problems, StructureError
from ..._patches.steps import step, unchanged
from ..._specs.arguments.call import Arguments
from ..._specs.dynamic_shapes.dims import is_dynamic, must_be_dynamic
from ..._specs.export import leaks
from ..._specs.export.state import ExampleAxis, Export, Traced
from . import collectives, in_turn, local, peers, place


class RankExport(RecordedExport):
    """An export that may be one rank's. A model that is not sharded passes through unchanged."""

    @property
    def shards(self) -> local.Local | None:
        """The module of this rank's shards that torch gets in place of a model with DTensors."""
        return self.model if isinstance(self.model, local.Local) else None

    @property
    def users_model(self) -> torch.nn.Module:
        return self.shards.original() if self.shards else self.model

    @property
    def runs_the_model(self) -> bool:
        return super().runs_the_model and not self.shards

    @property
    def code(self) -> CodeThatRan:
        return self.shards.code() if self.shards else super().code

    def attempts(self) -> Iterator[Export]:
        _refuse_data_parallel(self.model)
        place.attach_inner_programs(self.model)
        _use_plain_tensors(self)
        return super().attempts()

    def sizes_to_trace(self) -> list[dict[ExampleAxis, int]]:
        # DTensor would fix an axis that is shorter than the mesh, or treat it apart.
        least = self.shards.largest_mesh_axis() if self.shards else 0
        return small_examples.of_at_least(self, least) + super().sizes_to_trace()

    @contextmanager
    def prepared(self, call: Arguments) -> Iterator[None]:
        collections = _without_full_collections() if self.shards else nullcontext()
        with collections, super().prepared(call):
            _trace_first(self, call)
            yield

    def watch(self, stack: ExitStack) -> None:
        super().watch(stack)
        if not self.is_strict:
            stack.enter_context(collectives.recorded())

    def earlier_reads(self) -> Reads | None:
        return self.shards.reads() if self.shards else None

    def before_trials(self, record: Record, traced: Traced) -> Record:
        return _with_rank(record, self, traced)

    def after_trials(self, record: Record) -> Record:
        return _with_peers(record, self)

    @staticmethod
    def traceable_collectives() -> AbstractContextManager[object]:
        return collectives.recorded(even_in_eager=True)


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Put off the search of all objects for cycles, which takes a tenth of a rank's two traces."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@step("data-parallel")
def _refuse_data_parallel(model: torch.nn.Module) -> None:
    """Refuse a model under DDP or FSDP. A trace would leave fake tensors in FSDP's own state."""
    if not (groups.is_initialized() and isinstance(model, torch.nn.Module)):
        return
    fsdp = [sys.modules.get(f"torch.distributed.{x}") for x in ("fsdp", "_composable.fsdp")]
    classes = tuple(each.FSDPModule for each in fsdp if each and hasattr(each, "FSDPModule"))
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise StructureError(
                f"{path or 'the model'} is a DistributedDataParallel, which only serves training. "
                "Export its `.module`, which is the whole model."
            )
        if not isinstance(module, classes):
            continue
        if local.is_parallel(module) or not _compat.TRACES_UNSHARDED_FSDP:
            raise StructureError(
                f"{path or 'the model'} is under fully_shard, which gathers its weights outside "
                "of any graph. Export a model without it, loaded with the whole weights: "
                "torch.distributed.checkpoint.state_dict.get_model_state_dict gives them, with "
                "full_state_dict=True."
            )


@step("tensor-parallel")
def _use_plain_tensors(export: Export) -> None:
    """Put a module of this rank's shards in the place of a model with DTensors."""
    if not local.is_parallel(export.model):
        return
    if export.options.get("preserve_module_call_signature"):
        raise StructureError(
            f"{local.HEADLINE}\n  preserve_module_call_signature: the program of a rank is one "
            "flat graph; leave it out"
        )
    in_turn.refuse_unfilled(export.model)
    export.model = local.Local.of(export.model)
    # The rank is a graph by the time that torch traces it, so dynamo is not needed.
    export.options["strict"] = False


def _trace_first(export: RankExport, call: Arguments) -> None:
    """Trace a model with DTensors by `make_fx`, and refuse an axis that cannot be dynamic."""
    model = export.model
    if not isinstance(model, local.Local):
        return
    problems = Problems()
    numbers = {leaf: at for at, leaf in enumerate(export.call.leaves())}
    axes = {(numbers[x.node], x.index): x for x in export.axes if is_dynamic(x.dim)}
    if not _compat.TRACES_DTENSORS:
        problems.add("", f"torch {torch.__version__} cannot trace DTensors; use 2.5 or later")
    for leaf in numbers:
        if is_dtensor(leaf.value):
            problems.add(
                leaf.path, "is a DTensor; pass its local shard, and use PrepareModuleInput"
            )
        elif not torch.is_tensor(leaf.value) and is_dynamic(export.specs.get(leaf)):
            problems.add(leaf.path, "is a dynamic int; pass a tensor")
    if not _compat.TRACES_DYNAMIC_DTENSORS:
        for axis in axes.values():
            problems.add(axis.node.path, f"axis {axis.index} is dynamic, which needs torch 2.9")
    problems.raise_any(local.HEADLINE)

    with leaks.undone(export.users_model):
        fixed = model.trace(call, axes)
        export.changes.attributes = export.python_state.changed()
    for position, line in fixed.items():
        axis = axes[position]
        if must_be_dynamic(axis.dim):
            text = f"axis {axis.index} is fixed by the model or a placement"
            problems.add(axis.node.path, f"{text}, at {line}" if line else text)
    problems.raise_any(local.HEADLINE)


@step("rank-record", otherwise=unchanged)
def _with_rank(record: Record, export: Export, traced: Traced) -> Record:
    """Add the program's place among its ranks, and refuse a collective that it has lost."""
    if isinstance(export.model, local.Local):
        return record._replace(rank=export.model.rank())
    program = traced.program
    constants = program.graph_signature.inputs_to_lifted_tensor_constants

    def is_lost(node: torch.fx.Node) -> bool:
        name = constants.get(node.name, "")
        return name.startswith("lifted_tensor") and _compat.is_traced(program.constants[name])

    collectives.refuse_unrecorded(program.graph_module, is_lost)
    return record._replace(rank=place.rank_of(export.model, program))


def _with_peers(record: Record, export: Export) -> Record:
    """Add to a rank's contract the conditions of the ranks that it communicates with."""
    contract = record.contract
    rank = record.rank
    if not isinstance(export.model, local.Local):
        return record
    if not (contract and contract.axes and rank and rank.groups) or dist.get_backend() == "fake":
        return record
    members = sorted({each for group in rank.groups.values() for each in group})
    dims = [(axis.place, axis.name) for axis in contract.axes]
    # Only the number of the export's line counts, since its file may lie elsewhere on each host.
    line = current_line().rpartition(":")[2]
    title = f"{rank.model} {dims} {line}"
    return record._replace(contract=peers.agreed(contract, members, title))
