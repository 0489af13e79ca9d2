"""Make a program fail where eager does: on an index out of range, a divisor of 0, an assertion.

Each check is a node that takes bools, and fails if any is true. The host has to wait for the
device to read that, so the checks are made in two groups: before the first write, and at the end.
"""

from __future__ import annotations

import operator

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from ..._calls.graph.editing import Emitter
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.graph.programs import Graphs
from ..._patches.steps import step
from .indices import Use, uses_in
from .rules import aten, overloads_of
from .writes import SCATTERS

# Takes the place of `_assert_async`, which turbine drops. `failures` makes it a check in the MLIR.
CHECK = aten._functional_assert_async.msg
_ASSERTIONS = overloads_of("_assert_async")
_TRANSPOSED = overloads_of("conv_transpose1d conv_transpose2d conv_transpose3d")
_SELECTS = (aten.select.int, aten.select_copy.int, aten.select_scatter.default)
_DIVISIONS = overloads_of("div floor_divide remainder fmod")


@step("compiled-values")
def add(program: ExportedProgram) -> None:
    """Put a check ahead of each call that needs one, and keep its operand within bounds."""
    safe: dict[tuple[object, ...], Node] = {}
    for node in Graphs(program).calls():
        for use in list(uses_in(node)):
            key = use.indices, str(use.size), use.may_be_negative, use.ignored
            safe[key] = safe.get(key) or _within_range(use)
            _replace_operand(node, use.indices, safe[key])
        if node.target in _DIVISIONS and _divides_by_integers(node):
            node.update_arg(1, _without_zeros(node))
        elif node.target in _TRANSPOSED or NodeInfo(node).arguments.get("transposed"):
            _require_finite_weights(node)
        elif node.target in _SELECTS:
            _check_selection(node)
        elif node.target in _ASSERTIONS:
            emit = Emitter(node)
            line = NodeInfo(node).line
            at = f", at {line}" if line else ""
            text = node.args[1] if len(node.args) > 1 else "an assertion fails"
            _check(emit, emit(aten.logical_not.default, node.args[0]), f"{text}{at}")
            node.graph.erase_node(node)


def only_if(check: Node, is_taken: Node) -> None:
    """Let a check in a branch of `cond` pass, unless that branch is taken."""
    check.update_arg(0, Emitter(check)(aten.logical_and.default, check.args[0], is_taken))


@step("compiled-values")
def gather(program: ExportedProgram) -> None:
    """Move the checks together: before all else, or to the end if they follow a scatter."""
    nodes = [each for each in program.graph.nodes if each.op == "call_function"]
    checks = [each for each in nodes if each.target is CHECK]
    follow_a_scatter: set[Node] = set()
    for node in nodes:
        if node.target in SCATTERS or not follow_a_scatter.isdisjoint(node.all_input_nodes):
            follow_a_scatter.add(node)
    early = [each for each in checks if each not in follow_a_scatter]
    needed = set(early)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    first = [each for each in nodes if each in needed and each not in checks]
    rest = [each for each in nodes if each not in needed and each not in checks]
    output = Graphs(program).output
    for node in *first, *early, *rest, *(each for each in checks if each not in early):
        output.prepend(node)


def _within_range(use: Use) -> Node:
    """Check the indices, and return them clamped to their range."""
    emit = Emitter(use.node)
    sizes = [emit.size(use.table, value_of(x)) if use.table else x for x in use.axes]
    size = emit.product(sizes)
    least = emit.compute(operator.sub, 0, size) if use.may_be_negative else 0
    is_below = emit(aten.lt.Scalar, use.indices, least)
    is_outside = emit(aten.logical_or.default, is_below, emit(aten.ge.Scalar, use.indices, size))
    if use.ignored is not None:
        counts = emit(aten.ne.Scalar, use.indices, use.ignored)
        is_outside = emit(aten.logical_and.default, is_outside, counts)
    bound = f"a size of {size}" if isinstance(size, int) else "a dynamic size"
    _check(emit, is_outside, f"an index is out of range for {bound} in {NodeInfo(use.node)}")
    clamped = emit(aten.clamp.default, use.indices, least, emit.compute(operator.sub, size, 1))
    if use.ignored is None:
        return clamped
    is_ignored = emit(aten.eq.Scalar, use.indices, use.ignored)
    return emit(aten.where.self, is_ignored, use.indices, clamped)


def _check_selection(select: Node) -> None:
    """Check an index that comes from `item()`, of which the size contract knows nothing."""
    arguments = NodeInfo(select).arguments
    table, axis, index = (arguments[name] for name in ("self", "dim", "index"))
    if not (isinstance(value_of(index), torch.SymInt) and free_unbacked_symbols(value_of(index))):
        return
    emit = Emitter(select)
    one = emit(aten.new_ones.default, table, [1], dtype=torch.int64)
    _within_range(Use(select, emit(aten.mul.Scalar, one, index), table, (axis,), True))
    # The remainder keeps even a call that fails within the tensor's memory.
    emit.set_argument("index", emit.compute(operator.mod, index, emit.size(table, axis)))


def _divides_by_integers(node: Node) -> bool:
    dtype = value_of(node).dtype
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    return is_whole and torch.is_tensor(value_of(node.args[1]))


def _without_zeros(division: Node) -> Node:
    """Check a divisor, and return it with 1 for each 0, which would kill the host."""
    emit = Emitter(division)
    divisor = division.all_input_nodes[-1]
    is_zero = emit(aten.eq.Scalar, divisor, 0)
    _check(emit, is_zero, f"an integer is divided by 0 in {NodeInfo(division)}")
    return emit.where(emit(aten.ne.Scalar, divisor, 0), divisor, 1)


def _require_finite_weights(convolution: Node) -> None:
    """Check the weights of a transposed convolution.

    IREE multiplies them with zeros between the pixels, which would spread a NaN further than eager.
    """
    emit = Emitter(convolution)
    is_broken = emit(aten.isnan.default, emit(aten.mul.Scalar, convolution.args[1], 0.0))
    _check(emit, is_broken, f"a weight is not finite in {NodeInfo(convolution)}")


def _check(emit: Emitter, is_broken: Node, message: str) -> None:
    emit.effect(CHECK, is_broken, message, is_broken).meta["val"] = value_of(is_broken)


def _replace_operand(node: Node, old: Node, new: Node) -> None:
    """Replace the indices of a call. They may be its table or its values as well."""
    arguments = NodeInfo(node).arguments
    name = next(x for x in ("index", "indices", "target", "self") if x in arguments)
    Emitter(node).set_argument(
        name, map_arg(arguments[name], lambda each: new if each is old else each)
    )
