"""Make sure that a program has each write of its model: mend those that can be, refuse the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import Argument

from ... import _compat
from ..._errors import Problems
from ..._patches.steps import step
from ..._specs.arguments.tensors import tensors_in
from ..._specs.export.state import Traced
from ..graph.aliasing import base_of, bases_of, written_by, written_placeholders
from ..graph.editing import Emitter, aten
from ..graph.nodes import NodeInfo, value_of
from ..graph.programs import Graphs
from .state import WatchedExport

_USE_COPY = "write to it with `copy_`"


@step("lost-writes")
def refuse_lost(export: WatchedExport, traced: Traced) -> None:
    """Refuse a program that lacks something which its model changes."""
    problems = Problems()
    changes = export.changes
    for tensor, line in export.capture.data_assignments:
        name = changes.names.get(id(tensor), "a tensor")
        problems.add(name, f"has its `.data` assigned to, at {line}; {_USE_COPY}")
    for name in _lost_assignments(traced.program, changes.assigned):
        problems.add(name, f"is assigned to, which this export loses; in a buffer, {_USE_COPY}")
    for user in _users_of_lost_tensors(export, traced.program):
        text = "reads a tensor that the trace has lost, such as `x.data` or one that autograd saved"
        problems.add(str(NodeInfo(user)), f"{text}; use `x.detach()`, or write the gradient out")
    if traced.program.dialect != "TRAINING":
        _add_writes_with_gaps(_scattered_windows(traced.program), problems)
    problems.raise_any(f"the program would differ from {export.call.title}", patch="lost-writes")


@step("lost-writes")
def refuse_gaps(program: ExportedProgram) -> None:
    """Refuse to decompose a write through `unfold`, since torch would clear what lies between."""
    written = [each for node in Graphs(program).nodes() for each in written_by(node)]
    views = [base for each in written for base in bases_of(each)]
    problems = Problems()
    _add_writes_with_gaps([x for x in views if x.target is aten.unfold.default], problems)
    problems.raise_any("cannot decompose this program", patch="lost-writes")


@step("old-values")
def keep_old_values(program: ExportedProgram, assigned: Collection[str] = ()) -> bool:
    """Copy each result that is the old value of an overwritten tensor, and say if there may be any.

    A program stores its new values at its end: those among its outputs, and those that the model
    has `assigned` to buffers. In eager, an assignment leaves the old tensor as it was.
    """
    output = Graphs(program).output
    buffers = program.graph_signature.inputs_to_buffers
    stores: list[Node] = []
    node = output.prev
    while node.target is aten.copy_.default and buffers.get(str(node.args[0])) in assigned:
        stores.insert(0, node)
        node = node.prev
    in_place = {base_of(each) for node in program.graph.nodes for each in written_by(node)}
    overwritten = written_placeholders(program) - in_place | {x.args[0] for x in stores}
    specs = program.graph_signature.output_specs
    # Some releases store a buffer that is only read, such as the statistics of a norm, to itself.
    unchanged = {x.arg.name for x in specs if x.target and buffers.get(x.arg.name) == x.target}
    overwritten = {each for each in overwritten if str(each) not in unchanged}
    if not overwritten:
        return False
    first = stores[0] if stores else output

    def kept(value: Argument) -> Argument:
        if isinstance(value, Node) and base_of(value) in overwritten:
            return _copy_of(value, first)
        return value

    for store in stores:
        store.args = (store.args[0], kept(store.args[1]))
    output.args = (tuple(map(kept, value_of(output.args[0]))),)
    Graphs(program).rename_outputs()
    program.graph_module.recompile()
    return True


def _copy_of(tensor: Node, before: Node) -> Node:
    copy = Emitter(before)(aten.clone.default, tensor)
    # Torch wants a module for each node, and the outermost one of any other node is the model.
    stacks = (each.meta.get("nn_module_stack") for each in tensor.graph.nodes)
    copy.meta["nn_module_stack"] = dict(list(next(filter(None, stacks), {}).items())[:1])
    return copy


def _lost_assignments(program: ExportedProgram, assigned: Collection[str]) -> Iterator[str]:
    """Return the assigned tensors that the program keeps as state, and does not store."""
    written = written_placeholders(program) if assigned else set()
    for node, spec in zip(program.graph.nodes, program.graph_signature.input_specs, strict=False):
        is_state = spec.kind == InputKind.BUFFER or bool(node.users)
        if spec.target and spec.target in assigned and is_state and node not in written:
            yield spec.target


def _users_of_lost_tensors(export: WatchedExport, program: ExportedProgram) -> Iterator[Node]:
    """Return the nodes that read a fake constant, although the model has no fake tensor."""
    names = program.graph_signature.inputs_to_lifted_tensor_constants
    lost = {node for node, name in names.items() if _compat.is_traced(program.constants.get(name))}
    inputs = [leaf.value for leaf in export.call.leaves()]
    if lost and _compat.has_values(*inputs, *tensors_in(export.model)):
        yield from (x for node in program.graph.nodes if node.name in lost for x in node.users)


def _scattered_windows(program: ExportedProgram) -> list[Node]:
    """Find each `unfold` whose result was written to, which a functional export gets wrong."""
    nodes = list(Graphs(program).nodes())
    undone = {x.args[2:] for x in nodes if x.target is aten.unfold_backward.default}
    return [x for x in nodes if x.target is aten.unfold.default and x.args[1:] in undone]


def _add_writes_with_gaps(windows: list[Node], problems: Problems) -> None:
    for node in dict.fromkeys(windows):
        tensor, axis, size, step = NodeInfo(node).arguments.values()
        length = value_of(tensor).shape[axis]
        if not (type(length) is type(size) is int and size == step and length % size == 0):
            line = NodeInfo(node).line
            at = f", at {line}" if line else ""
            problems.add(f"unfold{at}", "is written through, and may leave gaps; write to a slice")
