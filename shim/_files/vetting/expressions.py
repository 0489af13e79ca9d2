"""Check the text that torch evaluates as Python: the expressions of sizes, and the guards on them.

Each may hold only arithmetic, and only as much of it as is quick to compute and to expand.
"""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from .loading import Unsafe

_MOST_CHARACTERS = 100_000
_MOST_DEGREE = 64
_MOST_TERMS = 5_000

_SYMBOL = re.compile(r"[a-z]{1,3}\d{1,7}|oo|int_oo|true|false")
_SIZE_FUNCTIONS = re.compile(
    r"""Add|Mul|Pow|Integer|Rational|Mod|Max|Min|Abs|floor|ceiling|sqrt|And|Or|Not|Xor|ITE|Piecewise
    |ExprCondPair|Eq|Ne|Lt|Le|Gt|Ge|Equality|Unequality|(Strict)?(Less|Greater)Than|PythonMod
    |(Floor|Clean|Ceil|True|IntTrue|FloatTrue)Div|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat
    |Trunc|Round|RoundDecimal|[LR]Shift|PowByNatural|FloatPow|Where|Identity|ModularIndexing
    |IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_[a-z2]+|BitwiseFn_bitwise_(and|or|xor)""",
    re.VERBOSE,
)
_GUARD_FUNCTIONS = re.compile(
    r"""abs|max|min|round|float|int|bool|IsNonOverlappingAndDenseIndicator
    |cast_symbool_to_symint_guardless|math\.(floor|ceil|trunc|sqrt|log2?|isnan|a?(sin|cos|tan)h?)
    |torch\._?sym_[a-z2]+""",
    re.VERBOSE,
)
_POWERS = ("Pow", "PowByNatural", "FloatPow", "LShift", "RShift")
_NUMBER = re.compile(r"-?\d{1,40}(\.\d{0,40})?(e[-+]?\d{1,3})?")


class _Cost(NamedTuple):
    """An expression as a polynomial: its degree, and how many terms it expands to."""

    degree: int = 1
    terms: int = 1


_Leaf = Callable[[ast.expr], bool]


@functools.lru_cache(4096)
def check_size(text: str) -> None:
    """Raise unless it is arithmetic on symbols, as sympy writes it."""
    if not _is_arithmetic(text, _SIZE_FUNCTIONS, _is_symbol):
        raise Unsafe(f"its size {text!r:.200} is no plain arithmetic")


def has_variable_power(text: str) -> bool:
    """Return whether a checked size may have a symbol in an exponent, as `2**s0` has."""
    if not any(each in text for each in ("**", "<<", ">>", *_POWERS)):
        return False
    exponents = (_exponent_of(node) for node in ast.walk(ast.parse(text, mode="eval")))
    return any(each is not None and _number_of(each) is None for each in exponents)


def is_guard(text: str) -> bool:
    """Return whether text is arithmetic on the inputs `L[...]`, and safe within double quotes."""
    return is_quotable(text) and _is_arithmetic(text, _GUARD_FUNCTIONS, _is_input)


def is_quotable(text: str) -> bool:
    """Return whether torch can put it between double quotes, where it escapes nothing."""
    return '"' not in text and "\\" not in text and text.isprintable()


def _is_arithmetic(text: str, functions: re.Pattern[str], is_leaf: _Leaf) -> bool:
    if not (isinstance(text, str) and len(text) <= _MOST_CHARACTERS and text.isprintable()):
        return False
    try:
        _cost(ast.parse(text, mode="eval").body, functions, is_leaf)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        return False
    return True


