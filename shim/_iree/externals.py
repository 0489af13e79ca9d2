"""Move the weights of programs into an archive, from their own values or from a checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy
import torch
from iree.turbine import aot
from torch.export import ExportedProgram

from .. import _compat
from .._calls.program.rank import Shard
from .._calls.program.record import Record
from .._calls.program.weights import Weights
from .._errors import Problems, StructureError
from .._files.targets import raise_if_full
from .._progress import phase
from .._verify.identical import same_values
from .checkpoints.matching import Checkpoint
from .run.archives import as_tensor

Programs = Mapping[str, ExportedProgram]
SCOPE = "model"
_PIECE = 2**20  # elements that are cast and written at a time


@dataclasses.dataclass
class _Weight:
    """A parameter, a buffer or a constant, which several names and programs may share."""

    tensor: torch.Tensor
    name: str  # the first of its names, if several ranks or modules share it
    shards: list[Shard] = dataclasses.field(default_factory=list)  # one for each name
    is_constant: bool = True  # neither a parameter nor a buffer
    is_saved: bool = False  # whether the model's `state_dict` has it
    is_written: bool = False
    # The name of the tensor in the checkpoint from which it is cut.
    key: str | None = None

    @property
    def stays_inside(self) -> bool:
        # The importer copies a tensor of bools, which loses its mark.
        return self.tensor.dtype == torch.bool or (self.is_constant and self.key is None)


def archived(programs: Programs, path: Path, checkpoint: Checkpoint | None) -> Programs:
    """Write an archive, and return copies of the programs that read their weights from it."""
    weights = _weights_of(programs)
    if checkpoint:
        _find_in(checkpoint, weights)
    external = [each for each in weights if not each.stays_inside]
    owners = dict(_owners(external))
    with phase("writing the archive"):
        _write([each for each in external if owners[each.name] is each], path, checkpoint)
    new = {each.tensor: _marked(each.tensor, owners[each.name].name) for each in external}
    for each in weights:
        if checkpoint and each.key and each.stays_inside:
            values = each.shards[0].cut_from(checkpoint.tensor(each.key))
            new[each.tensor] = _like(each.tensor, values.clone())
    return _replacing(programs, new)


def inlined(programs: Programs, path: Path) -> Programs:
    """Return copies of archived programs that hold their weights again, as views of the archive."""
    entries = dict(aot.ParameterArchive(path).items())

    def with_values(tensor: torch.Tensor) -> torch.Tensor:
        mark = aot.ExternalTensorTrait.get(tensor)
        return _like(tensor, as_tensor(entries[mark.external_name], tensor)) if mark else tensor

    changed = {x: with_values(x) for each in programs.values() for x in _tensors_in([each])}
    return _replacing(programs, changed)


def size_of(programs: Programs) -> int:
    """Return the bytes of all weights."""
    return sum(each.nbytes for each in set(_tensors_in(programs.values())))


def are_marked(programs: Programs) -> bool:
    """Return whether the user has made a weight external."""
    return any(map(aot.ExternalTensorTrait.get, _tensors_in(programs.values())))


def refuse_unfilled(programs: Programs) -> None:
    """Raise if a weight has no values, and no archive is to give them."""
    for weight in _weights_of(programs):
        if not (_compat.has_values(weight.tensor) or aot.ExternalTensorTrait.get(weight.tensor)):
            raise StructureError(
                f"{weight.name} has no values. Name the model's safetensors file or folder, with "
                "`checkpoint` or --checkpoint"
            )


def _replacing(programs: Programs, new: Mapping[torch.Tensor, torch.Tensor]) -> Programs:
    def change(old: torch.Tensor) -> torch.Tensor:
        return new.get(old, old)

    return {name: Weights(each).program_with(change) for name, each in programs.items()}


def _tensors_in(programs: Iterable[ExportedProgram]) -> Iterator[torch.Tensor]:
    return (tensor for each in programs for tensor in Weights(each).values())


def _weights_of(programs: Programs) -> list[_Weight]:
    found: dict[torch.Tensor, _Weight] = {}  # a tensor hashes by its identity
    for program in programs.values():
        signature = program.graph_signature
        shards = Record.of(program).shards or {}
        weights = Weights(program)
        written = weights.written()
        state = {*signature.parameters, *signature.buffers}
        for name, tensor in weights.items():
            weight = found.setdefault(tensor, _Weight(tensor, name))
            weight.shards.append(shards.get(name) or Shard(name, tuple(tensor.shape)))
            weight.is_constant &= name not in state
            weight.is_saved |= name in program.state_dict
            weight.is_written |= name in written
    return list(found.values())


def _find_in(checkpoint: Checkpoint, weights: list[_Weight]) -> None:
    """Give each weight its key in the checkpoint. Raise for all that are missing or do not fit."""
    names = dict.fromkeys(shard.name for each in weights for shard in each.shards)
    checkpoint.fit_to(names)
    problems = Problems()
    seen = set()
    for weight in weights:
        has_values = _compat.has_values(weight.tensor)
        if has_values and not weight.is_saved:
            continue
        keys = [checkpoint.key_of(shard.name) for shard in weight.shards]
        weight.key = next(filter(None, keys), None)
        shard = weight.shards[keys.index(weight.key)]
        before = problems.count
        # Report a weight once, and not again for the shard of each rank.
        if shard.name in seen:
            continue
        if weight.key:
            checkpoint.add_misfit(weight.key, shard, weight.tensor, problems)
            for twin in set(filter(None, keys)) - {weight.key}:
                if not same_values(checkpoint.tensor(twin), checkpoint.tensor(weight.key)):
                    problems.add(twin, f"is tied to {weight.key} in the model, and differs from it")
        elif not (has_values and weight.is_written):  # state may begin with its own values
            problems.add(checkpoint.own_name(shard.name), "is missing")
        if problems.count > before:
            seen.add(shard.name)
    checkpoint.add_surplus(names, problems)
    if problems:
        advice = (
            "A buffer that no checkpoint holds needs values of its own, and persistent=False. "
            "A tied weight must be tied in the exported model."
        )
        if not checkpoint.is_converted:
            advice += (
                " The names may be the published ones, which are converted if transformers is "
                "installed and the checkpoint has its config.json."
            )
        raise StructureError(problems.message(f"{checkpoint.path} does not fit the model", advice))


def _owners(weights: list[_Weight]) -> Iterator[tuple[str, _Weight]]:
    """Pair each weight with the first one of the same values, whose archive entry it reads."""
    replicas: dict[object, list[_Weight]] = {}
    for weight in weights:
        shard = weight.shards[0]
        known = replicas.setdefault((weight.key, shard, weight.tensor.dtype), [])
        equal = (x for x in known if weight.key or same_values(x.tensor, weight.tensor))
        owner = weight if weight.is_written else next(equal, weight)
        if owner is weight and not weight.is_written:
            known.append(weight)
        yield weight.name, owner


def _write(weights: list[_Weight], path: Path, checkpoint: Checkpoint | None) -> None:
    """Write an archive of zeros, and then each weight into its place."""
    sources: dict[object, list[_Weight]] = {}
    for weight in weights:
        sources.setdefault(weight.key or id(weight), []).append(weight)
    offsets = _write_zeros({each.name: each.tensor for each in weights}, path)
    with path.open("r+b") as file:
        for first, *others in sources.values():
            whole = checkpoint.tensor(first.key) if checkpoint and first.key else first.tensor
            for weight in first, *others:
                file.seek(offsets[weight.name])
                values = weight.shards[0].cut_from(whole) if weight.key else whole.detach()
                _write_values(values, weight.tensor.dtype, file.write)
                del values
            del whole  # before the next one is read


def _write_zeros(tensors: Mapping[str, torch.Tensor], path: Path) -> dict[str, int]:
    """Lay an archive out, and return where each entry's data begins."""
    # Zeros that are only read take no memory.
    zeros = torch.from_numpy(
        numpy.zeros(max((x.nbytes for x in tensors.values()), default=0), "u1")
    )
    builder = aot.ParameterArchiveBuilder()
    for name, like in tensors.items():
        if like.dim() or like.dtype != torch.bfloat16:
            builder.add_tensor(name, zeros[: like.nbytes].view(like.dtype).view(like.shape))
        else:  # turbine hands a scalar to numpy, which lacks the dtype
            builder.add_blob(name, bytes(like.nbytes))
    path.touch()  # IREE would create the file for its owner alone
    try:
        index = builder.index.create_archive_file(str(path))
    except Exception:
        raise_if_full(path)
        raise
    return {name: entry.file_storage[1] for name, entry in index.items()}


def _write_values(
    values: torch.Tensor, dtype: torch.dtype, write: Callable[[memoryview], object]
) -> None:
    rows = torch.atleast_1d(values.resolve_conj().resolve_neg())
    for piece in rows.split(max(_PIECE // max(rows[:1].numel(), 1), 1)):
        flat = torch.empty(piece.shape, dtype=dtype).copy_(piece).flatten()
        write(flat.view(torch.uint8).numpy().data)


def _marked(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Return a view of a tensor that names its archive entry. The user's own stays unmarked."""
    view = _like(tensor, tensor.detach())
    aot.ExternalTensorTrait(external_scope=SCOPE, external_name=name).set(view)
    return view


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Make `new` a parameter if `old` is one, on the same one of IREE's devices."""
    if isinstance(old, torch.nn.Parameter):
        new = torch.nn.Parameter(new, requires_grad=False)
    device = aot.DeviceTensorTrait.get(old)
    if device:
        device.set(new)
    return new
