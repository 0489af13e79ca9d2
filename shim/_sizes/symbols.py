"""Restate the tracer's sympy expressions in terms of the axes of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch
from .expressions import Expr, Place, size

if TYPE_CHECKING:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

# The classes of sympy and of torch that each operation stands for.
_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "/": "TrueDiv IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "<<": "LShift",
    ">>": "RShift",
    "&": "And BitwiseFn_bitwise_and",
    "|": "Or BitwiseFn_bitwise_or",
    "^": "BitwiseFn_bitwise_xor",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "not": "Not",
    "where": "Where ITE",
    "min": "Min",
    "max": "Max",
    "abs": "Abs",
    "float": "ToFloat",
    "round": "Round RoundToInt RoundDecimal",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "Trunc TruncToInt TruncToFloat",
    **{name: f"{name} OpaqueUnaryFn_{name}" for name in ("sqrt", "exp", "log", "log2")},
}
_OPERATION = {cls: name for name, classes in _CLASSES.items() for cls in classes.split()}


class NotAnInputSize(LookupError):
    """An expression depends on data or on a stride."""


def sizes_of(value: Any) -> Sequence[Any]:
    """The shape of what a graph holds for an input, where a dynamic int counts as one axis."""
    if isinstance(value, torch.Tensor):
        return () if value.is_nested else tuple(value.shape)
    return (value,) if isinstance(value, torch.SymInt) else ()


def symbolic_axes(inputs: Sequence[Any]) -> Iterator[tuple[Place, torch.SymInt]]:
    for leaf, value in enumerate(inputs):
        for axis, each in enumerate(sizes_of(value)):
            if isinstance(each, torch.SymInt):
                yield (leaf, axis), each


def settled(expr: sympy.Basic, shape_env: ShapeEnv) -> sympy.Basic:
    """With each symbol replaced that was found equal to something else. Torch's way is slower."""
    while not shape_env.replacements.keys().isdisjoint(expr.free_symbols):
        expr = expr.xreplace(shape_env.replacements)
    return expr


def settled_size(size: torch.SymInt) -> sympy.Expr:
    return settled(_torch.own_expr(size), size.node.shape_env)


class Symbols:
    """The symbols of a graph, each as the first axis of the inputs that determines it."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        axes = dict(symbolic_axes(inputs))
        self.shape_env = next((each.node.shape_env for each in axes.values()), None)
        self._replacements = self.shape_env.replacements if self.shape_env else {}
        self._known: dict[sympy.Basic, Expr] = {}
        exprs = {place: settled_size(each) for place, each in axes.items()}
        for place, expr in exprs.items():
            if expr.is_Symbol:
                self._known.setdefault(expr, size(place))
        for place, expr in exprs.items():
            if expr.args:
                self._solve(expr, place)

    def restate(self, value: Any) -> Expr:
        """A plain or symbolic number, or a sympy expression.

        Raises:
            NotAnInputSize: the sizes of the inputs do not determine it.
            NotImplementedError: it uses a function that records cannot hold.
        """
        if isinstance(value, bool | int | float):
            return value
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            value = _torch.own_expr(value)
        if value not in self._known:
            self._known[value] = self._translate(value)
        return self._known[value]

    def restate_or_none(self, value: Any) -> Expr | None:
        with contextlib.suppress(NotAnInputSize, NotImplementedError):
            return self.restate(value)
        return None

    def _translate(self, expr: sympy.Basic) -> Expr:
        kind = type(expr).__name__
        if expr.is_Symbol:
            if expr not in self._replacements:
                raise NotAnInputSize(expr)
            return self.restate(self._replacements[expr])
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(expr)
        if expr.is_Rational:
            return int(expr) if expr.is_Integer else ("ratio", int(expr.p), int(expr.q))
        if expr.is_Float:
            return float(expr)
        if kind == "Piecewise":
            *branches, (last, _) = [tuple(map(self.restate, pair)) for pair in expr.args]
            for value, test in reversed(branches):
                last = ("where", test, value, last)
            return last
        operands = [self.restate(each) for each in expr.args]
        if kind == "Identity":
            return operands[0]
        if kind not in _OPERATION:
            raise NotImplementedError(kind)
        return (_OPERATION[kind], *operands)

    def _solve(self, expr: sympy.Expr, place: Place) -> None:
        """The root of a derived dim may be on no axis, as `half` where there is only `2 * half`."""
        unknown = expr.free_symbols - self._known.keys()
        if len(unknown) == 1:
            offset, term = expr.as_independent(*unknown, as_Add=True)
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and factor.is_Integer:
                shifted = ("+", size(place), self.restate(-offset)) if offset != 0 else size(place)
                self._known[symbol] = ("//", shifted, int(factor))