def _cost(node: ast.expr, functions: re.Pattern[str], is_leaf: _Leaf) -> _Cost:
    """Raise a `ValueError` for what is no arithmetic, or is too costly."""
    if is_leaf(node) or _number_of(node) is not None:
        return _Cost()
    operation, operands = _operation_of(node, functions)
    costs = [_cost(each, functions, is_leaf) for each in operands] or [_Cost()]
    degree = max(each.degree for each in costs)
    exponent = _exponent_of(node)
    if exponent is not None:
        number = _number_of(exponent)
        # A variable exponent counts as the largest, so that powers of powers are refused.
        power = _MOST_DEGREE if number is None else math.ceil(abs(number))
        if power > _MOST_DEGREE or (number is None and not _is_linear(exponent)):
            raise ValueError("too large a power")
        cost = _Cost(degree * power, costs[0].terms ** power if number else 1)
    elif operation == "Mul":
        # A number does not raise the degree, and is bounded where it is read.
        variable = [x for x, each in zip(costs, operands, strict=True) if _number_of(each) is None]
        cost = _Cost(sum(x.degree for x in variable) or 1, math.prod(x.terms for x in costs))
    else:
        cost = _Cost(degree, sum(each.terms for each in costs) if operation == "Add" else 1)
    if cost.degree > 2 * _MOST_DEGREE or cost.terms > _MOST_TERMS:
        raise ValueError("too large a polynomial")
    return cost


def _operation_of(node: ast.expr, functions: re.Pattern[str]) -> tuple[str, list[ast.expr]]:
    match node:
        case ast.Call(keywords=[]) if functions.fullmatch(ast.unparse(node.func)):
            return ast.unparse(node.func), node.args
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            return "Add", [node.left, node.right]
        case ast.BinOp():
            return "Mul" if isinstance(node.op, ast.Mult) else "", [node.left, node.right]
        case ast.UnaryOp():
            return "Add", [node.operand]
        case ast.BoolOp():
            return "", node.values
        case ast.Compare():
            return "", [node.left, *node.comparators]
        case ast.IfExp():
            return "", [node.test, node.body, node.orelse]
        case ast.Tuple() if functions is _SIZE_FUNCTIONS:  # a branch of `Piecewise`
            return "", node.elts
    raise ValueError("no arithmetic")


def _exponent_of(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.BinOp(op=ast.Pow() | ast.LShift() | ast.RShift()):
            return node.right
        case ast.Call(func=ast.Name(id=name), args=[_, exponent, *_]) if name in _POWERS:
            return exponent
        case ast.Call(func=ast.Name(id="RoundDecimal" | "round"), args=[_, digits]):
            return digits
    return None


def _is_linear(exponent: ast.expr) -> bool:
    """Return whether an exponent has neither a power nor a large number in it."""
    parts = [each for each in ast.walk(exponent) if isinstance(each, ast.expr)]
    numbers = [abs(_number_of(each) or 0) for each in parts]
    is_short = len(parts) <= 16 and max(numbers) <= _MOST_DEGREE
    return is_short and all(_exponent_of(each) is None for each in parts)


def _number_of(node: ast.expr) -> float | None:
    match node:
        case ast.Constant(value=int(value) | float(value)) if abs(value) < 1e309:
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
            positive = _number_of(node.operand)
            return positive and -positive
        case ast.Call(func=ast.Name(id="Integer"), args=[number], keywords=[]):
            return _number_of(number)
        case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str(text))]):
            is_usual = all(ast.unparse(each) == "precision=53" for each in node.keywords)
            return float(text) if is_usual and _NUMBER.fullmatch(text) else None
    return None


def _is_symbol(node: ast.expr) -> bool:
    match node:
        case ast.Name(id=name):
            return bool(_SYMBOL.fullmatch(name))
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]):
            flags = [each.arg and getattr(each.value, "value", None) for each in node.keywords]
            return bool(_SYMBOL.fullmatch(name)) and all(type(each) is bool for each in flags)
    return False


def _is_input(node: ast.expr) -> bool:
    """Return whether it is a constant, or reads an input, as in `L['cache'].key.size()[0]`."""
    match node:
        case ast.Name(id="L" | "inf") | ast.Attribute(value=ast.Name(id="math"), attr="inf"):
            return True
        case ast.Constant(value=str(text)):
            return "'" not in text
        case ast.Subscript(value=ast.Constant()) | ast.Attribute(value=ast.Constant()):
            return False
        case ast.Subscript():
            keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            return _is_input(node.value) and all(map(_is_key, keys))
        case ast.Attribute():
            return _is_input(node.value) and not node.attr.startswith("__")
        case ast.Call(func=ast.Attribute(attr="size" | "stride" | "storage_offset"), args=[]):
            return not node.keywords and _is_input(node.func)
    return False


def _is_key(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return "'" not in str(node.value)
    return _number_of(node) is not None
