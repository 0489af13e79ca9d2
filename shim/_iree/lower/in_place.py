"""Replace in-place operators by their functional twins, where that needs no second trace.

That is so if each write goes to a whole buffer or to a temporary, and no other view of that memory
is read afterwards. Updating a cache is such a write. Torch's functionalization takes all the rest.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterable, Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, OutputSpec, TensorArgument
from torch.fx import Node

from ..._calls.graph.aliasing import bases_of, written_by
from ..._calls.graph.editing import Emitter
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.graph.programs import Graphs, editable
from ..._calls.program.weights import Weights
from ..._compat import Operator
from . import internals
from .rules import aten, overloads_of

_TWINS = "add sub mul div clamp relu masked_fill copy index_copy index_put"
_FUNCTIONAL: Mapping[object, Operator] = {
    getattr(getattr(aten, f"{name}_"), overload): getattr(getattr(aten, name), overload)
    for name in _TWINS.split()
    for overload in getattr(aten, f"{name}_").overloads()
    if overload in getattr(aten, name).overloads()
}
# These read memory beyond their operand, or write without saying so.
_UNPREDICTABLE = overloads_of("as_strided as_strided_copy batch_norm instance_norm")


def without_writes(program: ExportedProgram) -> ExportedProgram | None:
    """Return a functional copy of a program, or None if one of its writes is not that simple."""
    nodes = list(program.graph.nodes)
    has_stores = any(x.kind != OutputKind.USER_OUTPUT for x in program.graph_signature.output_specs)
    if has_stores or any(NodeInfo(x).is_higher_order or x.target in _UNPREDICTABLE for x in nodes):
        return None
    copy = editable(program)
    writes = [node for node in copy.graph.nodes if written_by(node)]
    if not _store_written_buffers(copy, writes):
        return None
    order = {node: at for at, node in enumerate(copy.graph.nodes)}
    buffers = copy.graph_signature.inputs_to_buffers
    if not all(_make_functional(each, order, buffers) for each in writes):
        return None
    Graphs(copy).rename_outputs()
    copy.graph_module.recompile()
    return copy


def _store_written_buffers(program: ExportedProgram, writes: list[Node]) -> bool:
    """Make a result of each buffer that is written. Return whether each has only one name."""
    names = program.graph_signature.inputs_to_buffers
    targets = dict.fromkeys(each.all_input_nodes[0] for each in writes)
    buffers = [each for each in targets if each.op == "placeholder" and each.name in names]
    output = Graphs(program).output
    output.args = ((*buffers, *value_of(output.args[0])),)
    program.graph_signature.output_specs[:0] = [
        OutputSpec(OutputKind.BUFFER_MUTATION, TensorArgument(each.name), names[each.name])
        for each in buffers
    ]
    weights = Weights(program)
    written = {weights[names[each.name]] for each in buffers}
    return sum(each in written for each in weights.values()) == len(buffers)


def _make_functional(write: Node, order: Mapping[Node, int], buffers: Container[str]) -> bool:
    """Turn one write into a new value for all later readers. Return whether that is possible."""
    twin = _FUNCTIONAL.get(write.target)
    if twin is None:
        return False
    target = write.all_input_nodes[0]
    sources = _closure([target], _viewed_by)
    if target.name not in buffers and any(each.op != "call_function" for each in sources):
        return False

    def is_later(node: Node) -> bool:
        return order[node] > order[write]

    def earlier_views(node: Node) -> list[Node]:
        return [x for x in node.users if order[x] < order[write] and _may_be_a_view(x)]

    others = _closure(sources, earlier_views) - {target}
    if any(is_later(user) for each in others for user in each.users):
        return False
    new = Emitter(write).result_of(twin, write.args, write.kwargs)
    if _layout_of(new) != _layout_of(value_of(target)):
        return False
    write.target = twin
    write.meta["val"] = new
    for user in list(filter(is_later, target.users)):
        user.replace_input_with(target, write)
    return True


def _viewed_by(node: Node) -> list[Node]:
    operands = node.all_input_nodes if _may_be_a_view(node) else []
    return [each for each in operands if NodeInfo(each).gives_tensors]


def _may_be_a_view(node: Node) -> bool:
    """Return whether a result may share an operand's memory. Most composite operators' may."""
    if node.target is operator.getitem:
        return _may_be_a_view(node.all_input_nodes[0])
    info = NodeInfo(node)
    if not (info.is_operator and info.gives_tensors) or node.target is aten.linear.default:
        return False
    return len(list(bases_of(node))) > 1 or bool(internals.composite_kernel(info.target))


def _closure(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(start)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _layout_of(tensor: torch.Tensor) -> str:
    """Return the dtype, sizes and strides as text, which can be compared without a guard."""
    axes = [each for each in zip(tensor.shape, tensor.stride(), strict=True) if str(each[0]) != "1"]
    return f"{tensor.dtype} {tensor.dim()} {axes}"
