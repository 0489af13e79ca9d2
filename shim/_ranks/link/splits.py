"""Read `placements` against a call or its result, and cut a whole tensor into its shards."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._calls.program.rank import Mesh, Placement, Sharding
from ..._errors import Problems, StructureError, plural, with_article
from ..._specs.arguments.call import Call
from ..._specs.arguments.tree import TreeNode
from ..._specs.dynamic_shapes.prefixes import by_argument, entries
from .parts import Part
from .transfers import piece_of

_A_PLACEMENT = "a placement is Shard(dim) or Replicate()"

_Pairs = list[tuple[TreeNode, object]]  # each node with its part of the placements
Index = tuple[int, ...]  # of a shard: one number for each axis of the mesh that shards the tensor


class Split(NamedTuple):
    """How a tensor is shared out. Ranks with the same index have the same shard."""

    dims: tuple[int, ...]
    counts: tuple[int, ...]
    indices: Mapping[int, Index]  # by rank

    @classmethod
    def replicated(cls, ranks: Sequence[int]) -> Split:
        return cls((), (), dict.fromkeys(ranks, ()))

    @classmethod
    def of(cls, placements: Sequence[Placement], meshes: Mapping[int, Mesh]) -> Split:
        """Make the split that placements give. Each rank has its own entry in `meshes`."""
        dims = {axis: each.dim for axis, each in enumerate(placements) if each.dim is not None}
        shape = next(iter(meshes.values())).shape
        indices = {
            rank: tuple(mesh.coordinates(rank)[axis] for axis in dims)
            for rank, mesh in meshes.items()
        }
        return cls(tuple(dims.values()), tuple(shape[axis] for axis in dims), indices)

    def holders(self) -> dict[Index, list[int]]:
        found: dict[Index, list[int]] = {}
        for rank, index in self.indices.items():
            found.setdefault(index, []).append(rank)
        return found

    def count_along(self, dim: int) -> int:
        return math.prod(n for each, n in zip(self.dims, self.counts, strict=True) if each == dim)

    def join(self, shards: Mapping[Index, Tensor], index: Index = ()) -> Tensor:
        """Return the whole tensor, or that part of it whose shards begin with `index`."""
        if len(index) == len(self.dims):
            return shards[index]
        pieces = [self.join(shards, (*index, at)) for at in range(self.counts[len(index)])]
        return torch.cat(pieces, self.dims[len(index)])

    def cut(self, whole: Tensor, index: Index, shapes: Mapping[Index, Sequence[int]]) -> Tensor:
        """Cut out one shard. On a static axis `shapes` has its size; a dynamic one is even."""
        for level, (dim, count) in enumerate(zip(self.dims, self.counts, strict=True)):
            if isinstance(whole.shape[dim], torch.SymInt):
                sizes = [whole.shape[dim] // count] * count
            else:
                sizes = [self._size(dim, (*index[:level], at), shapes) for at in range(count)]
            whole = piece_of(whole, dim, sum(sizes[: index[level]]), sizes[index[level]])
        return whole

    def _size(self, dim: int, index: Index, shapes: Mapping[Index, Sequence[int]]) -> int:
        """Return the size along `dim` of the part whose shards begin with `index`."""
        level = len(index)
        if level == len(self.dims):
            return shapes[index][dim]
        count = self.counts[level] if self.dims[level] == dim else 1
        return sum(self._size(dim, (*index, at), shapes) for at in range(count))


class ByPath(dict[str, list[int | None]]):
    """Placements from the command line, by path: a sharded axis or None, for each mesh axis."""

    @classmethod
    def parse(cls, texts: Sequence[str]) -> ByPath:
        found = cls()
        for text in texts:
            path, _, given = text.rpartition("=")
            axes = given.replace(" ", "").split(",")
            if not (path and all(re.fullmatch(r"-?\d{1,9}|none", each) for each in axes)):
                raise StructureError(
                    f"{text!r} is not PATH=AXIS, PATH=none, or one of each for the axes of the "
                    "mesh, as in x=0,none"
                )
            found[path] = [None if each == "none" else int(each) for each in axes]
        return found


class Reader:
    """Finds the split that a user's placements give each tensor."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._ranks = tuple(part.rank for part in parts)
        self._mesh = _mesh_of(parts)

    def of_call(self, call: Call, spec: object, problems: Problems) -> dict[TreeNode, Split]:
        if isinstance(spec, ByPath):
            return dict(self._splits(_at_paths(call.nodes(), spec, problems), problems))
        return dict(self._splits(by_argument(call, spec, problems), problems))

    def of_result(self, tree: TreeNode, spec: object, problems: Problems) -> dict[TreeNode, Split]:
        pairs = (
            _at_paths(tree.walk(), spec, problems) if isinstance(spec, ByPath) else [(tree, spec)]
        )
        return dict(self._splits(pairs, problems))

    def _splits(self, pairs: _Pairs, problems: Problems) -> Iterator[tuple[TreeNode, Split]]:
        found = (each for pair in pairs for each in entries(*pair, _is_placement, problems))
        for node, entry in found:
            given = entry if isinstance(entry, list | tuple) else [entry]
            if not (_is_placement(entry) or given is entry):
                problems.add(node.path, f"{_A_PLACEMENT}, not {with_article(entry)}")
                continue
            if node.is_constant and any(hasattr(each, "dim") for each in given):
                problems.add(node.path, "is a constant, which cannot be sharded")
            for tensor in node.tensors():
                split = self._split(tensor, given, problems)
                if split:
                    yield tensor, split

    def _split(self, node: TreeNode, given: Sequence[object], problems: Problems) -> Split | None:
        mesh = self._mesh if len(given) > 1 else Mesh((len(self._ranks),), self._ranks)
        rank = node.value.dim() if isinstance(node.value, Tensor) else 0
        if len(given) != len(mesh.shape):
            axes = plural(len(self._mesh.shape), "axis")
            problems.add(node.path, f"has {len(given)} placements, and the mesh has {axes}")
            return None
        placements = []
        for each in given:
            dim = getattr(each, "dim", None)
            if type(each).__name__ not in ("Shard", "Replicate"):
                problems.add(node.path, f"{_A_PLACEMENT}, not {with_article(each)}")
                return None
            if dim is not None and not -rank <= dim < rank:
                problems.add(node.path, f"no axis {dim}; the tensor has {plural(rank, 'axis')}")
                return None
            placements.append(Placement(type(each).__name__.lower(), dim and dim % rank))
        return Split.of(placements, dict.fromkeys(self._ranks, mesh))


