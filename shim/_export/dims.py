"""Strings and hints as dims.

Each such axis is traced with a free symbol, once. What the spec promises about it is settled on
the finished program: one name is one size, and what must be dynamic is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .. import _torch
from .._arguments.errors import Problems
from .._patches import mends
from .._program.inputs import shape_env_of
from .._sizes.symbols import settled, settled_size, symbolic_axes
from .._spec.dims import (
    admits,
    as_hint,
    is_dynamic,
    is_named,
    is_torch_hint,
    must_be_dynamic,
    name_of,
    root_of,
)
from .hints import unconstrained_dim
from .state import Axis, Export, Traced

if TYPE_CHECKING:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv


def stand_ins(export: Export, reads_auto: bool = _torch.HAS_AUTO) -> dict[Axis, Any]:
    """What to give torch for each dim that it cannot read."""
    dims = [axis.dim for axis in export.axes if is_named(axis.dim)]
    named = {dim.__name__: dim for dim in [*map(root_of, dims), *dims]}
    auto_works = _torch.HINTS_MIX_WITH_DIMS or (reads_auto and not named)

    found: dict[Axis, Any] = {}
    for axis in export.axes if mends("named-axes") else ():
        dim = axis.dim
        if type(dim) is int:
            if not _torch.TAKES_SIZE_AS_DIM:
                found[axis] = None
        elif isinstance(dim, str) and dim in named:
            found[axis] = named[dim]
        elif isinstance(dim, str) or (as_hint(dim) and not (auto_works and is_torch_hint(dim))):
            if not is_dynamic(dim):
                found[axis] = None
            elif auto_works:
                found[axis] = torch.export.Dim.AUTO
            elif export.widened.get(axis, axis.example) < 2:  # torch fixes sizes 0 and 1
                found[axis] = None
            else:
                found[axis] = unconstrained_dim(len(found))
                if isinstance(dim, str):
                    named[dim] = found[axis]
    return found


def settle(export: Export, traced: Traced) -> None:
    sizes = {axis: traced.size_of(axis) for axis in export.axes if is_dynamic(axis.dim)}
    if shape_env := shape_env_of(traced.inputs):
        symbolic = {axis: size for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
        if mends("unread-inputs"):
            _add_missing_ranges(traced, shape_env)
        _unify(symbolic, shape_env)
        if free := {axis: size for axis, size in symbolic.items() if axis in export.stand_ins}:
            _write_ranges(traced, free, shape_env)
    check_promises(export, sizes)


def check_promises(export: Export, sizes: dict[Axis, Any]) -> None:
    problems = Problems()
    for axis, size in sizes.items():
        hint, example = as_hint(axis.dim), axis.example
        subject = f"axis {axis.index} is {name_of(axis.dim) or hint!r}"
        if must_be_dynamic(axis.dim) and (fixed := _static_size(size)) is not None:
            problems.add(axis.node.path, f"{subject}, but {_why_static(export, axis, size, fixed)}")
        elif hint and not admits(hint, example):
            problems.add(axis.node.path, f"{subject}, but the example has size {example}")
    problems.raise_any(f"dynamic_shapes does not hold for {export.call.title}")


def _static_size(size: int | torch.SymInt) -> int | None:
    if not isinstance(size, torch.SymInt):
        return size
    return int(expr) if (expr := settled_size(size)).is_Integer else None


def _why_static(export: Export, axis: Axis, size: Any, fixed: int) -> str:
    if fixed < 2:
        return f"torch fixes an example of size {fixed}; use 2 or more"
    watch = export.watch
    own = _torch.own_expr(size) if isinstance(size, torch.SymInt) else None
    lines = [line for (_, value), line in watch.fixed.items() if value == fixed]
    if not lines and type(axis.node.value) not in (torch.Tensor, torch.nn.Parameter):
        return f"this torch keeps the sizes of a {type(axis.node.value).__name__} static"
    line = watch.replaced.get(own) or " or ".join(dict.fromkeys(filter(None, lines)))
    return f"the model fixes it at {fixed}" + (f", at {line}" if line else "")


def _add_missing_ranges(traced: Traced, shape_env: ShapeEnv) -> None:
    """The symbol of an input that the model does not read may have none, and `load` needs one."""
    ranges = traced.program.range_constraints
    for _, size in symbolic_axes(traced.inputs):
        symbol = _torch.own_expr(size)
        if symbol.is_Symbol and symbol not in ranges and symbol not in shape_env.replacements:
            ranges[symbol] = shape_env.var_to_range[symbol]


def _unify(sizes: dict[Axis, torch.SymInt], shape_env: ShapeEnv) -> None:
    """Make the axes of one name one size, as if the model had compared them."""
    first: dict[str, torch.SymInt] = {}
    merged: dict[sympy.Symbol, sympy.Symbol] = {}
    compound = []

    def root(size: torch.SymInt) -> sympy.Expr:
        expr = settled_size(size)
        while expr in merged:
            expr = merged[expr]
        return expr

    for axis, size in sizes.items():
        if (name := name_of(axis.dim)) is not None and first.setdefault(name, size) is not size:
            one, other = root(first[name]), root(size)
            if one.is_Symbol and other.is_Symbol and one != other:
                merged[other] = one
                if (ranges := shape_env.var_to_range)[one] != ranges[other]:
                    ranges[one] &= ranges[other]
            elif one != other:
                compound.append((first[name], size))
    frozen, shape_env.frozen = shape_env.frozen, False
    if merged:
        _torch.replace_symbols(shape_env, merged)
    for one, other in compound:
        bool(one == other)
    shape_env.frozen = frozen


def _write_ranges(traced: Traced, free: dict[Axis, torch.SymInt], shape_env: ShapeEnv) -> None:
    """Give each free axis the range that tracing found, for whoever reads torch's constraints."""
    from torch.utils._sympy.value_ranges import ValueRanges

    constraints = traced.program.range_constraints
    exprs = {axis: settled_size(size) for axis, size in free.items()}
    found = {expr: shape_env.bound_sympy(expr) for expr in set(exprs.values())}
    ranges = [*constraints.items(), *found.items()]
    for axis, expr in exprs.items():
        if hint := as_hint(axis.dim):
            lower, upper = hint.min or 0, found[expr].upper if hint.max is None else hint.max
            if admits(hint, axis.example) and lower <= upper:
                ranges.append((expr, ValueRanges(lower, upper)))

    constraints.clear()
    for expr, bounds in ranges:
        expr = settled(expr, shape_env)
        if expr.free_symbols and constraints.setdefault(expr, bounds) != bounds:
            constraints[expr] &= bounds
    for symbol in {symbol for expr in constraints for symbol in expr.free_symbols}:
        if symbol in shape_env.var_to_range:
            constraints.setdefault(symbol, shape_env.var_to_range[symbol])
