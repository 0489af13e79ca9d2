"""The place of a program among the ranks of a sharded model, as data. Saved records hold it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._compat import Json

MOST_RANKS = 2**20


class Placement(NamedTuple):
    """How a tensor lies along one axis of a mesh."""

    kind: str  # "shard", "replicate", or else the name of DTensor's class in lower case
    dim: int | None = None
    # Set for a strided shard. Files of format 4 do not have it.
    split_factor: int | None = None

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}({'' if self.dim is None else f'dim={self.dim}'})"


class Mesh(NamedTuple):
    """A device mesh."""

    shape: tuple[int, ...]
    # The mesh's ranks, row by row. Empty for a file of format 3.
    ranks: tuple[int, ...]

    def coordinates(self, rank: int) -> tuple[int, ...]:
        position = self.ranks.index(rank)
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return tuple(position // step % n for step, n in zip(strides, self.shape, strict=True))

    def row(self, rank: int, axis: int) -> tuple[int, ...]:
        """Return the ranks that differ from this one only along `axis`."""
        stride = math.prod(self.shape[axis + 1 :])
        start = self.ranks.index(rank) - self.coordinates(rank)[axis] * stride
        return self.ranks[start::stride][: self.shape[axis]]


class Sharding(NamedTuple):
    """What a DTensor said about its shard."""

    mesh: Mesh
    placements: tuple[Placement, ...]  # one for each axis of the mesh
    # The shape of the whole tensor, with None for a dynamic size.
    shape: tuple[int | None, ...] | None


class Cut(NamedTuple):
    """One of the chunks of a tensor along `dim`, as DTensor makes them."""

    dim: int
    chunks: int
    position: int
    split_factor: int = 1  # the axis packs this many parts, and the chunk has a share of each


class Shard(NamedTuple):
    """Which part of which of the whole model's tensors a weight of a linked program is."""

    name: str
    # The shape of the whole tensor, or None if it is not known how the shard is cut from it.
    shape: tuple[int | None, ...] | None
    cuts: tuple[Cut, ...] = ()

    def cut_from(self, whole: torch.Tensor) -> torch.Tensor:
        """Cut the shard out as DTensor does, along each axis of the mesh in turn."""
        for dim, chunks, position, split_factor in self.cuts:
            parts = [_chunk(whole, dim, split_factor, at) for at in range(split_factor)]
            pieces = [_chunk(part, dim, chunks, position) for part in parts]
            whole = torch.cat(pieces, dim) if split_factor > 1 else pieces[0]
        return whole

    @classmethod
    def from_json(cls, data: Any) -> Shard:
        name, shape, cuts = data
        whole = None if shape is None else _ints(shape)
        shard = cls(str(name), whole, tuple(Cut(*_ints(each)) for each in cuts))
        for dim, chunks, position, split_factor in shard.cuts:
            fits = 0 <= dim < len(shape) and 0 <= position < chunks
            if not (fits and 0 < chunks * split_factor <= MOST_RANKS):
                raise ValueError(f"a shard does not fit {name}")
        return shard


