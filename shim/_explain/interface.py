"""What a program takes and gives, in the user's names: `explain` of a program or a file."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind

from .._calls.program.rank import Rank
from .._calls.program.record import Record
from .._calls.sizes.contract import Finding, Guard
from .._calls.sizes.expressions import Expr
from .._calls.sizes.wording import Wording, root_of_name
from .._compat import Json
from .._specs.arguments.tree import leaf_paths
from .._specs.programs.inputs import exported_call
from .._specs.programs.symbols import settled_size, sizes_of

_SYMBOL = re.compile(r"\b[suz]f?\d+\b")
Range = tuple[int | None, int | None]


class Value(NamedTuple):
    """One input or result."""

    path: str
    dtype: str  # "int" for a dynamic int, and "constant" for what was fixed at export
    shape: Sequence[int | str] = ()  # a size, or an expression
    value: str | None = None  # of a constant


@dataclass(frozen=True, repr=False)
class Interface:
    """What `explain` returns for a program."""

    inputs: list[Value]
    outputs: list[Value]
    ranges: dict[str, Range]  # by the name of a dim
    conditions: list[Json]  # each with `holds`, `line`, `compared_at` and `vouched_at`
    ranks: Json | None
    notes: list[str]

    def as_data(self) -> Json:
        inputs = [each._asdict() for each in self.inputs]
        outputs = [each._asdict() for each in self.outputs]
        return dataclasses.asdict(self) | {"inputs": inputs, "outputs": outputs}

    def __repr__(self) -> str:
        conditions = [(each["holds"], each["line"], _exceptions(each)) for each in self.conditions]
        ranks = dict(self.ranks or {})
        placements = ranks.pop("placements", {})
        shapes = ranks.pop("whole_shapes", {})
        sections: dict[str, Sequence[Sequence[str]]] = {
            "inputs": list(map(_cells, self.inputs)),
            "outputs": list(map(_cells, self.outputs)),
            "ranges": [(name, _range(*each)) for name, each in self.ranges.items()],
            "conditions": conditions,
            "tensor parallel": [(key.replace("_", " "), str(each)) for key, each in ranks.items()],
            "placements": [
                (name, ", ".join(each), f"of {shapes[name]}" if name in shapes else "")
                for name, each in placements.items()
            ],
            "notes": [(each,) for each in self.notes],
        }
        return "\n".join(f"{title}\n{table(rows)}" for title, rows in sections.items() if rows)


def of_program(program: ExportedProgram) -> Interface:
    """Describe what a program takes and gives."""
    record = Record.of(program)
    leaves = exported_call(program, record.signature).leaves()
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    results = [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else values[spec.arg.name]
        for spec in program.graph_signature.output_specs
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    ranges = {
        str(symbol): (_bound(each.lower), _bound(each.upper))
        for symbol, each in program.range_constraints.items()
    }
    inputs = [_value(leaf.path, leaf.value) for leaf in leaves]
    outputs = list(map(_value, leaf_paths(program.call_spec.out_spec, "output"), results))
    return in_users_names(inputs, outputs, ranges, record)


def in_users_names(
    inputs: list[Value], outputs: list[Value], ranges: Mapping[str, Range], record: Record
) -> Interface:
    """Restate shapes and ranges that have torch's symbols in the user's names for the dims."""
    contract = record.contract
    notes = [f"exported without the patches {', '.join(record.left_out)}"] * bool(record.left_out)
    ints = {leaf for leaf, each in enumerate(inputs) if each.dtype == "int"}
    wording = Wording(contract, [each.path for each in inputs], ints) if contract else None
    names = _names_of_sizes(inputs, wording)

    def renamed(size: int | str) -> int | str:
        if isinstance(size, int):
            return size
        return names.get(size) or _SYMBOL.sub(lambda found: names.get(found[0], found[0]), size)

    inputs = [each._replace(shape=list(map(renamed, each.shape))) for each in inputs]
    outputs = [each._replace(shape=list(map(renamed, each.shape))) for each in outputs]
    if any(re.search(r"\bu\d+\b", str(each.shape)) for each in outputs):
        notes.append("A size such as u0 depends on the values of the inputs.")
    ranks = _rank_as_data(record.rank) if record.rank else None
    if not (contract and wording):
        notes.append(
            "It has no record of sizes, so the names of its dims and its conditions are unknown."
        )
        named = {names[symbol]: each for symbol, each in ranges.items() if symbol in names}
        return Interface(inputs, outputs, named, [], ranks, notes)

    named = {wording.name_of(each.place): (each.lower, each.upper) for each in contract.axes}
    return Interface(inputs, outputs, named, list(_conditions(record, wording)), ranks, notes)


def _names_of_sizes(inputs: list[Value], wording: Wording | None) -> dict[str, str]:
    """Return the user's name for each of torch's expressions and symbols that an input has."""
    names: dict[str, str] = {}
    for leaf, value in enumerate(inputs):
        for axis, size in enumerate(value.shape):
            if not isinstance(size, str):
                continue
            plain = value.path if value.dtype == "int" else f"{value.path}.shape[{axis}]"
            name = wording.name_of((leaf, axis)) if wording else plain
            names.setdefault(size, name)
            symbols = set(_SYMBOL.findall(size))
            root = root_of_name(name)
            if root and len(symbols) == 1:
                names.setdefault(symbols.pop(), root)
    return names


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay rows out in columns, escaped so that a file's text cannot steer the terminal."""
    rows = [[x if x.isprintable() else repr(x)[1:-1] for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _rank_as_data(rank: Rank) -> Json:
    mesh = rank.mesh()
    shardings = rank.weights | {f"result {at}": x for at, x in enumerate(rank.outputs) if x}
    return {
        "rank": rank.rank,
        "world_size": rank.world_size,
        "mesh_shape": list(mesh.shape) if mesh else [],
        "groups": {name: list(members) for name, members in rank.groups.items()},
        "placements": {name: list(map(str, x.placements)) for name, x in shardings.items()},
        "whole_shapes": {name: list(x.shape) for name, x in shardings.items() if x.shape},
    }


def _conditions(record: Record, wording: Wording) -> Iterator[Json]:
    assert record.contract
    for axis in record.contract.axes:
        name = wording.name_of(axis.place)
        equal = name if axis.equals is None else wording.show(axis.equals)
        # The name of a derived dim, such as `2*n`, states the condition already.
        is_declared = root_of_name(name) and not axis.line
        if equal != name and not is_declared:
            yield _condition(f"{name} == {equal}", Guard(True, axis.line), wording)
    seen = set()
    for each in record.contract.guards:
        meaning = _in_lowest_terms(each.holds), each.findings
        if meaning not in seen:
            yield _condition(wording.show(each.holds), each, wording)
        seen.add(meaning)


def _in_lowest_terms(condition: Expr) -> Expr:
    """Turn `192 * n > 192` into `n > 1`, so that a condition which repeats another is seen to."""
    match condition:
        case (relation, ("*", int(factor), other), int(bound)) if factor > 0 and not bound % factor:
            return relation, other, bound // factor
    return condition


def _condition(text: str, guard: Guard, wording: Wording) -> Json:
    def where(wanted: Finding) -> list[str]:
        return [_small_sizes(at, wording) for at, found in guard.findings if found == wanted]

    excuses = {"compared_at": where(Finding.AGREES), "vouched_at": where(Finding.VOUCHED)}
    return {"holds": text, "line": guard.line} | excuses


def _small_sizes(condition: Expr, wording: Wording) -> str:
    """Word a finding's condition by the sizes that it fixes. All other dims are 2 or more."""
    match condition:
        case "&", *parts:
            fixed = [wording.show(each) for each in parts if each[0] == "=="]
            return " and ".join(fixed) or "sizes of 2 or more"
    return wording.show(condition)


def _exceptions(condition: Json) -> str:
    reasons = {"compared_at": "equal to the model", "vouched_at": "vouched for"}
    known = {reason: ", ".join(condition[key]) for key, reason in reasons.items()}
    return "; ".join(f"or {reason} at {sizes}" for reason, sizes in known.items() if sizes)


def _value(path: str, value: object) -> Value:
    if not isinstance(value, torch.Tensor | torch.SymInt):
        return Value(path, "constant", value=repr(value))
    sizes = [settled_size(n) if isinstance(n, torch.SymInt) else n for n in sizes_of(value)]
    dtype = str(getattr(value, "dtype", "int")).removeprefix("torch.")
    return Value(path, dtype, [int(n) if str(n).isdigit() else str(n) for n in sizes])


def _bound(number: Any) -> int | None:
    return int(number) if abs(number) < 2**62 else None


def _cells(value: Value) -> tuple[str, str, str]:
    return value.path, value.dtype, value.value or f"[{', '.join(map(str, value.shape))}]"


def _range(lower: int | None, upper: int | None) -> str:
    return f"{lower or 0} or more" if upper is None else f"{lower or 0} to {upper}"
