"""Rewrite arithmetic on sizes for a reader that has only a few operations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .editing import Emitter, Size
from .nodes import value_of

_FINEST = 2**10  # the largest denominator of a constant that counts as exact


def use_whole_numbers(node: Node) -> None:
    """Compute a size by sums, products and floor division, if it can be."""
    if not isinstance(value_of(node), torch.SymInt) or not node.args:
        return
    emit = Emitter(node)
    operand: Any = node.args[0]
    if node.target is operator.neg:
        emit.become(operator.mul, operand, -1)
    elif node.target is operator.abs:
        emit.become(torch.sym_max, operand, emit.compute(operator.mul, operand, -1))
    elif node.target is getattr(torch, "sym_sum", ...):
        _fold(node, operator.add, [0, *operand])
    elif node.target is operator.pow and type(node.args[1]) is int and node.args[1] > 0:
        _fold(node, operator.mul, [1, *[operand] * node.args[1]])
    elif node.target in (math.floor, math.ceil, math.trunc, torch.sym_int):
        _round_by_dividing(node, emit)


def _round_by_dividing(node: Node, emit: Emitter) -> None:
    """Round a quotient of two ints by floor division."""
    ratio = _as_ratio(node.args[0], emit)
    if not ratio:
        return
    if node.target is math.ceil:
        negated = emit.compute(operator.mul, ratio[0], -1)
        emit.become(operator.mul, emit.compute(operator.floordiv, negated, ratio[1]), -1)
    elif node.target is math.floor or all(map(_is_never_negative, ratio)):
        emit.become(operator.floordiv, *ratio)


def _fold(node: Node, combine: Callable[..., Any], terms: list[Size]) -> None:
    *others, last = terms
    step = functools.partial(Emitter(node).compute, combine)
    Emitter(node).become(combine, functools.reduce(step, others), last)


def _is_never_negative(size: Size) -> bool:
    value = value_of(size)
    return bool(value >= 0 if isinstance(value, int) else value.node.expr.is_nonnegative)


def _as_ratio(number: object, emit: Emitter) -> tuple[Size, Size] | None:
    """Return the two ints that a float is the quotient of, if at most its last step has rounded."""
    if isinstance(number, Node) and number.target is operator.truediv:
        top, bottom = (_exactly(each, emit) for each in number.args)
        if top and bottom:
            return emit.product([top[0], bottom[1]]), emit.product([top[1], bottom[0]])
    return _exactly(number, emit)


def _exactly(number: object, emit: Emitter) -> tuple[Size, int] | None:
    """Write a number as an int over a small power of 2, which a float holds without rounding."""
    if isinstance(number, int | float):
        numerator, denominator = float(number).as_integer_ratio()
        return (numerator, denominator) if denominator <= _FINEST else None
    if not isinstance(number, Node):
        return None
    if isinstance(value_of(number), torch.SymInt):
        return number, 1
    is_divided_by_one = number.target is operator.truediv and number.args[1] == 1
    if number.target is torch.sym_float or is_divided_by_one:
        return _exactly(number.args[0], emit)
    if number.target is operator.mul:
        left, right = (_exactly(each, emit) for each in number.args)
        if left and right:
            return emit.product([left[0], right[0]]), left[1] * right[1]
    return None