class Rank(NamedTuple):
    """Where one program stands among the ranks of a sharded model."""

    rank: int
    world_size: int
    # A fingerprint that is equal on all ranks of one model. Empty for a file of format 3.
    model: str
    groups: dict[str, tuple[int, ...]]  # the members of each process group that the graph names
    weights: dict[str, Sharding]
    outputs: tuple[Sharding | None, ...] = ()  # for each leaf of the result, if any was a DTensor
    # The backend of each group. Empty for a file of format 4.
    backends: Mapping[str, str] = {}

    def shard_of(self, name: str, own_shape: Sequence[int]) -> Shard:
        """Return the part of a weight that this rank has. For a plain tensor that is all."""
        if name not in self.weights:
            return Shard(name, tuple(own_shape))
        mesh, placements, shape = self.weights[name]
        if shape is None or self.rank not in mesh.ranks:
            return Shard(name, None)
        cuts = []
        axes = zip(placements, mesh.shape, mesh.coordinates(self.rank), strict=True)
        for (kind, dim, split_factor), chunks, position in axes:
            if dim is not None and (kind == "shard" or split_factor):
                cuts.append(Cut(dim % len(shape), chunks, position, split_factor or 1))
            elif kind != "replicate":
                return Shard(name, None)
        return Shard(name, shape, tuple(cuts))

    def shardings(self) -> list[Sharding]:
        return [*self.weights.values(), *filter(None, self.outputs)]

    def mesh(self) -> Mesh | None:
        """Return the largest mesh that a DTensor of the model lay on."""
        meshes = (each.mesh for each in self.shardings())
        return max(meshes, key=lambda mesh: math.prod(mesh.shape), default=None)

    def peers(self) -> set[tuple[int, ...]]:
        """Return each set of ranks that this one communicates with, or shares a tensor with."""
        found = set(self.groups.values())
        for mesh, placements in {each[:2] for each in self.shardings()}:
            if self.rank not in mesh.ranks:
                found.add(tuple(range(self.world_size)))
                continue
            axes = [axis for axis, each in enumerate(placements) if each.kind != "replicate"]
            found.update(mesh.row(self.rank, axis) for axis in axes)
        return found

    @classmethod
    def from_json(cls, data: Json) -> Rank:
        return cls(
            int(data["rank"]),
            _world_size(data),
            str(data["model"]),
            {name: _ints(members) for name, members in data["groups"].items()},
            {name: _sharding(*each) for name, each in data["weights"].items()},
            tuple(each and _sharding(*each) for each in data["outputs"]),
            {name: str(backend) for name, backend in data.get("backends", {}).items()},
        )

    @classmethod
    def from_version_3(cls, data: Json) -> Rank:
        """Read the record that has one shape for all meshes, and each placement as its `repr`."""
        shape = _ints(data["mesh_shape"])
        size = _world_size(data)
        mesh = Mesh(shape, tuple(range(size)) if math.prod(shape) == size else ())
        weights = {}
        for name, texts in data["placements"].items():
            its_mesh = mesh if len(texts) == len(shape) else Mesh((), ())
            weights[name] = Sharding(its_mesh, _placements(texts), None)
        groups = {name: _ints(members) for name, members in data["groups"].items()}
        return cls(int(data["rank"]), size, "", groups, weights)


def _chunk(tensor: torch.Tensor, dim: int, chunks: int, position: int) -> torch.Tensor:
    """Return one result of `torch.chunk`, or an empty tensor where that gives too few."""
    length = math.ceil(tensor.shape[dim] / chunks)
    piece: torch.Tensor = torch.ops.aten.slice(
        tensor, dim, position * length, (position + 1) * length
    )
    return piece


def _world_size(data: Json) -> int:
    if not 0 <= data["rank"] < data["world_size"] <= MOST_RANKS:
        raise ValueError(f"its rank is not within a world size of at most {MOST_RANKS}")
    return int(data["world_size"])


def _sharding(mesh: list[list[int]], placements: list[Any], shape: list[int] | None) -> Sharding:
    found = Sharding(
        Mesh(*map(_ints, mesh)),
        tuple(Placement(str(kind), *(x and int(x) for x in rest)) for kind, *rest in placements),
        None if shape is None else tuple(shape),
    )
    sizes, ranks = found.mesh
    if ranks and (len(ranks) != math.prod(sizes) or len(placements) != len(sizes)):
        raise ValueError("a mesh does not fit its ranks or its placements")
    return found


def _placements(texts: list[str]) -> tuple[Placement, ...]:
    found = []
    for text in texts:
        dim = re.search(r"dim=(-?\d+)", text)
        kind = text.partition("(")[0].strip("_").lower()
        found.append(Placement(kind, int(dim[1]) if dim else None))
    return tuple(found)


def _ints(values: list[int]) -> tuple[int, ...]:
    return tuple(map(int, values))
