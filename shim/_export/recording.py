"""Leave the record with a program that has been traced."""

from __future__ import annotations

from typing import Any

import torch

from .._patches import mends
from .._program.inputs import torch_bounds
from .._program.modules import check_of
from .._program.record import Record, store
from .._program.rewriting import nodes_of
from .._sizes.collect import collect
from .._sizes.contract import Contract
from .._sizes.expressions import Place
from .._sizes.watch import current as current_watch
from .._spec.dims import is_named, name_of
from .state import Export, Traced


def record(export: Export, traced: Traced) -> None:
    signature = export.call.signatures[-1] if mends("parameter-names") else None
    has_nested = any(torch.is_tensor(each) and each.is_nested for each in traced.inputs)
    contract = _contract(export, traced) if mends("size-contract") and not has_nested else None
    store(traced.program, Record(signature, contract))


def _contract(export: Export, traced: Traced) -> Contract:
    # Torch runs the graph of a program's module directly, so its check has not seen this call.
    if (check := check_of(export.model)) and len(check.leaves) == len(traced.inputs):
        token = current_watch.set(export.watch)
        try:
            check.check_leaves(traced.inputs)
        finally:
            current_watch.reset(token)
    export.watch.note_unused(nodes_of(traced.program))
    return collect(traced.inputs, _declared(export, traced), export.watch)


def _declared(export: Export, traced: Traced) -> dict[Place, Any]:
    named = {name_of(axis.dim): axis.dim for axis in export.axes if is_named(axis.dim)}
    declared = {
        (traced.numbers[axis.node], axis.index): named.get(name_of(axis.dim), axis.dim)
        for axis in export.axes
    }
    # Only torch knows what a dynamic int, a marked tensor or a spec of its own declares.
    return torch_bounds(traced.program, traced.inputs) | declared
