"""Write to the `ShapeEnv` and the ranges of a finished program what its spec declared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch.export import ExportedProgram

from ..._compat import RELEASE
from ..dynamic_shapes.dims import DimHint
from .symbols import own_expr, settled, settled_size, shape_env_of, symbolic_axes

if TYPE_CHECKING:
    import sympy
    from torch._guards import Source
    from torch.fx.experimental.symbolic_shapes import ShapeEnv


class Constraints:
    """The ranges and ties of a program's symbolic sizes. `of` makes one if it has any."""

    def __init__(
        self, program: ExportedProgram, inputs: Sequence[object], shape_env: ShapeEnv
    ) -> None:
        self._program = program
        self._inputs = inputs
        self._shape_env = shape_env

    @classmethod
    def of(cls, program: ExportedProgram, inputs: Sequence[object]) -> Constraints | None:
        shape_env = shape_env_of(inputs)
        return cls(program, inputs, shape_env) if shape_env else None

    def add_missing_ranges(self) -> None:
        """Give a range to each size that the model does not read, since `load` needs one."""
        ranges = self._program.range_constraints
        shape_env = self._shape_env
        for _, size in symbolic_axes(self._inputs):
            symbol = own_expr(size)
            if symbol.is_Symbol and symbol not in ranges and symbol not in shape_env.replacements:
                ranges[symbol] = shape_env.var_to_range[symbol]

    def unify(self, named: Iterable[tuple[str, torch.SymInt]]) -> None:
        """Make the sizes of one name one size, as if the model had compared them."""
        shape_env = self._shape_env
        first: dict[str, torch.SymInt] = {}
        merged: dict[sympy.Symbol, sympy.Symbol] = {}
        compound = []

        def root(size: torch.SymInt) -> sympy.Expr:
            expr = settled_size(size)
            while expr in merged:
                expr = merged[expr]
            return expr

        for name, size in named:
            if first.setdefault(name, size) is not size:
                one = root(first[name])
                other = root(size)
                if one.is_Symbol and other.is_Symbol and one != other:
                    merged[other] = one
                    ranges = shape_env.var_to_range
                    if ranges[one] != ranges[other]:
                        ranges[one] &= ranges[other]
                elif one != other:
                    compound.append((first[name], size))
        frozen = shape_env.frozen
        shape_env.frozen = False
        if merged:
            _replace_symbols(shape_env, merged)
        for one, other in compound:
            bool(one == other)
        shape_env.frozen = frozen

    def write_ranges(self, free: Sequence[tuple[torch.SymInt, DimHint | None]]) -> None:
        """Give each size the range that tracing found, within the bounds of its hint."""
        from torch.utils._sympy.value_ranges import ValueRanges

        constraints = self._program.range_constraints
        shape_env = self._shape_env
        exprs = [(settled_size(size), hint) for size, hint in free]
        found = {expr: shape_env.bound_sympy(expr) for expr in {expr for expr, _ in exprs}}
        ranges = [*constraints.items(), *found.items()]
        for expr, hint in exprs:
            if hint:
                lower = hint.min or 0
                upper = found[expr].upper if hint.max is None else hint.max
                if lower <= upper:
                    ranges.append((expr, ValueRanges(lower, upper)))

        constraints.clear()
        for expr, bounds in ranges:
            expr = settled(expr, shape_env)
            if expr.free_symbols and constraints.setdefault(expr, bounds) != bounds:
                constraints[expr] &= bounds
        for symbol in {symbol for expr in constraints for symbol in expr.free_symbols}:
            if symbol in shape_env.var_to_range:
                constraints.setdefault(symbol, shape_env.var_to_range[symbol])

    def source_of(self, size: int | torch.SymInt) -> Source | None:
        """Return what a printed guard calls the size."""
        symbol = own_expr(size) if isinstance(size, torch.SymInt) else None
        return next(iter(self._shape_env.var_to_sources.get(symbol, [])), None)

    def rename_sources(self, rename: Callable[[Source], Source]) -> None:
        for sources in self._shape_env.var_to_sources.values():
            sources[:] = map(rename, sources)
        _print_guards(self._program, self._shape_env)


def _replace_symbols(shape_env: ShapeEnv, equal: dict[sympy.Symbol, sympy.Symbol]) -> None:
    """Make symbols equal. Only the last goes through torch's setter, which is slow."""
    *others, last = equal.items()
    shape_env.replacements.update(others)
    shape_env._set_replacement(*last, "one name")


def _print_guards(program: ExportedProgram, shape_env: ShapeEnv) -> None:
    from torch.export.exported_program import _convert_guards_to_code

    source = shape_env if RELEASE < (2, 10) else program.graph_module
    program._guards_code = _convert_guards_to_code(source)
