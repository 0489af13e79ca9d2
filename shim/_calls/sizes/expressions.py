"""Arithmetic on the sizes of a call, as data: a number, or an operation's name and its operands.

`("size", 2, 0)` is axis 0 of the third leaf. Saved records hold the names in `OPERATIONS`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

Expr: TypeAlias = "bool | int | float | tuple[Any, ...]"
Place = tuple[int, int]  # a leaf of the call, and an axis of it
# The shape of each leaf of a call. A dynamic int counts as a shape of one size.
Shapes = Sequence[Sequence[int]]


# The limit for any number that is computed, so that `9 ** 9 ** 9` in a file costs nothing.
MOST_BITS = 1024
# Each comparison, with its opposite.
COMPARISONS = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def _bits(number: Any) -> int:
    """Return how many bits an exact number takes. A float counts as none, since it cannot grow."""
    if type(number) is Fraction:
        return max(_bits(number.numerator), _bits(number.denominator))
    return number.bit_length() if type(number) is int else 0


def _limit(bits: Any) -> None:
    if bits > MOST_BITS:
        raise OverflowError(f"it computes a number of more than {MOST_BITS} bits")


def _chained(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Extend an operation to any number of operands, and limit the size of each result."""

    def chained(result: object, *operands: object) -> Any:
        for each in operands:
            result = combine(result, each)
            _limit(_bits(result))
        return result

    return chained


def _power(base: object, exponent: Any) -> Any:
    if _bits(base) > 1 and _bits(exponent):
        _limit((_bits(base) - 1) * abs(exponent))
    return (Fraction(base) if type(base) is int and exponent < 0 else base) ** exponent


def _shift(number: Any, places: Any) -> Any:
    _limit(places)
    return number << places


def _round(number: Any, *digits: Any) -> Any:
    _limit(sum(map(abs, digits)))
    return round(number, *digits)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": _chained(operator.add),
    "*": _chained(operator.mul),
    "/": _chained(operator.truediv),
    "//": operator.floordiv,
    "%": _chained(operator.mod),
    "**": _chained(_power),
    "<<": _chained(_shift),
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
    "round": _round,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "log2": math.log2,
}


def size(place: Place) -> Expr:
    """Return the expression that reads one axis of a call."""
    return ("size", *place)


def evaluator(expr: Expr) -> Callable[[Shapes], Any]:
    """Return a function that computes the expression. It works on symbolic sizes too."""
    if not isinstance(expr, tuple):
        return lambda shapes: expr
    if expr[0] == "size":
        _, leaf, axis = expr
        return lambda shapes: shapes[leaf][axis]
    apply = OPERATIONS[expr[0]]
    operands = [evaluator(each) for each in expr[1:]]
    # Most operations have two operands, and this is twice as quick as the general case.
    if len(operands) == 2:
        left, right = operands
        return lambda shapes: apply(left(shapes), right(shapes))
    return lambda shapes: apply(*[operand(shapes) for operand in operands])


def passes(test: Callable[[Shapes], object], shapes: Shapes) -> bool:
    """Return whether a condition's evaluator says yes. One that divides by a size of 0 does not."""
    try:
        return bool(test(shapes))
    except (ArithmeticError, ValueError):
        return False


def holds_at(condition: Expr, shapes: Shapes) -> bool:
    return passes(evaluator(condition), shapes)


def places(data: object) -> Iterator[Place]:
    """Yield the axes that an expression reads, or any tuple that holds expressions."""
    match data:
        case "size", int(leaf), int(axis):
            yield leaf, axis
        case tuple():
            for each in data:
                yield from places(each)


def numbers_in(data: object) -> Iterator[int]:
    """Yield the magnitudes of the whole numbers in an expression."""
    if type(data) is int:
        yield abs(data)
    elif isinstance(data, tuple) and data[0] != "size":
        for each in data:
            yield from numbers_in(each)


def validate(expr: object) -> None:
    """Refuse what is no expression, such as a string, which `*` would repeat."""
    match expr:
        case int() | float():
            _limit(_bits(expr))
        case "size", int(), int():
            pass
        case str(name), *operands if name in OPERATIONS:
            for each in operands:
                validate(each)
        case _:
            raise ValueError(f"{expr!r:.60} is no arithmetic on sizes")


def substitute(data: Any, new: Callable[[Place], Expr]) -> Any:
    """Return an expression over other sizes, or any plain tuple that holds expressions."""
    match data:
        case "size", int(leaf), int(axis):
            return new((leaf, axis))
        case tuple():
            return tuple(substitute(each, new) for each in data)
    return data


def show(expr: Expr, names: Mapping[Expr, str], *, inner: bool = False) -> str:
    """Write it as Python. `names` has each size, and any larger part with a name of its own."""
    if not isinstance(expr, tuple):
        return str(expr)
    name, *operands = expr
    if expr in names:
        text = names[expr]
        return f"({text})" if inner and not text.isidentifier() and text[-1] != "]" else text
    if name == "ratio":
        name = "/"
    if name[0].isalpha():
        return f"{name}({', '.join(show(each, names) for each in operands)})"
    if name == "+":
        text = _show_sum(operands, names)
    else:
        is_number = name in COMPARISONS and not isinstance(operands[0], tuple)
        if is_number:  # `n >= 4` reads better than `4 <= n`
            name = name.translate(str.maketrans("<>", "><"))
            operands = operands[::-1]
        parts = [show(each, names, inner=name not in COMPARISONS) for each in operands]
        text = f" {name} ".join(parts)
    return f"({text})" if inner else text


def _show_sum(terms: Sequence[Expr], names: Mapping[Expr, str]) -> str:
    """Write a sum with minus signs, where sympy has `-1 + n` and `m + -1 * n`."""
    added = []
    subtracted = []
    for term in sorted(terms, key=lambda each: not isinstance(each, tuple)):
        match term:
            case int(number) | float(number) if number < 0:
                subtracted.append(str(-number))
            case "*", -1, only:
                subtracted.append(show(only, names, inner=True))
            case "*", int(factor), *others if factor < 0:
                factors = others if factor == -1 else [-factor, *others]
                subtracted.append(show(("*", *factors), names))
            case "*", *_:
                added.append(show(term, names))
            case _:
                added.append(show(term, names, inner=True))
    return " - ".join([" + ".join(added) or "0", *subtracted])
