"""The programs of the ranks, and the check that they are all the ranks of one model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import IO

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from ... import _compat
from ..._compat import Leaf
from ..._errors import Problems, StructureError
from ..._graph.programs import editable, is_block, nodes_of
from ..._program import groups
from ..._program.inputs import exported_call, user_inputs
from ..._program.rank import Rank
from ..._program.record import record_of
from ..._sizes.contract import Contract

HEADLINE = "cannot link these programs"

Source = ExportedProgram | str | os.PathLike[str] | IO[bytes]


class Part:
    """The program of one rank."""

    def __init__(self, program: ExportedProgram, place: Rank, contract: Contract) -> None:
        self.program = program
        self.place = place
        self.rank = place.rank
        self.contract = contract
        self.call = exported_call(program, record_of(program).signature)
        self.inputs = user_inputs(program)
        self.tensors = _compat.tensors_of(program)
        self.nodes = list(program.graph.nodes)
        signature = program.graph_signature
        # The name of the weight, buffer or constant that each other placeholder stands for.
        self.weights: dict[Node, str] = {
            node: spec.target
            for node, spec in zip(self.nodes, signature.input_specs, strict=False)
            if spec.kind != InputKind.USER_INPUT
        }
        self.results: list[object] = []
        self.new_values: dict[Node, Node] = {}  # of the placeholders that a functional graph writes
        targets = {name: node for node, name in self.weights.items()}
        inputs = {node.name: node for node in self.inputs}
        for result, spec in zip(self.nodes[-1].args[0], signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                self.results.append(result)
            else:
                is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
                self.new_values[(inputs if is_input else targets)[spec.target]] = result

    def examples(self) -> list[Leaf] | None:
        """The leaves of the call that it was exported with, if it has kept them."""
        example = self.program.example_inputs
        leaves = pytree.tree_leaves(example) if example else []
        return leaves if len(leaves) == len(self.inputs) else None


def read(sources: Iterable[Source]) -> list[Part]:
    """Load the programs, and put them in the order of their ranks."""
    if isinstance(sources, ExportedProgram | str | os.PathLike):
        raise StructureError(f"{HEADLINE}\n  programs: give a list, with one for each rank")
    problems = Problems()
    parts: dict[int, Part] = {}
    for number, source in enumerate(sources):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"programs[{number}]"
        program = source if isinstance(source, ExportedProgram) else torch.export.load(source)
        _, contract, place, _ = record_of(program)
        reason = _why_unlinkable(program)
        if place is None or contract is None:
            problems.add(name, "is no rank's program of a sharded model that the shim exported")
        elif place.rank in parts:
            problems.add(name, f"is a second program for rank {place.rank}")
        elif reason:
            problems.add(name, reason)
        else:
            parts[place.rank] = Part(_without_blocks(program), place, contract)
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


def same_values(one: object, other: object) -> bool:
    """Whether two weights or examples are known to be equal."""
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return type(one) is type(other) and repr(one) == repr(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype) or not _has_values(one, other):
        return False
    other = other.to(one.device)
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _has_values(*tensors: torch.Tensor) -> bool:
    return not any(each.is_meta or _compat.is_fake(each) for each in tensors)


def _why_unlinkable(program: ExportedProgram) -> str | None:
    kinds = InputKind.USER_INPUT, InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR
    for spec in program.graph_signature.input_specs:
        if spec.kind not in kinds:
            return f"takes {spec.arg.name}, which is no tensor of the model and no argument"
    return None


def _without_blocks(program: ExportedProgram) -> ExportedProgram:
    """Inline `no_grad` and `autocast` blocks, so that the ranks can meet at each collective."""
    if any(map(is_block, nodes_of(program))):
        program = editable(program).run_decompositions({})
    for node in groups.collectives_in(program.graph_module):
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
        elif all(each.kind == "replicate" for each in first.placements) and first == second:
            pair = one.tensors[name], other.tensors[name]
            if _has_values(*pair) and not same_values(*pair):
                yield f"{name} is replicated, and has other values"


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of {value.dtype} and rank {value.dim()}"
    return "a dynamic int" if isinstance(value, torch.SymInt) else repr(value)
