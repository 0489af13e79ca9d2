"""Carry the record through `run_decompositions`, which traces the program again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..._patches import is_in_force
from ..._patches.steps import step, unchanged
from ..._specs.export import leaks
from ..._specs.export.state import one_at_a_time
from ..._specs.programs.inputs import traced_inputs
from ..graph.aliasing import base_of, written_by
from ..graph.editing import Emitter, aten
from ..graph.nodes import NodeInfo, value_of
from ..graph.programs import Graphs, edited
from ..program import meta_weights
from ..program.reads import Reads
from ..program.record import Record
from ..program.weights import Weights
from ..sizes.capture import Capture
from ..sizes.contract import Contract, Finding
from ..trials import random_weights, small_sizes, subjects
from ..trials.alone import alone
from ..trials.comparison import Pair, Side
from ..trials.trials import Trials
from . import internals, symbols, undeclared_views, writes

_ATTENTIONS = (
    aten.scaled_dot_product_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)


def decompose(
    run: Callable[..., Any], self: ExportedProgram, /, *args: object, **options: object
) -> object:
    """Decompose a program, and add to its record what the new trace has assumed."""
    with one_at_a_time(), leaks.undone(None), symbols.kept(self) as results:
        record = Record.of(self)
        writes.refuse_gaps(self)
        source = _without_idle_writes(_with_one_input_for_each_buffer(self))
        source = undeclared_views.without_idle_dropouts(source)
        source = _with_distinct_stores(source)
        if not (args or options):  # the caller wants torch's default table
            source = _with_masks_of_floats(source)
        capture = Capture()
        device = meta_weights.device_for(self)
        with capture.active() if record.contract else nullcontext(), meta_weights.traced_on(device):
            program: ExportedProgram = run(source, *args, **options)
        results.append(program)
        writes.keep_old_values(program)
        if record.contract:
            contract = _contract(record, capture, program, self)
            reads = record.reads.merged(Reads.of(capture, traced_inputs(program)))
            record._replace(contract=contract, reads=reads).store_in(program)
            internals.keep_guards(program, self)
        return program


def _contract(
    record: Record, capture: Capture, program: ExportedProgram, source: ExportedProgram
) -> Contract:
    """Add the new trace's answers to the source's contract, and try its small sizes again."""
    assert record.contract
    # The one program that this trace has called is the source, whose contract is kept.
    capture.called.clear()
    again = capture.contract(program.graph_module, traced_inputs(program), {})
    if not is_in_force("size-contract"):
        again = again._replace(needs_torch_guards=True)
    contract = record.contract.traced_again(again)
    if not contract.axes:
        return contract
    # A size of 0 or 1 that was right in the source's graph is tried again on the new graph.
    shown = [x for x in contract.guards if any(y is Finding.AGREES for _, y in x.findings)]
    guards = (*contract.guards, *(each._replace(findings=()) for each in shown))

    contract = contract._replace(guards=guards)
    example = subjects.example_of(source)

    @contextmanager
    def make_pair(is_apart: bool) -> Iterator[Pair]:
        with random_weights.for_meta_weights(meta_weights.device_for(source), [source, program]):
            sides = [subjects.of_program(each, is_apart) for each in (program, source)]
            if record.rank:
                sides = [
                    each._replace(function=alone(each.function, nullcontext)) for each in sides
                ]
            ours, theirs = (Side(each, source.call_spec.in_spec.unflatten) for each in sides)
            yield Pair(ours, theirs, example)

    with closing(Trials(program, contract, example, make_pair, runs_python=False)) as trials:
        return small_sizes.settled(contract, trials)


def _with_one_input_for_each_buffer(program: ExportedProgram) -> ExportedProgram:
    """Use a buffer in place of each constant that is the same tensor, if the graph writes.

    A non-strict export takes a buffer for a constant where the model reaches it through a list.
    """
    signature = program.graph_signature
    tensors = Weights(program)
    buffers = {tensors[x]: node for node, x in signature.inputs_to_buffers.items() if x in tensors}
    constants = signature.inputs_to_lifted_tensor_constants.items()
    aliases = {node: buffers[tensors[x]] for node, x in constants if tensors.get(x) in buffers}
    if not (aliases and any(NodeInfo(x).schema.is_mutable for x in Graphs(program).calls())):
        return program
    with edited(program) as copy:
        nodes = {node.name: node for node in copy.graph.nodes}
        for constant, buffer in aliases.items():
            Emitter(nodes[constant]).replace(nodes[buffer])
            del copy.constants[signature.inputs_to_lifted_tensor_constants[constant]]
        kept = [x for x in signature.input_specs if not (x.target and x.arg.name in aliases)]
        copy.graph_signature.input_specs = kept
    return copy


def _with_distinct_stores(program: ExportedProgram) -> ExportedProgram:
    """Clone a value that two buffers or inputs end up with, as in `b.copy_(a.mul_(2))`.

    Torch names each stored result after its node, and so would mix up two that have one node.
    """
    if not _repeated_stores(program):
        return program
    with edited(program) as copy:
        for node in _repeated_stores(copy):
            node.update_arg(1, Emitter(node)(aten.clone.default, node.args[1]))
    return copy


def _repeated_stores(program: ExportedProgram) -> list[Node]:
    """Return the calls of `copy_` whose source has been stored already, or has been written to."""
    seen: set[Node] = set()
    repeated = []
    for node in program.graph.nodes:
        written = {each for each in map(base_of, written_by(node)) if each.op == "placeholder"}
        if written and node.target is aten.copy_.default and isinstance(node.args[1], Node):
            source = base_of(node.args[1])
            if source in seen - written:
                repeated.append(node)
            if node.args[0] in written or written_by(node.args[0]):  # all of it, not a slice
                seen.add(source)
        seen |= written
    return repeated


def _without_idle_writes(program: ExportedProgram) -> ExportedProgram:
    """Use `batch_norm` for each instance norm that only reads its statistics, yet returns them.

    Early releases count that read as a write, and fail when they trace it a second time.
    """

    def is_idle(node: Node) -> bool:
        if node.target is not aten.instance_norm.default or node.args[5]:
            return False
        mean = node.args[3]
        return isinstance(mean, Node) and any(each.op == "output" for each in mean.users)

    if not any(map(is_idle, program.graph.nodes)):
        return program
    with edited(program) as copy:
        for node in filter(is_idle, copy.graph.nodes):
            node.target = aten.batch_norm.default
    return copy


@step("masked-decomposition", otherwise=unchanged)
def _with_masks_of_floats(program: ExportedProgram) -> ExportedProgram:
    """Give each attention its mask as floats. Torch would make them by a write, and then fail."""
    with edited(program) as copy:
        for node in Graphs(copy).calls():
            if node.target in _ATTENTIONS:
                _mask_with_floats(node)
    return copy


def _mask_with_floats(attention: Node) -> None:
    emit = Emitter(attention)
    arguments = NodeInfo(attention).arguments
    query, key, mask = (arguments[name] for name in ("query", "key", "attn_mask"))
    like = {"dtype": value_of(query).dtype, "device": value_of(query).device}
    if arguments["is_causal"]:
        sizes = [emit.size(each, -2) for each in (query, key)]
        ones = emit(aten.ones.default, sizes, dtype=torch.bool, device=like["device"])
        mask = emit(aten.tril.default, ones)
    if mask is not None and value_of(mask).dtype is torch.bool:
        mask = emit.where(mask, emit(aten.scalar_tensor.default, 0.0, **like), -math.inf)
        attention.args = ()
        attention.kwargs = {**arguments, "attn_mask": mask, "is_causal": False}


@contextmanager
def with_further_guards(program: ExportedProgram) -> Iterator[None]:
    """Add to a program's contract each answer about its sizes that is given within the block."""
    record = Record.of(program)
    if not (record.contract and record.contract.axes):
        yield
        return
    capture = Capture()
    with one_at_a_time(), capture.active():
        yield
    guards = tuple(capture.guards(traced_inputs(program)))
    contract = record.contract.traced_again(record.contract._replace(guards=guards))
    record._replace(contract=contract).store_in(program)
