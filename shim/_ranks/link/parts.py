"""The programs of the ranks, and the check that they are all the ranks of one model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from ... import _compat
from ..._calls.graph.nodes import NodeInfo
from ..._calls.graph.programs import Graphs, editable
from ..._calls.program.calls import CallCheck
from ..._calls.program.rank import Shard
from ..._calls.program.record import Record
from ..._calls.program.weights import Weights
from ..._errors import Problems, StructureError
from ..._files.devices import Source, portable
from ..._verify.identical import same_values

HEADLINE = "cannot link these programs"
_NO_RANK = (
    "is no rank's program of a sharded model that the shim exported. It needs a collective or a "
    "DTensor, which the stage of a pipeline lacks"
)


class Part:
    """The program of one rank."""

    def __init__(self, program: ExportedProgram) -> None:
        record = Record.of(program)
        assert record.rank
        assert record.contract
        self.program = program
        self.place = record.rank
        self.rank = record.rank.rank
        self.contract = record.contract
        self.check = CallCheck(program)
        self.call = self.check.call
        self.inputs = self.check.placeholders
        self.tensors = Weights(program)
        self.nodes = list(program.graph.nodes)
        signature = program.graph_signature
        self.weights = self.tensors.placeholders()
        self.results: list[object] = []
        # For each placeholder that a functional graph writes, the node that has its new value.
        self.new_values: dict[Node, Node] = {}
        targets = {name: node for node, name in self.weights.items()}
        inputs = {node.name: node for node in self.inputs}
        for result, spec in zip(self.nodes[-1].args[0], signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                self.results.append(result)
            else:
                is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
                self.new_values[(inputs if is_input else targets)[spec.target]] = result

    def shard_of(self, name: str) -> Shard:
        return self.place.shard_of(name, self.tensors[name].shape)

    def has_same_weight(self, other: Part, name: str) -> bool:
        """Return whether two ranks have equal values, or will get them from one checkpoint."""
        pair = self.tensors[name], other.tensors[name]
        if any(map(_compat.has_values, pair)):
            return same_values(*pair)
        shard = self.shard_of(name)
        return shard.shape is not None and shard == other.shard_of(name)

    def examples(self) -> list[Any] | None:
        """Return the leaves of the call that it was exported with, if it has kept them."""
        example = self.program.example_inputs
        leaves = pytree.tree_leaves(example) if example else []
        return leaves if len(leaves) == len(self.inputs) else None


def load_all(sources: Iterable[Source]) -> list[Part]:
    """Load the programs, and put them in the order of their ranks."""
    if isinstance(sources, ExportedProgram | str | os.PathLike):
        raise StructureError(f"{HEADLINE}\n  programs: give a list, with one for each rank")
    problems = Problems()
    parts: dict[int, Part] = {}
    for number, source in enumerate(sources):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"programs[{number}]"
        program = portable(source)
        record = Record.of(program)
        place = record.rank
        reason = _why_unlinkable(program)
        if place is None or record.contract is None:
            problems.add(name, _NO_RANK)
        elif place.rank in parts:
            problems.add(name, f"is a second program for rank {place.rank}")
        elif reason:
            problems.add(name, reason)
        else:
            parts[place.rank] = Part(_without_blocks(program))
    if not (parts or problems):
        problems.add("programs", "is empty")
    problems.raise_any(HEADLINE)

    wanted = {rank for each in parts.values() for peers in each.place.peers() for rank in peers}
    for rank in sorted(wanted - parts.keys()):
        problems.add(f"rank {rank}", "is missing")
    ordered = [parts[rank] for rank in sorted(parts)]
    first, *others = ordered
    for other in others:
        difference = next(_differences(first, other), None)
        if difference:
            headline = f"rank {first.rank} and rank {other.rank} are of different models"
            problems.add(headline, difference)
    problems.raise_any(HEADLINE)
    return ordered


def _why_unlinkable(program: ExportedProgram) -> str | None:
    for node in Graphs(program).collectives():
        if NodeInfo(node).namespace == "c10d":
            return f"has {NodeInfo(node)}, which has no transfer; leave it out"
    kinds = InputKind.USER_INPUT, InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
    for spec in program.graph_signature.input_specs:
        if spec.kind not in kinds:
            return f"takes {spec.arg.name}, which is no tensor of the model and no argument"
    weights = Weights(program)
    return weights.shared_memory({tensor: name for name, tensor in weights.written().items()})


def _without_blocks(program: ExportedProgram) -> ExportedProgram:
    """Inline `no_grad` and `autocast` blocks, so that the ranks can meet at each collective."""
    if Graphs(program).has_blocks():
        program = editable(program).run_decompositions({})
    for node in Graphs(program).collectives():
        if node.graph is not program.graph:
            raise StructureError(f"{HEADLINE}\n  {node.target}: is inside a branch or a loop")
    return program


def _differences(one: Part, other: Part) -> Iterator[str]:
    if one.place.model != other.place.model:
        yield f"{one.place.model or 'one of format 3'} and {other.place.model or 'one of format 3'}"
    if one.place.world_size != other.place.world_size:
        yield f"their world sizes are {one.place.world_size} and {other.place.world_size}"
    if one.program.call_spec.in_spec != other.program.call_spec.in_spec:
        yield "they take different arguments"
    if one.program.call_spec.out_spec != other.program.call_spec.out_spec:
        yield "they give different results"
    for ours, theirs in zip(one.call.leaves(), other.call.leaves(), strict=False):
        if _kind(ours.value) != _kind(theirs.value):
            yield f"{ours.path} is {_kind(ours.value)} and {_kind(theirs.value)}"
    for name in sorted(one.place.weights.keys() & other.place.weights.keys()):
        first = one.place.weights[name]
        second = other.place.weights[name]
        if (first.placements, first.shape) != (second.placements, second.shape):
            yield f"{name} has another shape or placement"


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of {value.dtype} and rank {value.dim()}"
    return "a dynamic int" if isinstance(value, torch.SymInt) else repr(value)
