"""Respell the arithmetic on sizes, and the numbers, that export takes and `save` does not.

The file then holds only what torch itself writes, so it loads without the shim.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from .. import _compat
from .._calls.graph import arithmetic
from .._calls.graph.editing import Emitter
from .._calls.graph.nodes import NodeInfo
from .._calls.graph.programs import Graphs, editable
from .._errors import Problems
from .._patches.steps import step, unchanged

_NEVER_SAVED = (math.ceil, math.floor, round, operator.abs, getattr(torch, "sym_sum", ...))


@step("saved-arithmetic", otherwise=unchanged)
def storable(program: ExportedProgram) -> ExportedProgram:
    """Return the program, or a copy whose arithmetic this release's files can hold."""
    if not any(map(_is_unsaved, Graphs(program).nodes())):
        return program
    program = editable(program)
    for node in filter(_is_unsaved, Graphs(program).nodes()):
        arithmetic.use_whole_numbers(node)
        _round_by_truncating(node)
    Graphs(program).erase_unused_arithmetic()

    problems = Problems()
    for node in filter(_is_unsaved, Graphs(program).nodes()):
        function = NodeInfo(node).name
        problems.add(node.name, f"is {function} of a size; use // and other int arithmetic")
    problems.raise_any(f"the files of torch {torch.__version__} cannot hold this program")
    return program


def write_nan(to_json: Callable[..., Any], obj: object) -> object:
    """Write NaN as the text that torch reads. Torch means to, but tests for NaN with `==`."""
    return "NaN" if isinstance(obj, float) and math.isnan(obj) else to_json(obj)


def _is_unsaved(node: Node) -> bool:
    return NodeInfo(node).is_arithmetic and (
        node.target in _NEVER_SAVED
        or (node.target is operator.neg and not _compat.SAVES_NEGATION)
        or (node.target is operator.pow and not _compat.SAVES_POWERS)
        or (node.target is math.trunc and not _compat.LOADS_TRUNCATION)
        or (isinstance(node.meta["val"], torch.SymFloat) and not _compat.SAVES_FLOAT_SIZES)
    )


def _round_by_truncating(node: Node) -> None:
    if node.target is math.trunc:
        Emitter(node).become(torch.sym_int, *node.args)
    elif node.target in (math.ceil, math.floor) and _compat.SAVES_FLOAT_SIZES:
        compute = Emitter(node).compute
        test = operator.gt if node.target is math.ceil else operator.lt
        step = 1 if node.target is math.ceil else -1
        whole = compute(torch.sym_int, node.args[0])
        is_off = compute(test, node.args[0], whole)
        Emitter(node).become(torch.sym_ite, is_off, compute(operator.add, whole, step), whole)
