"""Decompose the operators that IREE's front end refuses, and no others.

`python -m matrix.operators --renew` measures the list. A line is an operator, or, where IREE
takes some of its uses, the operator and a refused use: the ranks of its tensors, its modes, and
whether it is given a dtype.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from ... import _compat
from ..._compat import Original
from ..._graph.rewriting import editable, is_block, nodes_of
from ..._patches import mends
from . import internals

LIST = Path(__file__).with_name("refused-by-iree.txt")
_SPLITS = ("chunk", "split", "split_with_sizes", "unbind")


@functools.cache
def listed() -> frozenset[str]:
    return frozenset(LIST.read_text().splitlines())


def without_refused(program: ExportedProgram, is_known: Callable[[Any], bool]) -> ExportedProgram:
    """`is_known` says whether IREE has heard of an operator at all."""
    tried: set[Any] = set()
    if any(is_block(node) or _is_refused_write(node) for node in nodes_of(program)):
        program = decomposed(program, ())
    while refused := {
        node.target
        for node in calls_in(program)
        if node.target not in tried
        and (is_listed(node) or _is_refused_split(node) or not is_known(node.target))
    }:
        tried |= refused
        if any(map(can_decompose, refused)):
            program = decomposed(program, refused)
    return program


def decomposed(program: ExportedProgram, operators: Iterable[Any]) -> ExportedProgram:
    """Turbine's table, as the user has set it, comes first. It covers what decomposing brings."""
    kernels = {each: _kernel(each) for each in operators}
    kept = {node.target for node in calls_in(program)} - kernels.keys()
    own = {op: each for op, each in aot.current_aot_decompositions().items() if op not in kept}
    table = {op: kernel for op, kernel in kernels.items() if kernel} | own
    result: ExportedProgram = editable(program).run_decompositions(table)
    return result


def calls_in(program: ExportedProgram) -> list[Node]:
    return [node for node in nodes_of(program) if isinstance(node.target, _compat.OpOverload)]


def use_of(node: Node) -> str:
    words = [str(node.target)]
    for each in pytree.tree_leaves((node.args, node.kwargs)):
        value = each.meta.get("val") if isinstance(each, Node) else each
        if isinstance(value, torch.Tensor):
            words.append(str(value.dim()))
        elif isinstance(value, str):
            words.append(value.replace(" ", ""))
        elif isinstance(value, torch.dtype):
            words.append("dtype")
    return " ".join(words)


def is_listed(node: Node) -> bool:
    return not listed().isdisjoint([str(node.target), use_of(node)])


def can_decompose(operator: Any) -> bool:
    in_table = operator in aot.current_aot_decompositions()
    return in_table or internals.always_decomposes(operator) or bool(_kernel(operator))


def _kernel(operator: Any) -> Original | None:
    is_fill = operator is torch.ops.aten.index_fill.int_Scalar
    return _index_fill if is_fill else internals.composite_kernel(operator)


def _index_fill(x: torch.Tensor, dim: int, index: torch.Tensor, value: float) -> Any:
    """Later releases trace `x[index] = 0` as this, and earlier ones as `index_put`."""
    from_start = torch.where(index < 0, index + x.shape[dim], index)  # IREE does not wrap around
    indices = [*[None] * (dim % x.dim()), from_start]
    return torch.ops.aten.index_put(x, indices, x.new_full((), value))


def with_splits_as_slices(current_table: Original) -> Any:
    table, split = current_table(), torch.ops.aten.split_with_sizes.default
    is_torchs = getattr(table.get(split), "__module__", "").startswith("torch.")
    return table | {split: _split_with_sizes} if is_torchs else table


def _split_with_sizes(x: torch.Tensor, sizes: list[int], dim: int = 0) -> list[torch.Tensor]:
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [torch.ops.aten.slice(x, dim, start, end) for start, end in bounds]


def _is_refused_split(node: Node) -> bool:
    return _compat.name_of_function(node.target) in _SPLITS and mends("split-tensors")


def _is_refused_write(node: Node) -> bool:
    """Aten's in-place operators do not import. A custom one does, and turbine may expand it.

    But turbine learns of a write to an input, a buffer or a view only from a functional graph.
    """
    if not (isinstance(node.target, _compat.OpOverload) and node.all_input_nodes):
        return False
    if node.target in (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default):
        return bool(node.args[3] is not None and node.args[5])  # which their schemas do not say
    schema, written = _compat.schema_of(node.target), node.all_input_nodes[0]
    is_in_place = schema.name.startswith("aten::") and schema.name.endswith("_")
    is_fresh = isinstance(written.target, _compat.OpOverload) and not written.target.is_view
    return bool(schema.is_mutable) and (is_in_place or not is_fresh or len(written.users) > 1)
