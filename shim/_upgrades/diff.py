"""Compare two programs: what they take, hold and call, and what they compute."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext

from torch.export import ExportedProgram

from .._calls.graph.nodes import NodeInfo
from .._calls.graph.programs import Graphs
from .._calls.program.calls import CallCheck
from .._calls.program.record import Record
from .._calls.program.weights import Weights
from .._calls.trials import subjects
from .._calls.trials.alone import alone
from .._calls.trials.tolerance import Tolerance
from .._compat import Json, has_values
from .._explain import interface
from .._files.devices import Source, portable
from .._verify.verify import Comparison, Verified
from . import sizes

_MOST_LINES = 8  # of one section, when it is printed


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """What `diff` returns. Each list has a sentence for each difference."""

    signature: list[str]
    sizes: list[str]  # those that only the old program takes
    weights: list[str]
    results: list[str]
    operators: list[str]
    notes: list[str]

    @property
    def is_noticeable(self) -> bool:
        """Whether a caller of the old program could notice the new one."""
        return bool(self.signature or self.sizes or self.weights or self.results)

    def as_data(self) -> Json:
        return {"is_noticeable": self.is_noticeable, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        lines = []
        for title, found in dataclasses.asdict(self).items():
            more = [f"... and {len(found) - _MOST_LINES} more"] * (len(found) > _MOST_LINES)
            shown = [textwrap.indent(each, "  ") for each in found[:_MOST_LINES] + more]
            lines += [title, *shown] if found else []
        verdict = "could notice the change" if self.is_noticeable else "would notice no change"
        return "\n".join([*lines, f"A caller {verdict}."])


def diff(old: Source, new: Source) -> Diff:
    """Say what differs between two programs or saved files, and whether a caller could notice.

    Both are run at several sizes, and compared as `verify` compares. Print the result, or read its
    fields.
    """
    before, after = portable(old), portable(new)
    checks = [CallCheck(each, needs_contract=True) for each in (before, after)]
    calls = list(_call_changes(before, after))
    outputs = list(_output_changes(before, after))
    lost = [] if calls else list(sizes.lost(*checks))
    notes = [] if calls else [f"it now also takes {x}" for x in sizes.gained(*checks)]
    results: list[str] = []
    if calls or outputs:
        notes.append("no numbers are compared, since the signatures differ")
    elif not has_values(*Weights(before).values(), *Weights(after).values()):
        notes.append("no numbers are compared, since the weights have no values")
    else:
        results, note = _compare_results(before, after)
        notes.append(note)
    weights = _changes(_weights_of(before), _weights_of(after), "absent")
    operators = _changes(_operators_of(before), _operators_of(after), "0")
    return Diff(calls + outputs, lost, weights, results, operators, notes)


def _call_changes(old: ExportedProgram, new: ExportedProgram) -> Iterator[str]:
    before, after = (interface.of_program(each).inputs for each in (old, new))
    # Only a record has the true names of the parameters.
    by_name = all(Record.of(each).signature for each in (old, new))
    found = _changes(_described(before, by_name), _described(after, by_name), "absent")
    yield from found
    if not found and str(old.call_spec.in_spec) != str(new.call_spec.in_spec):
        yield f"the arguments: {_containers(old.call_spec.in_spec, new.call_spec.in_spec)}"


def _output_changes(old: ExportedProgram, new: ExportedProgram) -> Iterator[str]:
    before, after = (interface.of_program(each).outputs for each in (old, new))
    found = _changes(_described(before, True), _described(after, True), "absent")
    yield from found
    if not found and str(old.call_spec.out_spec) != str(new.call_spec.out_spec):
        yield f"the result: {_containers(old.call_spec.out_spec, new.call_spec.out_spec)}"


def _described(values: list[interface.Value], by_name: bool) -> dict[str, str]:
    """Return the dtype and rank of each value. Its sizes are compared by trying them."""
    return {
        each.path if by_name else f"input {at}": each.value
        or f"{each.dtype} of rank {len(each.shape)}"
        for at, each in enumerate(values)
    }


def _containers(old: object, new: object) -> str:
    return f"{textwrap.shorten(str(old), 200)}, now {textwrap.shorten(str(new), 200)}"


def _weights_of(program: ExportedProgram) -> dict[str, str]:
    """Return the saved weights that the graph reads. Releases differ in which others they keep."""
    weights = Weights(program)
    specs = program.graph_signature.input_specs
    unsaved = {spec.target for spec in specs if spec.persistent is False}
    read = [name for node, name in weights.placeholders().items() if node.users]
    return {
        name: f"{str(weights[name].dtype).removeprefix('torch.')}{list(weights[name].shape)}"
        for name in read
        if name in program.state_dict and name not in unsaved
    }


def _operators_of(program: ExportedProgram) -> Counter[str]:
    return Counter(str(x.target) for x in Graphs(program).calls() if NodeInfo(x).is_operator)


def _changes(old: Mapping[str, object], new: Mapping[str, object], absent: str) -> list[str]:
    names = (name for name in {**old, **new} if old.get(name) != new.get(name))
    return [f"{name}: {old.get(name, absent)}, now {new.get(name, absent)}" for name in names]


def _compare_results(old: ExportedProgram, new: ExportedProgram) -> tuple[list[str], str]:
    """Return what differs in the results, and a note on what has been compared."""
    example = old.call_spec.in_spec.unflatten(subjects.example_of(old))
    report = Verified()
    sides = _runnable(old), _runnable(new)
    try:
        Comparison(*sides, CallCheck(old), example, report, Tolerance()).run()
    except AssertionError as difference:
        text = str(difference).replace("the model", "the old one")
        return [text.replace("the program", "the new program")], "the numbers are compared"
    rank = ", each rank without its peers" if Graphs(old).collectives() else ""
    return [], f"the numbers agree at {len(report)} sizes{rank}"


def _runnable(program: ExportedProgram) -> Callable[..., object]:
    if not Graphs(program).collectives():
        return program.module()
    graph = alone(subjects.of_program(program, is_apart=False).function, nullcontext)
    check = CallCheck(program)

    def run(*args: object, **kwargs: object) -> object:
        check.check_leaves(check.leaves_of(args, kwargs) or ())
        return graph(*args, **kwargs)

    return run
