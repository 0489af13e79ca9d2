"""The steps of the pipeline for a tensor-parallel model."""

from __future__ import annotations

from typing import Any

import torch

from .. import _torch
from .._arguments.errors import Problems
from .._parallel import local, peers
from .._program.record import Record
from .._spec.dims import is_dynamic, must_be_dynamic
from .state import Export


def trace_first(export: Export, model: local.Local, args: Any, kwargs: Any) -> None:
    problems, numbers = Problems(), {leaf: at for at, leaf in enumerate(export.call.leaves())}
    axes = {(numbers[x.node], x.index): x for x in export.axes if is_dynamic(x.dim)}
    if not _torch.TRACES_DTENSORS:
        problems.add("", f"torch {torch.__version__} cannot trace DTensors; use 2.5 or later")
    for leaf in numbers:
        if local.is_dtensor(leaf.value):
            problems.add(
                leaf.path, "is a DTensor; pass its local shard, and use PrepareModuleInput"
            )
        elif not torch.is_tensor(leaf.value) and is_dynamic(export.specs.get(leaf)):
            problems.add(leaf.path, "is a dynamic int; pass a tensor")
    for axis in () if _torch.TRACES_DYNAMIC_DTENSORS else axes.values():
        problems.add(axis.node.path, f"axis {axis.index} is dynamic, which needs torch 2.9")
    problems.raise_any(local.HEADLINE)

    dynamic = model.trace(args, kwargs, axes)
    for place, axis in axes.items():
        if place not in dynamic and must_be_dynamic(axis.dim):
            problems.add(axis.node.path, f"axis {axis.index} is fixed by the model or a placement")
    problems.raise_any(local.HEADLINE)


def with_ranks(record: Record, model: local.Local) -> Record:
    ranks, contract = model.ranks(), record.contract
    members = sorted({rank for each in ranks.groups.values() for rank in each})
    if contract and contract.axes and members:
        title = f"{type(model).__name__} {[each.name for each in contract.axes]}"
        contract = peers.agreed(contract, members, title)
    return record._replace(contract=contract, ranks=ranks)
