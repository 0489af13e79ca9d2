"""Leave the record with a program that has been traced, and try it on the caller's example."""

from __future__ import annotations

import functools

import torch

from .. import _compat
from .._errors import SizeError
from .._patches import mends
from .._program import groups
from .._program.modules import check_of
from .._program.record import Record, store
from .._sizes.check import SizeCheck
from .._sizes.contract import Contract
from .._sizes.expressions import Place
from .._sizes.shape_env import torch_bounds
from .._spec.dims import DimSpec, is_named, name_of
from . import sharded
from .state import Export, Traced


def record(export: Export, traced: Traced) -> str | None:
    """Store the program's record. Raise if it refuses the example, or return its warning."""
    signature = export.call.signatures[-1] if mends("parameter-names") else None
    has_nested = any(torch.is_tensor(each) and each.is_nested for each in traced.inputs)
    contract = _contract(export, traced) if mends("size-contract") and not has_nested else None
    warning = _try_example(export, traced, contract) if contract and contract.axes else None
    store(traced.program, sharded.with_rank(Record(signature, contract), export, traced))
    groups.forget_names(traced.program.graph_module)
    return warning


def _contract(export: Export, traced: Traced) -> Contract:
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


def _declared(export: Export, traced: Traced) -> dict[Place, DimSpec]:
    named = {name_of(axis.dim): axis.dim for axis in export.axes if is_named(axis.dim)}
    declared = {
        (traced.numbers[axis.node], axis.index): named.get(name_of(axis.dim), axis.dim)
        for axis in export.axes
    }
    # Only torch knows what a dynamic int, a marked tensor or a spec of its own declares.
    return torch_bounds(traced.program, traced.inputs) | declared


def _try_example(export: Export, traced: Traced, contract: Contract) -> str | None:
    paths = [""] * len(traced.inputs)
    shapes = list(map(list, contract.example))
    for leaf, number in traced.numbers.items():
        paths[number] = leaf.path
    for axis in export.widened:
        shapes[traced.numbers[axis.node]][axis.index] = axis.example
    check = SizeCheck(contract, paths, traced.inputs, traced.program.graph_module)
    refusal, warning = check.verdict(tuple(map(tuple, shapes)))
    if refusal:
        raise SizeError(refusal)
    return warning
