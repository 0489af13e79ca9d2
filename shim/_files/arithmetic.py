"""Respell the arithmetic on sizes, and the numbers, that export takes and `save` does not.

The file then holds only what torch itself writes, so it loads without the shim.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from .. import _compat
from .._compat import Original
from .._errors import Problems
from .._graph import rewriting
from .._graph.rewriting import before

_NEVER_SAVED = (math.ceil, math.floor, round, operator.abs, getattr(torch, "sym_sum", ...))


def storable(program: ExportedProgram) -> ExportedProgram:
    if not any(map(_is_unsaved, rewriting.nodes_of(program))):
        return program
    program = rewriting.editable(program)
    for node in filter(_is_unsaved, rewriting.nodes_of(program)):
        if call := rewriting.in_whole_numbers(node) or _by_truncating(node):
            rewriting.become(node, call)
    rewriting.erase_unused_arithmetic(program)

    problems = Problems()
    for node in filter(_is_unsaved, rewriting.nodes_of(program)):
        function = _compat.name_of_function(node.target)
        problems.add(node.name, f"is {function} of a size; use // and other int arithmetic")
    problems.raise_any(f"the files of torch {torch.__version__} cannot hold this program")
    return program


def write_nan(to_json: Original, obj: Any) -> Any:
    """Torch means to write it as this text, which it reads, but tests for it with `==`."""
    return "NaN" if isinstance(obj, float) and math.isnan(obj) else to_json(obj)


def _is_unsaved(node: Node) -> bool:
    return rewriting.is_arithmetic(node) and (
        node.target in _NEVER_SAVED
        or (node.target is operator.neg and not _compat.SAVES_NEGATION)
        or (node.target is operator.pow and not _compat.SAVES_POWERS)
        or (node.target is math.trunc and not _compat.LOADS_TRUNCATION)
        or (isinstance(node.meta["val"], torch.SymFloat) and not _compat.SAVES_FLOAT_SIZES)
    )


def _by_truncating(node: Node) -> rewriting.Call | None:
    if node.target is math.trunc:
        return torch.sym_int, *node.args
    if node.target not in (math.ceil, math.floor) or not _compat.SAVES_FLOAT_SIZES:
        return None
    test, step = (operator.gt, 1) if node.target is math.ceil else (operator.lt, -1)
    whole = before(node, torch.sym_int, node.args[0])
    is_off = before(node, test, node.args[0], whole)
    return torch.sym_ite, is_off, before(node, operator.add, whole, step), whole
