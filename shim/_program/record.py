"""The record that an export leaves with its program. Its text is format version 2.

It is kept as JSON in the graph module's `meta`, which torch carries into derived programs and
modules. As text it can be copied, pickled and saved without the shim.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from .._arguments.errors import StructureError
from .._sizes.collect import conditions
from .._sizes.contract import Axis, Contract, Decision, Operation
from .._sizes.expressions import evaluator
from .._sizes.symbols import sizes_of
from .inputs import has_call, traced_inputs

VERSION = 2
_KEY = "shim.record"


class Record(NamedTuple):
    signature: Signature | None  # the model's, without defaults, which could hold anything
    contract: Contract | None  # None leaves sizes to torch's own checks


def record_of(program: ExportedProgram) -> Record:
    """Without a contract, if a pass has since given the program other inputs."""
    text = program.graph_module.meta.get(_KEY)
    record = parse(text) if text and has_call(program) else Record(None, None)
    if record.contract and not _describes(record.contract, traced_inputs(program)):
        return Record(record.signature, None)
    return record


def store(program: ExportedProgram, record: Record) -> None:
    program.graph_module.meta[_KEY] = as_text(record)


def as_text(record: Record) -> str:
    signature, contract = record
    parameters = signature and [[p.name, p.kind.name] for p in signature.parameters.values()]
    sizes = contract and contract._asdict()
    return json.dumps({"version": VERSION, "signature": parameters, "sizes": sizes})


def parse(text: str | bytes) -> Record:
    data = json.loads(text)
    if data["version"] > VERSION:
        raise StructureError(f"it has format version {data['version']}; upgrade torch-export-shim")
    parameters, sizes = data["signature"], data["sizes"]
    if parameters is not None:
        parameters = Signature([Parameter(name, getattr(Parameter, k)) for name, k in parameters])
    return Record(parameters, None if sizes is None else _contract(sizes))


def validate(record: Record, program: ExportedProgram) -> None:
    """Raise, with whatever it runs into, if a record from a file cannot be the program's."""
    if contract := record.contract:
        if not _describes(contract, traced_inputs(program)):
            raise ValueError("it describes other inputs than the program's")
        for expr in contract.assumptions:
            evaluator(expr)(contract.example)
        if not all(evaluator(each.holds)(contract.example) for each in conditions(contract)):
            raise ValueError("it refuses its own example")


def _contract(sizes: Mapping[str, Any]) -> Contract:
    example, axes, decisions, assumptions, dropped = (_tuples(sizes[k]) for k in Contract._fields)
    return Contract(
        example,
        tuple(map(Axis._make, axes)),
        tuple(map(Decision._make, decisions)),
        assumptions,
        tuple(map(Operation._make, dropped)),
    )


def _tuples(data: Any) -> Any:
    return tuple(map(_tuples, data)) if isinstance(data, list) else data


def _describes(contract: Contract, inputs: list[Any]) -> bool:
    shapes, dynamic = list(map(sizes_of, inputs)), {axis.place for axis in contract.axes}
    if list(map(len, shapes)) != list(map(len, contract.example)):
        return False
    return all(
        isinstance(size, torch.SymInt) or (size == traced and (leaf, axis) not in dynamic)
        for leaf, shape in enumerate(shapes)
        for axis, (size, traced) in enumerate(zip(shape, contract.example[leaf], strict=True))
    )
