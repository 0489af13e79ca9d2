"""Rewrite a copy of a program for a reader that takes only some spellings."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from .._sizes.operations import nodes_in
from . import internals

Call = tuple[Any, ...]  # a function, then its arguments


def editable(program: ExportedProgram) -> ExportedProgram:
    """A copy with graphs of its own, which shares the weights."""
    return internals.with_graph_module(program, copied(program.graph_module))


def nodes_of(program: ExportedProgram) -> Iterator[Node]:
    return nodes_in(program.graph_module)


def become(node: Node, call: Call) -> None:
    """The node keeps its name, by which the program's signature may know it."""
    node.target, node.args = call[0], call[1:]


def before(node: Node, function: Callable[..., Any], *args: Any) -> Any:
    """A new call ahead of `node`, or its result if all its arguments are plain."""
    value = function(*torch.fx.node.map_arg(args, lambda each: each.meta["val"]))
    if not any(isinstance(each, Node) for each in args):
        return value
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, args)
    new.meta = {
        key: node.meta[key] for key in ("nn_module_stack", "stack_trace") if key in node.meta
    }
    new.meta["val"] = value
    return new


def in_whole_numbers(node: Node) -> Call | None:
    """The same size by sums, products and floor division, which every reader has."""
    if not isinstance(node.meta.get("val"), torch.SymInt) or not node.args:
        return None
    operand: Any = node.args[0]
    if node.target is operator.neg:
        return operator.mul, operand, -1
    if node.target is operator.abs:
        return torch.sym_max, operand, before(node, operator.mul, operand, -1)
    if node.target is getattr(torch, "sym_sum", ...):
        return _folded(node, operator.add, [0, *operand])
    if node.target is operator.pow and type(exponent := node.args[1]) is int and exponent > 0:
        return _folded(node, operator.mul, [1, *[operand] * exponent])
    if node.target in (math.ceil, math.floor) and (ratio := _as_ratio(operand)):
        if node.target is math.floor:
            return operator.floordiv, *ratio
        negated = before(node, operator.mul, ratio[0], -1)
        return operator.mul, before(node, operator.floordiv, negated, ratio[1]), -1
    return None


def erase_unused_arithmetic(program: ExportedProgram) -> None:
    for node in reversed(list(nodes_of(program))):
        if is_arithmetic(node) and not node.users:
            node.graph.erase_node(node)


def is_block(node: Node) -> bool:
    """Whether it runs a subgraph under `no_grad` or `autocast`. Decomposing inlines those."""
    return getattr(node.target, "__name__", "").startswith("wrap_with_")


def is_arithmetic(node: Node) -> bool:
    """In a loaded program, a test that always holds has a plain `True` for its value."""
    numbers = torch.SymInt | torch.SymFloat | torch.SymBool | bool
    return node.op == "call_function" and isinstance(node.meta.get("val"), numbers)


def _folded(node: Node, combine: Callable[..., Any], terms: list[Any]) -> Call:
    *others, last = terms
    return combine, functools.reduce(functools.partial(before, node, combine), others), last


def _as_ratio(number: Any) -> tuple[Any, Any] | None:
    """The two ints that a float is exactly the quotient of."""
    if not isinstance(number, Node) or number.target not in (operator.truediv, operator.mul):
        return None
    top, bottom = number.args
    if number.target is operator.mul:
        top, factor = (bottom, top) if isinstance(top, float) else (top, bottom)
        if not (isinstance(factor, float) and factor.as_integer_ratio()[0] == 1):
            return None
        bottom = factor.as_integer_ratio()[1]
    ratio = _as_int(top), _as_int(bottom)
    return None if None in ratio else ratio


def _as_int(number: Any) -> Any:
    if not isinstance(number, Node):
        return int(number) if number == int(number) else None
    if number.target is torch.sym_float:
        return _as_int(number.args[0])
    return number if isinstance(number.meta.get("val"), torch.SymInt) else None


def copied(module: GraphModule) -> GraphModule:
    """A module with graphs of its own, whose nodes keep their names."""
    graph = copy.deepcopy(module.graph)
    for old, new in zip(module.graph.nodes, graph.nodes, strict=True):
        new.name = old.name  # a copy renames one that hides a builtin, such as `input`
    result = GraphModule(module, graph)
    result.meta = dict(module.meta)
    for name, child in result.named_children():
        if isinstance(child, GraphModule):
            setattr(result, name, copied(child))
    return result
