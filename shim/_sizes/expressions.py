"""Arithmetic on the sizes of a call, as data: a number, or an operation's name and its operands.

`("size", 2, 0)` is axis 0 of the third leaf. Saved records hold the names in `OPERATIONS`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

Expr: TypeAlias = "bool | int | float | tuple[Any, ...]"
Place = tuple[int, int]  # a leaf of the call, and an axis of it
Shapes = Sequence[Sequence[int]]  # one for each leaf; a dynamic int has itself as its one size


def _chained(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(combine, operands)


def _exact_power(base: Any, exponent: Any) -> Any:
    return (Fraction(base) if type(base) is int and exponent < 0 else base) ** exponent


OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": _chained(operator.add),
    "*": _chained(operator.mul),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _exact_power,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": _chained(operator.and_),
    "|": _chained(operator.or_),
    "^": _chained(operator.xor),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "not": operator.not_,
    "where": lambda test, then, otherwise: then if test else otherwise,
    "ratio": Fraction,
    "min": min,
    "max": max,
    "abs": abs,
    "float": float,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "log2": math.log2,
}


def size(place: Place) -> Expr:
    return ("size", *place)


def evaluator(expr: Expr) -> Callable[[Shapes], Any]:
    """A function that computes the expression. It works on symbolic sizes too."""
    if not isinstance(expr, tuple):
        return lambda shapes: expr
    if expr[0] == "size":
        _, leaf, axis = expr
        return lambda shapes: shapes[leaf][axis]
    apply, operands = OPERATIONS[expr[0]], [evaluator(each) for each in expr[1:]]
    if len(operands) == 2:  # nearly all, and twice as quick without the list
        left, right = operands
        return lambda shapes: apply(left(shapes), right(shapes))
    return lambda shapes: apply(*[operand(shapes) for operand in operands])


def places(data: object) -> Iterator[Place]:
    """Those that an expression reads, or any tuple that holds expressions."""
    match data:
        case "size", int(leaf), int(axis):
            yield leaf, axis
        case tuple():
            for each in data:
                yield from places(each)


def substitute(expr: Expr, new: Callable[[Place], Expr]) -> Expr:
    if not isinstance(expr, tuple):
        return expr
    if expr[0] == "size":
        return new((expr[1], expr[2]))
    return (expr[0], *(substitute(operand, new) for operand in expr[1:]))


def show(expr: Expr, names: Mapping[Place, str], *, inner: bool = False) -> str:
    if not isinstance(expr, tuple):
        return str(expr)
    name, *operands = expr
    if name == "size":
        return names[operands[0], operands[1]]
    if name[0].isalpha():
        return f"{name}({', '.join(show(each, names) for each in operands)})"
    is_comparison = name in ("==", "!=", "<", "<=", ">", ">=")
    text = f" {name} ".join(show(each, names, inner=not is_comparison) for each in operands)
    return f"({text})" if inner else text
