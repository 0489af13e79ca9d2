"""Compare one call of compiled code with its program, and say what differs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node

from ... import _compat
from ..._calls.graph.nodes import value_of
from ..._calls.graph.programs import Graphs
from ..._calls.graph.running import graph_inputs, run_graph
from ..._calls.trials.comparison import differences
from ..._calls.trials.running import Outcome
from ..._calls.trials.tolerance import Tolerance, in_float64, largest_error, run_noting_chance
from ..._progress import log
from ..run.entry import Entry

# This is wide, since IREE's faults give large errors and the search for a culprit is slow.
TOLERANCE = Tolerance(slack=10, is_free_of_chance=True, sides=("compiled code", "program"))


class CannotCheck(Exception):
    """A call cannot be compared with eager, for the reason that the message gives."""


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
        with _plain_eager():
            results: Sequence[Any] = self.run(*inputs, enable_io_processing=False)
        return results


@contextmanager
def _plain_eager() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch._C._DisableAutocast():
        yield


class Mismatch(NamedTuple):
    """A call in which some results differ."""

    inputs: list[Any]  # one for each placeholder
    # The node behind each result that differs. This and the next three fields are keyed by path.
    producers: dict[str, Node]
    actual: dict[str, Any]  # lacks what the compiled code does not store
    expected: dict[str, Any]
    texts: dict[str, str]


class Expectation:
    """What a program gives in eager, for one call."""

    def __init__(
        self, entry: Entry, leaves: Sequence[Any], weights: Mapping[str, torch.Tensor]
    ) -> None:
        """Run the program. `weights` has its weights and its state before the call."""
        self._entry = entry
        self._places = _places(entry.program, entry)
        self._call = leaves, weights
        self._inputs = _graph_inputs(entry.program, leaves, weights)
        self._reference = Reference(entry.program)
        try:
            self.results = self._run(self._inputs)  # by path
        except Exception as error:
            raise CannotCheck(f"the program fails in eager: {error}") from error

    def lost_in_copying(self) -> dict[str, str]:
        """Say, by path, how the results of the user's program differ from those of its copy."""
        entry = self._entry
        if _calls(entry.given) == _calls(entry.program):
            return {}
        leaves, weights = self._call
        try:
            given = _in_place(entry, leaves, weights)
        except Exception as error:
            return {"output": f"the program that was given fails in eager: {error}"}

        def run_in_float64() -> Outcome:
            wide = {name: in_float64(each) for name, each in weights.items()}
            return Outcome(_in_place(entry, list(map(in_float64, leaves)), wide))

        if self._reference.random:
            given = {path: given[path] for path in self._steady_producers() if path in given}
        ours = {path: self.results[path] for path in given if path in self.results}
        return dict(differences(Outcome(ours), Outcome(given), run_in_float64, TOLERANCE))

    def compare(
        self,
        returned: Sequence[Any],
        written: Mapping[int, torch.Tensor],
        state: Mapping[str, torch.Tensor] | None,
    ) -> Mismatch | None:
        """Compare with what the compiled code gave. `state` is None if it cannot be read."""
        entry = self._entry
        actual = dict(zip(self._places, returned, strict=False))
        actual |= {_after(entry.check.leaves[at].path): each for at, each in written.items()}
        actual |= {_after(name): each for name, each in (state or {}).items()}
        producers = self._steady_producers()
        if state is None:
            producers = {path: node for path, node in producers.items() if path in actual}
        actual = {path: actual[path] for path in producers if path in actual}
        expected = {path: self.results[path] for path in producers}

        def run_in_float64() -> Outcome:
            return Outcome(self._run(list(map(in_float64, self._inputs))))

        texts = dict(differences(Outcome(actual), Outcome(expected), run_in_float64, TOLERANCE))
        if not texts:
            return None
        return Mismatch(self._inputs, {x: producers[x] for x in texts}, actual, expected, texts)

    def _run(self, inputs: Sequence[Any]) -> dict[str, Any]:
        outputs = self._reference.results(inputs)
        return {path: outputs[place] for path, place in self._places.items()}

    def _steady_producers(self) -> dict[str, Node]:
        """Return the node of each result that depends on no random number."""
        outputs = value_of(Graphs(self._entry.program).output.args[0])
        by_chance = descendants(self._reference.random)
        random = [path for path, at in self._places.items() if outputs[at] in by_chance]
        if random:
            message = "compile_iree has not checked what is random in %s: %s"
            log.warning(message, self._entry.name, ", ".join(random))
        return {path: outputs[at] for path, at in self._places.items() if path not in random}


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """Return the nodes, and all whose values depend on theirs. A size does not."""
    found = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and node.target is not torch.ops.aten.sym_size.int:
            found.add(node)
            pending += node.users
    return found


def _calls(program: ExportedProgram) -> list[object]:
    return [node.target for node in Graphs(program).calls()]


def _in_place(
    entry: Entry, leaves: Sequence[Any], weights: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    """Run the user's program on copies. Give its results, and each copy that it has changed."""
    program = entry.given
    specs = program.graph_signature.input_specs
    before = _graph_inputs(program, leaves, weights)
    written = _places(entry.program, entry)
    paths = iter(leaf.path for leaf in entry.check.leaves)
    names = [_after(x.target or next(paths)) for x in specs]
    after = list(before)
    for at, (spec, name) in enumerate(zip(specs, names, strict=True)):
        is_real = torch.is_tensor(before[at]) and _compat.has_values(before[at])
        if is_real and (spec.kind != InputKind.PARAMETER or name in written):
            after[at] = before[at].clone()
    with _plain_eager():
        results = run_graph(program, after)
    changed = {
        name: new
        for name, old, new in zip(names, before, after, strict=True)
        if new is not old and largest_error(new, old) != 0
    }
    return changed | dict(zip(entry.check.result_paths, results, strict=True))


def _after(name: str) -> str:
    return f"{name} after the call"


def _places(program: ExportedProgram, entry: Entry) -> dict[str, int]:
    """Return where the graph returns each leaf of the output, each written input and its state."""
    places = {}
    returned = []
    inputs = [x.arg for x in program.graph_signature.input_specs if x.kind == InputKind.USER_INPUT]
    paths = {inputs[at].name: entry.check.leaves[at].path for at in entry.taken}
    for place, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind == OutputKind.USER_OUTPUT:
            returned.append(place)
        elif spec.target is not None:
            is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
            places[_after(paths[spec.target] if is_input else spec.target)] = place
    return dict(zip(entry.check.result_paths, returned, strict=True)) | places


def _graph_inputs(
    program: ExportedProgram, leaves: Sequence[Any], weights: Mapping[str, torch.Tensor]
) -> list[Any]:
    inputs = graph_inputs(program, leaves, weights)
    specs = program.graph_signature.input_specs
    for node, spec, value in zip(program.graph.nodes, specs, inputs, strict=False):
        if node.users and not _compat.has_values(value):
            raise CannotCheck(f"{spec.target or spec.arg.name} has no values")
    return [each.detach() if torch.is_tensor(each) else each for each in inputs]
