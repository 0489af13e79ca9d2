"""Write into the graph the conditions on input sizes that a range cannot express.

A model that branches on `n % 2` is traced for one branch. With a free symbol nothing objects,
and a program that forgets the condition is silently wrong for every other size.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram

from .._structure.program import shape_env_of, user_inputs
from ._types import Original

_FAILED = "Guard failed: "
_HAS_CHECKS = "shim.has_checks"
_NEIGHBOURHOOD = range(-16, 17)
_LARGEST_SIZE = 2**31 - 1


def assert_in_graph(program: ExportedProgram, conditions: Iterable[Any]) -> None:
    axes: dict[Any, tuple[Any, int]] = {}
    for node in user_inputs(program):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt):
                axes.setdefault(size.node.expr, (node, axis))
    binding = [
        condition
        for condition in dict.fromkeys(conditions)
        if condition.free_symbols <= axes.keys() and _can_fail(condition, program)
    ]
    for condition in binding:
        _insert(program, condition, axes)
    if binding:
        program.graph_module.meta[_HAS_CHECKS] = True
        program.graph_module.recompile()


def hide_from_turbine(
    init: Original, definition: Any, target: Any, *rest: Any, **options: Any
) -> None:
    """IREE cannot compile these checks. Its code does not check ranges either."""
    if isinstance(target, ExportedProgram) and (
        _HAS_CHECKS in target.graph_module.meta or any(map(_is_ours, target.graph.nodes))
    ):
        graph = copy.deepcopy(target.graph)
        # Decomposing may drop a check and leave its arithmetic, which only `meta` then tells of.
        for node in reversed(list(graph.nodes)):
            is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
            if _is_ours(node) or (is_size and node.op == "call_function" and not node.users):
                graph.erase_node(node)
        target = copy.copy(target)
        target._graph_module = torch.fx.GraphModule(target.graph_module, graph)
    init(definition, target, *rest, **options)


def _is_ours(node: Any) -> bool:
    is_check = node.target is torch.ops.aten._assert_scalar.default
    return is_check and str(node.args[1]).startswith(_FAILED)


def _can_fail(condition: Any, program: ExportedProgram) -> bool:
    """Most conditions are truisms that sympy cannot prove, so look for a size that breaks it."""
    import sympy

    if isinstance(condition, sympy.Ne) and 1 in condition.args:
        return False  # torch assumes throughout that no size is 1, and never checks
    if any(abs(number) >= _LARGEST_SIZE for number in condition.atoms(sympy.Integer)):
        return False  # it only picks a kernel, or stands for "no end" in a slice
    examples = {
        symbol: shape_env_of(program).size_hint(symbol) for symbol in condition.free_symbols
    }
    landmarks = {*map(int, examples.values()), *map(int, condition.atoms(sympy.Integer))}
    for symbol, example in examples.items():
        bounds = program.range_constraints[symbol]
        rest = sum(examples.values()) - example
        near = {abs(mark) + step for mark in landmarks for step in (-rest, -1, 0, 1)}
        for size in near | {example + step for step in _NEIGHBOURHOOD} | {2 * example, 2**20}:
            if max(2, bounds.lower) <= size <= bounds.upper:
                probe = {key: sympy.Integer(n) for key, n in (examples | {symbol: size}).items()}
                try:
                    if condition.xreplace(probe) is sympy.false:
                        return True
                except ZeroDivisionError:
                    continue
    return False


def _insert(program: ExportedProgram, condition: Any, axes: dict[Any, tuple[Any, int]]) -> None:
    import sympy
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    graph = program.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    last_old = first.prev
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    sources = {symbol: axes[symbol] for symbol in condition.free_symbols}
    names = {s: sympy.Symbol(f"{n.name}.shape[{a}]", integer=True) for s, (n, a) in sources.items()}
    with graph.inserting_before(first):
        sizes = {
            symbol: torch.fx.Proxy(graph.call_function(torch.ops.aten.sym_size.int, source), tracer)
            for symbol, source in sources.items()
        }
        holds = sympy_interp(PythonReferenceAnalysis, sizes, condition).node
        message = f"{_FAILED}{condition.xreplace(names)}"
        check = graph.call_function(torch.ops.aten._assert_scalar.default, (holds, message))

    # The verifier, `save` and `unflatten` want a value on each node, and a place in the model.
    stacks = (
        node.meta["nn_module_stack"] for node in graph.nodes if node.meta.get("nn_module_stack")
    )
    root = {key: entry for key, entry in next(stacks, {}).items() if entry[0] == ""}
    node = last_old.next
    while node is not first:
        values = torch.fx.node.map_arg(node.args, lambda each: each.meta["val"])
        if node.target is torch.ops.aten.sym_size.int:
            node.meta["val"] = values[0].shape[values[1]]
        else:
            node.meta["val"] = None if node is check else node.target(*values)
        node.meta["nn_module_stack"] = dict(root)
        node = node.next
