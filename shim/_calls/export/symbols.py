"""Keep a program's sizes dynamic while a program that is derived from it fixes them.

Both share one `ShapeEnv`. A symbol that a decomposition replaces there is gone from the source too,
whose file then no longer fits its record.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..._patches import is_in_force
from ..._specs.programs.inputs import traced_inputs
from ..._specs.programs.symbols import shape_env_of
from ..graph.editing import restrided
from ..graph.programs import Graphs

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

# The fields of a `ShapeEnv` that gain facts when it replaces a symbol.
_KNOWLEDGE = ("guards", "axioms", "divisible")


@contextmanager
def kept(source: ExportedProgram) -> Iterator[list[ExportedProgram]]:
    """Undo the replacements that the block makes. They stay in the programs put into the list."""
    derived: list[ExportedProgram] = []
    shape_env = shape_env_of(traced_inputs(source)) if is_in_force("decomposed-source") else None
    if shape_env is None:
        yield derived
        return
    free = shape_env.var_to_sources.keys() - shape_env.replacements.keys()
    ranges = dict(shape_env.var_to_range)
    known = {name: copy.copy(each) for name, each in vars(shape_env).items() if name in _KNOWLEDGE}
    try:
        yield derived
    finally:
        replaced = free & shape_env.replacements.keys()
        if replaced:
            for program in derived:
                _write_replacements_out(program)
            for symbol in replaced:
                del shape_env.replacements[symbol]
            shape_env.var_to_range.update(ranges)
            vars(shape_env).update(known)
            _clear_caches(shape_env)


def _write_replacements_out(program: ExportedProgram) -> None:
    for node in Graphs(program).nodes():
        if "val" in node.meta:
            node.meta["val"] = pytree.tree_map(_as_replaced, node.meta["val"])
            node.meta.pop("tensor_meta", None)


def _as_replaced(value: Any) -> Any:
    """Return a traced value in terms of the symbols that are left."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        old = value.node
        return type(value)(type(old)(old.expr, old.shape_env, old.pytype, old.hint))
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
        sizes, strides = pytree.tree_map(_as_replaced, (list(value.shape), list(value.stride())))
        return restrided(value, sizes, strides)
    return value


def _clear_caches(shape_env: ShapeEnv) -> None:
    for name, count in vars(shape_env).items():
        if name.endswith("version_counter"):
            setattr(shape_env, name, count + 1)
    for method in vars(type(shape_env)).values():
        getattr(method, "cache_clear", lambda: None)()
