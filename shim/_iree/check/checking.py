"""Compare one call of compiled code with its program, and say what went wrong."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node

from ... import _compat
from ..._arguments.tree import leaf_paths
from ..._program.inputs import user_inputs
from ..._verify.tolerance import Tolerance, differences, run_noting_chance, widened
from ..run.entry import Entry
from ..run.progress import log

# A fault of IREE's is gross, and looking for one is slow.
TOLERANCE = Tolerance(slack=10, is_free_of_chance=True)
SIDES = "compiled code", "program"


class CannotCheck(Exception):
    """Its text is the reason."""


class Reference(Interpreter):
    """Runs the graph in eager, and notes the nodes that draw random numbers."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self.random: set[Node] = set()

    def run_node(self, n: Node) -> Any:
        run = super().run_node
        result, is_random = run_noting_chance(n.target, lambda: run(n))
        if is_random:
            self.random.add(n)
        return result

    def results(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), _compat.without_autocast():
            results: Sequence[Any] = self.run(*inputs, enable_io_processing=False)
        return results


class Finding(NamedTuple):
    inputs: list[Any]  # one for each placeholder
    producers: dict[str, Node]  # of the results that differ, by path, as are the next three
    actual: dict[str, Any]  # lacks what the compiled code does not store
    expected: dict[str, Any]
    texts: dict[str, str]


def compare(
    entry: Entry,
    leaves: Sequence[Any],
    weights: Mapping[str, torch.Tensor],
    results: tuple[Sequence[Any], Mapping[int, torch.Tensor]],
    state: Mapping[str, torch.Tensor],
) -> Finding | None:
    """`weights` are the program's before the call, and `state` is the compiled code's after it."""
    program, places = entry.program, _places(entry)
    inputs = _graph_inputs(program, leaves, weights)
    reference = Reference(program)

    def expect(values: Sequence[Any]) -> dict[str, Any]:
        outputs = reference.results(values)
        return {path: outputs[place] for path, place in places.items()}

    try:
        expected = expect(inputs)
    except Exception as error:
        raise CannotCheck(f"the program fails in eager: {error}") from error

    returned, written = results
    actual = dict(zip(places, returned, strict=False))
    actual |= {_after(entry.check.leaves[at].path): each for at, each in written.items()}
    actual |= {_after(name): each for name, each in state.items()}
    outputs, by_chance = list(program.graph.nodes)[-1].args[0], descendants(reference.random)
    producers = {path: outputs[at] for path, at in places.items() if outputs[at] not in by_chance}
    if random := ", ".join(path for path in places if path not in producers):
        log.warning("compile_iree has not checked what is random in %s: %s", entry.name, random)
    actual, expected = ({x: each[x] for x in producers if x in each} for each in (actual, expected))
    found = differences(
        actual, expected, TOLERANCE, lambda: expect(list(map(widened, inputs))), SIDES
    )
    if not (texts := dict(found)):
        return None
    return Finding(inputs, {path: producers[path] for path in texts}, actual, expected, texts)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """With the nodes themselves. A size does not depend on the values of its tensor."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and node.target is not torch.ops.aten.sym_size.int:
            found.add(node)
            pending += node.users
    return found


def _after(name: str) -> str:
    return f"{name} after the call"


def _places(entry: Entry) -> dict[str, int]:
    """Where the graph returns each leaf of the output, each written input and its state."""
    program, places, returned = entry.program, {}, []
    paths = {
        node.name: leaf.path
        for node, leaf in zip(user_inputs(program), entry.check.leaves, strict=False)
    }
    for place, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(place)
        elif spec.target is not None:
            is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
            places[_after(paths[spec.target] if is_input else spec.target)] = place
    return (
        dict(zip(leaf_paths(program.call_spec.out_spec, "output"), returned, strict=True)) | places
    )


def _graph_inputs(
    program: ExportedProgram, leaves: Sequence[Any], weights: Mapping[str, torch.Tensor]
) -> list[Any]:
    rest, inputs = iter(leaves), []
    for spec in program.graph_signature.input_specs:
        value = next(rest) if spec.kind == InputKind.USER_INPUT else weights.get(spec.target or "")
        if torch.is_tensor(value):
            if value.is_meta or _compat.is_fake(value):
                raise CannotCheck(f"{spec.target or spec.arg.name} has no values")
            value = value.detach()
        inputs.append(value)
    return inputs
