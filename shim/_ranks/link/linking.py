"""`shim.link`: from the programs of all ranks to one program with a device for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from ... import _compat
from ..._calls.program.record import Record
from ..._calls.program.weights import Weights
from ..._calls.sizes.contract import Axis
from ..._errors import StructureError
from ..._files.devices import Source
from ..._patches import is_in_force
from ..._progress import log, phase
from ..._specs.arguments.tree import TreeNode
from ..._specs.dynamic_shapes.emit import emit
from . import parts, whole
from .plan import Plan


def link(
    programs: Iterable[Source],
    *,
    placements: object = None,
    output_placements: object = None,
) -> ExportedProgram:
    """Join the programs or files of all ranks into one that is called like the whole model.

    It needs no process group. Under IREE each rank has a device, which keeps its weights and
    state. `placements` is read against the call as a spec is, and `output_placements` against the
    result. A tensor that has none is replicated, unless it is a result that was a DTensor.

    Raises:
        StructureError: a rank is missing, the programs are of different models, or an input or a
            result may differ between ranks and has no placement.
    """
    if not is_in_force("size-contract"):
        raise StructureError(f"{parts.HEADLINE}: the shim is off, or cannot check sizes here")
    with phase("loading the ranks"):
        ranks = parts.load_all(programs)
    with phase("linking"):
        plan = Plan(ranks, placements, output_placements)
        program = _linked(plan)
    _report_bytes(plan)
    return program


def _report_bytes(plan: Plan) -> None:
    """Log what each rank holds, which shows a plan that leaves most weights whole."""
    for part in plan.parts:
        weights = {x: name for name, x in Weights(part.program).items()}
        whole = [x for x, name in weights.items() if not part.shard_of(name).cuts]
        held, replicated = (sum(x.nbytes for x in each) for each in (weights, whole))
        log.info(
            "rank %d holds %s bytes, of which %s are replicated",
            part.rank,
            f"{held:,}",
            f"{replicated:,}",
        )


def _linked(plan: Plan) -> ExportedProgram:
    """Export a module that runs all ranks, and mark each weight with its rank's device."""
    from iree.turbine.aot import DeviceTensorTrait

    axes = list(_whole_axes(plan))
    in_spec = plan.parts[0].program.call_spec.in_spec
    args, kwargs = in_spec.unflatten(plan.whole_examples(as_traced=True))
    module = whole.module_of(plan)
    spec = _spec(plan, axes)
    program = torch.export.export(module, args, kwargs, dynamic_shapes=spec, strict=False)

    example = in_spec.unflatten(plan.whole_examples(as_traced=False))
    _compat.set_example_inputs(program, example if plan.has_examples else None)
    _declare(program, axes, plan)
    for name, tensor in Weights(program).items():
        rank = name.partition(".")[0].removeprefix("rank")
        if rank.isdecimal():
            DeviceTensorTrait(plan.devices[int(rank)]).set(tensor)
    return program


def _whole_axes(plan: Plan) -> Iterator[Axis]:
    """Yield the dynamic axes of the whole inputs, within the bounds of all ranks."""
    by_place = defaultdict(list)
    for part in plan.parts:
        for axis in part.contract.axes:
            by_place[axis.place].append(axis)
    for (leaf, dim), axes in by_place.items():
        first = axes[0]
        count = plan.inputs[leaf].count_along(dim)
        name = first.name
        if name and count > 1:  # the user's name is for a shard's size
            name = f"{count}*{name}" if name.isidentifier() else f"{count}*({name})"
        lower = count * max(axis.lower for axis in axes)
        upper = min((count * x.upper for x in axes if x.upper is not None), default=None)
        yield first._replace(name=name, lower=lower, upper=upper)


def _spec(plan: Plan, axes: Sequence[Axis]) -> object:
    """Return a spec with a hint for each axis. The ranks' contracts say what is demanded of it."""
    leaves = plan.call.leaves()
    specs: dict[TreeNode, Any] = {}
    for axis in axes:
        leaf, dim = axis.place
        if isinstance(leaves[leaf].value, torch.Tensor):
            specs.setdefault(leaves[leaf], {})[dim] = Dim.AUTO
        else:
            specs[leaves[leaf]] = Dim.AUTO
    return emit(plan.call, specs) if specs else None


def _declare(program: ExportedProgram, axes: Sequence[Axis], plan: Plan) -> None:
    """Record the user's names and bounds of the axes, what the ranks read, and their shards."""
    record = Record.of(program)
    assert record.contract
    contract = record.contract.declared_as(axes)
    reads = record.reads
    for part in plan.parts:
        reads = reads.merged(part.check.reads)
    shards = {
        f"rank{part.rank}.{name}": part.shard_of(name)
        for part in plan.parts
        for name in part.weights.values()
    }
    record._replace(contract=contract, reads=reads, shards=shards).store_in(program)
