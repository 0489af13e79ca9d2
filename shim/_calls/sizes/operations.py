"""Describe a call of an operator as data, and make that call again on empty tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ... import _compat
from ..._compat import nodes_in
from ..._specs.programs.symbols import own_expr
from . import internals
from .contract import Operation
from .expressions import Expr, Shapes, evaluator, validate
from .lines import line_of
from .shape_env import Symbols

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)
# Stands for a size that depends on data. Any number will do, since it is never compared.
_DATA_DEPENDENT_SIZE = 7


class TracedCall(NamedTuple):
    """A call of an operator. Its arguments and result are traced values, or their nodes."""

    target: Any
    args: Any
    kwargs: Any
    result: Any
    line: str

    @classmethod
    def of(cls, node: torch.fx.Node) -> TracedCall:
        return cls(node.target, node.args, node.kwargs, node, "")


def operations_in(
    root: torch.fx.GraphModule, symbols: Symbols, only: Collection[str] = ()
) -> list[Operation]:
    """Return the calls whose shapes can vary, of all operators or `only` of those with these names.

    The like calls of repeated layers count once.
    """
    nodes = [x for x in nodes_in(root) if not only or _compat.name_of_function(x.target) in only]
    calls = {_key(node): node for node in reversed(nodes)}
    found = (as_operation(TracedCall.of(node), symbols) for node in reversed(calls.values()))
    return list(filter(None, found))


def as_operation(call: TracedCall, symbols: Symbols) -> Operation | None:
    """Describe a call as data. None if it is no operator's, or its shapes cannot vary."""
    if not isinstance(call.target, _compat.OpOverload):
        return None
    varies = False

    def restate(value: object) -> Expr | None:
        nonlocal varies
        varies = varies or isinstance(value, _SYMBOLIC)
        return symbols.restate_or_none(value)

    def describe(value: object) -> tuple[Any, ...]:
        value = traced_value(value)
        if isinstance(value, torch.Tensor) and not value.is_nested:
            return "tensor", tuple(map(restate, value.shape)), str(value.dtype), str(value.device)
        if isinstance(value, _SYMBOLIC):
            return "number", restate(value)
        if isinstance(value, list | tuple):
            return "list" if isinstance(value, list) else "tuple", *map(describe, value)
        if isinstance(value, _NAMED_IN_TORCH):
            return "torch", str(value)
        if isinstance(value, torch.device):
            return "device", str(value)
        if value is None or isinstance(value, int | float | str):
            return "plain", value
        return ("unknown",)

    results = tuple(
        tuple(map(restate, each.shape)) if torch.is_tensor(each) and not each.is_nested else None
        for each in pytree.tree_leaves(traced_value(call.result))
    )
    if all(shape is None for shape in results):
        return None
    args = tuple(map(describe, call.args))
    kwargs = tuple((name, describe(each)) for name, each in call.kwargs.items())
    if not varies or _fits_at_any_size(call.target, args, kwargs, results):
        return None
    line = line_of(call.result) if isinstance(call.result, torch.fx.Node) else call.line
    return Operation(str(call.target), args, kwargs, results, line)


def run(operation: Operation, shapes: Shapes) -> list[Any]:
    """Make the call on empty tensors, under a fake mode, and return the result's leaves."""
    args = [_made(each, shapes) for each in operation.args]
    kwargs = {name: _made(each, shapes) for name, each in operation.kwargs}
    return pytree.tree_leaves(_function(operation)(*args, **kwargs))


def is_pure(operation: Operation) -> bool:
    """Return whether an operator runs only torch's shape arithmetic, so a file may name it."""
    try:
        function = _function(operation)
    except (AttributeError, LookupError, RuntimeError):
        return False
    return function is operator.getitem or internals.only_computes_tensors(function)


def size_at(expr: Expr | None, shapes: Shapes) -> int:
    return int(_made(("number", expr), shapes))


def _fits_at_any_size(target: Any, args: Any, kwargs: Any, results: Any) -> bool:
    """Return whether the traced shapes show that a call fits at any size, without a replay."""
    shapes = [each[1] for each in (*args, *dict(kwargs).values()) if each[0] == "tensor"]
    if any(None in shape for shape in shapes):  # two unknown sizes need not be equal
        return False
    if target is torch.ops.aten.layer_norm.default:
        return bool(results == tuple(shapes[:1]))
    if target is torch.ops.aten.linear.default:
        (*rows, width), (outputs, *inputs), *bias = shapes
        return inputs == [width] and bias in ([], [(outputs,)]) and results == ((*rows, outputs),)
    is_pointwise = target.namespace == "aten" and torch.Tag.pointwise in target.tags
    is_transfer = target.namespace == "iree" and "logical_device" in str(target)
    return (is_pointwise or is_transfer) and bool(shapes) and len({*shapes, *results}) == 1


def _key(node: torch.fx.Node) -> object:
    """Return a key that is equal for like calls, and quicker to make than their descriptions."""

    def key(value: object) -> object:
        value = traced_value(value)
        if isinstance(value, torch.Tensor) and not value.is_nested:
            return value.dtype, *map(key, value.shape)
        if isinstance(value, _SYMBOLIC):
            return own_expr(value)
        return tuple(map(key, value)) if isinstance(value, list | tuple) else repr(value)

    if not isinstance(node.target, _compat.OpOverload):
        return None
    return node.target, key(node.args), key(list(node.kwargs.items())), key(node)


def traced_value(argument: object) -> Any:
    """Return what was traced for a node, by dynamo or after it. A node that has nothing stays."""
    if not isinstance(argument, torch.fx.Node):
        return argument
    return argument.meta.get("val", argument.meta.get("example_value", argument))


def _function(operation: Operation) -> Any:
    if operation.operator == "indexing":  # format version 2 has these
        return operator.getitem
    found = functools.reduce(getattr, operation.operator.split("."), torch.ops)
    if not isinstance(found, _compat.OpOverload):
        raise LookupError(f"there is no operator {operation.operator}")
    return found


def _made(described: tuple[Any, ...], shapes: Shapes) -> Any:
    """Make an argument again from its description, at these shapes."""
    match described:
        case "tensor", shape, dtype, device:
            sizes = [size_at(each, shapes) for each in shape]
            return torch.empty(sizes, dtype=_made(("torch", dtype), shapes), device=device)
        case "number", None:
            return _DATA_DEPENDENT_SIZE
        case "number", expr:
            validate(expr)
            return evaluator(expr)(shapes)
        case "list", *items:
            return [_made(each, shapes) for each in items]
        case "tuple", *items:
            return tuple(_made(each, shapes) for each in items)
        case "slice", *items:
            return slice(*(_made(each, shapes) for each in items))
        case ("ellipsis",):
            return ...
        case "torch", name if isinstance(vars(torch).get(name[6:]), _NAMED_IN_TORCH):
            return vars(torch)[name.removeprefix("torch.")]
        case "device", name:
            return torch.device(name)
        case "plain", value:
            return value
    raise TypeError("it takes an object")
