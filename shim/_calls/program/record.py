"""The record that an export leaves with its program. Its text is format version 6.

It is kept as JSON in the graph module's `meta`, which torch carries into derived programs and
modules. As text it can be copied, pickled and saved without the shim.
"""

from __future__ import annotations

import json
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from ..._compat import Json
from ..._errors import StructureError
from ..._specs.programs.inputs import has_call, traced_inputs
from ..sizes.check import SizeCheck
from ..sizes.contract import Contract
from .rank import Rank, Shard
from .reads import Reads

VERSION = 6
MOST_BYTES = 16 * 2**20
MOST_DEPTH = 200
_KEY = "shim.record"


class Record(NamedTuple):
    """What the shim knows about a program, and torch does not keep."""

    # The signature of the model's `forward`. Defaults are left out, since they could be any object.
    signature: Signature | None
    contract: Contract | None  # None leaves sizes to torch's own checks
    rank: Rank | None = None  # set if the program has a collective or a shard
    reads: Reads = Reads()
    # For a linked program, the part of the whole weight that each of its weights is, by name.
    shards: dict[str, Shard] | None = None
    left_out: tuple[str, ...] = ()  # the checks that the user had switched off for the export

    @classmethod
    def of(cls, program: ExportedProgram) -> Record:
        """Return a program's record. It has no contract if a pass has since changed the inputs."""
        text = program.graph_module.meta.get(_KEY)
        record = parse(text) if text and has_call(program) else cls(None, None)
        if record.contract and not SizeCheck.describes(record.contract, traced_inputs(program)):
            return record._replace(contract=None, reads=Reads())
        return record

    def store_in(self, program: ExportedProgram) -> None:
        program.graph_module.meta[_KEY] = as_text(self)


def as_text(record: Record, **about_the_file: object) -> str:
    """Write a record as JSON. `save` adds further keys about the file."""
    signature, contract, rank, reads, shards, left_out = record
    parameters = signature and [[p.name, p.kind.name] for p in signature.parameters.values()]
    sizes = contract and contract.as_json()
    data: Json = {"version": VERSION, "signature": parameters, "sizes": sizes}
    data["reads"] = reads._asdict()
    if rank:
        data["ranks"] = rank._asdict()
    if shards:
        data["shards"] = shards
    if left_out:
        data["left_out"] = left_out
    return json.dumps(data | about_the_file)


def parse(text: str | bytes) -> Record:
    return _from_json(json.loads(text))


def from_file(text: bytes, program: ExportedProgram | None = None) -> Record:
    """Parse a record from a file, and raise if it is damaged or is not this program's."""
    record = _from_json(within_limits(text))
    contract = record.contract
    if contract:
        if program and not SizeCheck.describes(contract, traced_inputs(program)):
            raise ValueError("it describes other inputs than the program's")
        contract.validate()
    if program:
        tensors = {at for at, x in enumerate(traced_inputs(program)) if isinstance(x, torch.Tensor)}
        if not record.reads.leaves() <= tensors:
            raise ValueError("it describes other tensors than the program's")
    return record


def within_limits(text: bytes) -> Any:
    """Parse JSON, and raise a `ValueError` if it is too large or too deep."""
    if len(text) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
    data = json.loads(text)
    if _nests_deeper(data, MOST_DEPTH):
        raise ValueError(f"it nests deeper than {MOST_DEPTH}")
    return data


def _from_json(data: Any) -> Record:
    if data["version"] > VERSION:
        raise StructureError(f"it has format version {data['version']}; upgrade torch-export-shim")
    parameters = data["signature"]
    sizes = data["sizes"]
    if parameters is not None:
        parameters = Signature([Parameter(name, getattr(Parameter, k)) for name, k in parameters])
    if sizes is not None and data["version"] == 2:
        sizes |= {"guards": sizes["decisions"], "is_outdated": True, "needs_torch_guards": False}
    if sizes is not None and sizes.get("is_outdated"):
        sizes["guards"] += _assumptions_as_guards(sizes)
    read_rank = Rank.from_version_3 if data["version"] == 3 else Rank.from_json
    rank = read_rank(data["ranks"]) if "ranks" in data else None
    reads = Reads.from_json(data["reads"]) if data["version"] >= 5 else Reads()
    shards = {name: Shard.from_json(each) for name, each in data.get("shards", {}).items()}
    contract = None if sizes is None else Contract.from_json(sizes)
    left_out = tuple(map(str, data.get("left_out", ())))
    return Record(parameters, contract, rank, reads, shards or None, left_out)


def _assumptions_as_guards(sizes: Json) -> list[object]:
    """Guards for a record from version 2, whose assumptions may hide the model's branches."""
    conditions = [each for each in sizes["assumptions"] if each is not False]
    # `False` stands for a condition that could not be written down, so fix every axis.
    if len(conditions) < len(sizes["assumptions"]):
        for (leaf, axis), *_ in sizes["axes"]:
            conditions.append(["==", ["size", leaf, axis], sizes["example"][leaf][axis]])
    return [[each, "", True] for each in conditions]


def _nests_deeper(data: Any, most: int) -> bool:
    level = [data]
    for _ in range(most):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for items in containers for each in items if isinstance(each, list | dict)]
    return bool(level)
