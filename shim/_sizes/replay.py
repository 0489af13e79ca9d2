"""Find an operator whose result, at given sizes, lacks the shape that it was traced with.

Each call is made alone, on fake tensors of its traced inputs. Up to the first that differs those
are the real shapes, and the like calls of repeated layers are made once.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _torch
from .contract import Operation
from .expressions import Expr, Shapes, evaluator
from .symbols import Symbols

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)
_INDEXING = "indexing"
_DATA_DEPENDENT_SIZE = 7  # any will do, since no such size is compared


def operations_in(graph_module: torch.fx.GraphModule, symbols: Symbols) -> list[Operation]:
    graphs = [each.graph for each in graph_module.modules() if hasattr(each, "graph")]
    found: dict[tuple[Any, ...], Operation] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        if operation := as_operation(node, node.args, node.kwargs, symbols):
            found.setdefault(operation[:-1], operation)
    return list(found.values())


def as_operation(node: torch.fx.Node, args: Any, kwargs: Any, symbols: Symbols) -> Operation | None:
    """None for a node that is no operator's, or whose shapes cannot vary."""
    # Dynamo drops an unused `x[:4]` before it has become any operator.
    is_indexing = node.target is operator.getitem and torch.is_tensor(_value(args[0]))
    if not (is_indexing or isinstance(node.target, _torch.OpOverload)):
        return None
    varies = False

    def restate(value: Any) -> Expr | None:
        nonlocal varies
        varies = varies or isinstance(value, _SYMBOLIC)
        return symbols.restate_or_none(value)

    def describe(value: Any) -> tuple[Any, ...]:
        value = _value(value)
        if isinstance(value, torch.Tensor):
            return "tensor", tuple(map(restate, value.shape)), str(value.dtype), str(value.device)
        if isinstance(value, _SYMBOLIC):
            return "number", restate(value)
        if isinstance(value, list | tuple):
            return "list" if isinstance(value, list) else "tuple", *map(describe, value)
        if isinstance(value, slice):
            return "slice", *map(describe, (value.start, value.stop, value.step))
        if value is ...:
            return ("ellipsis",)
        if isinstance(value, _NAMED_IN_TORCH):
            return "torch", str(value)
        if isinstance(value, torch.device):
            return "device", str(value)
        if value is None or isinstance(value, int | float | str):
            return "plain", value
        raise KeyError(value)

    try:
        described = tuple(map(describe, args)), tuple((k, describe(v)) for k, v in kwargs.items())
    except KeyError:  # an argument has no traced value, or is an object
        return None
    results = tuple(
        tuple(map(restate, each.shape)) if isinstance(each, torch.Tensor) else None
        for each in pytree.tree_leaves(_value(node))
    )
    if not varies or all(shape is None for shape in results):
        return None
    name = _INDEXING if is_indexing else str(node.target)
    return Operation(name, *described, results, _line_of(node))


def _value(argument: Any) -> Any:
    """What was traced for a node, by dynamo or after it. A node that has nothing stays."""
    if not isinstance(argument, torch.fx.Node):
        return argument
    return argument.meta.get("val", argument.meta.get("example_value", argument))


def first_difference(
    operations: Iterable[Operation], shapes: Shapes, example: Shapes
) -> tuple[Operation, str] | None:
    def search() -> tuple[Operation, str] | None:
        with _torch.fake_mode():
            for operation in operations:
                # One that fails at the example too needs more than shapes, such as its data.
                if (found := _difference(operation, shapes)) and not _difference(
                    operation, example
                ):
                    return operation, found
        return None

    # A new thread has none of the caller's modes, so a tracer or autocast sees nothing of this.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(search).result()


def _difference(operation: Operation, shapes: Shapes) -> str | None:
    try:
        function = _function(operation.operator)
        args = [_made(each, shapes) for each in operation.args]
        kwargs = {name: _made(each, shapes) for name, each in operation.kwargs}
        results = pytree.tree_leaves(function(*args, **kwargs))
        if len(results) != len(operation.results):
            return f"gives {len(results)} results, and was traced with {len(operation.results)}"
        for result, traced in zip(results, operation.results, strict=True):
            if traced is not None:
                found, wanted = list(result.shape), [_size(each, shapes) for each in traced]
                known = [place for place, each in enumerate(traced) if each is not None]
                if len(found) != len(wanted) or any(found[at] != wanted[at] for at in known):
                    return f"gives the shape {found}, and was traced as if it gave {wanted}"
    except Exception as error:
        return f"fails: {str(error).partition(chr(10))[0]}"
    return None


def _function(name: str) -> Any:
    if name == _INDEXING:
        return operator.getitem
    found = functools.reduce(getattr, name.split("."), torch.ops)
    return found if isinstance(found, _torch.OpOverload) else None  # the name comes from a file


def _made(described: tuple[Any, ...], shapes: Shapes) -> Any:
    match described:
        case "tensor", shape, dtype, device:
            sizes = [_size(each, shapes) for each in shape]
            return torch.empty(sizes, dtype=_made(("torch", dtype), shapes), device=device)
        case "number", expr:
            return _DATA_DEPENDENT_SIZE if expr is None else evaluator(expr)(shapes)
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
    return described[1]


def _size(expr: Expr | None, shapes: Shapes) -> int:
    return int(_made(("number", expr), shapes))


def _line_of(node: torch.fx.Node) -> str:
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [each for each in frames if not each[0].startswith(_torch.TORCH_FOLDER)]
    return ":".join((own or frames)[-1]) if frames else ""