def recorded(shardings: Mapping[int, Sharding | None]) -> Split | None:
    """Return the split of a DTensor result, or None if it is neither sharded nor replicated."""
    first = next(iter(shardings.values()))
    meshes = {rank: each.mesh for rank, each in shardings.items() if each}
    if first is None or len(meshes) < len(shardings):
        return Split.replicated(list(shardings))
    if any(each.kind not in ("shard", "replicate") for each in first.placements):
        return None
    return Split.of(first.placements, meshes)


def _at_paths(nodes: Iterable[TreeNode], spec: ByPath, problems: Problems) -> _Pairs:
    from torch.distributed.tensor import Replicate, Shard

    known = {node.path: node for node in nodes}
    for path in spec.keys() - known.keys():
        problems.add_unknown("", "path", path, known)
    pairs: _Pairs = []
    for path in [each for each in spec if each in known]:
        placements = [Replicate() if axis is None else Shard(axis) for axis in spec[path]]
        pairs += [(tensor, placements) for tensor in known[path].tensors() or [known[path]]]
    return pairs


def _is_placement(value: object) -> bool:
    return hasattr(value, "is_shard")


def _mesh_of(parts: Sequence[Part]) -> Mesh:
    """Return the recorded mesh if it has all ranks, or else one with an axis for each group."""
    ranks = tuple(part.rank for part in parts)
    mesh = parts[0].place.mesh()
    if mesh and sorted(mesh.ranks) == list(ranks):
        return mesh
    strides = {1, len(ranks)}
    for peers in parts[0].place.peers():
        if len(peers) > 1:
            stride = abs(ranks.index(peers[1]) - ranks.index(peers[0]))
            strides |= {stride, stride * len(peers)}
    ordered = sorted(strides, reverse=True)
    shape = tuple(outer // inner for outer, inner in itertools.pairwise(ordered))
    return Mesh(shape if math.prod(shape) == len(ranks) and shape else (len(ranks),), ranks)
