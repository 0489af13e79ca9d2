"""Refuse weights and inputs that differ between ranks, where a tensor-parallel model needs one.

The linked program would do just what the ranks do with them, which is not what the model does.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torch.fx import Node

from ... import _compat
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._errors import Problems
from .parts import HEADLINE, Part
from .sameness import Sameness
from .splits import Split

_TWO_CHECKPOINTS = "were they exported from different checkpoints?"
# For each product: the names of its input and its weight, and the weight's axis of outputs.
_PRODUCTS = {
    "mm": ("self", "mat2", 1),
    "matmul": ("self", "other", 1),
    "addmm": ("mat1", "mat2", 1),
    "linear": ("input", "weight", 0),
    "embedding": ("indices", "weight", 1),
}


def refuse_other_weights(parts: Sequence[Part]) -> None:
    """Refuse ranks that hold the same part of a weight, with other values."""
    problems = Problems()
    holders: dict[object, Part] = {}
    reported = set()
    for part in parts:
        for name in _placed_weights(part, parts):
            first = holders.setdefault(part.shard_of(name), part)
            is_known = _compat.has_values(first.tensors[name], part.tensors[name])
            if is_known and name not in reported and not first.has_same_weight(part, name):
                reported.add(name)
                ranks = f"rank {first.rank} and rank {part.rank}"
                problems.add(name, f"is replicated, and has other values on {ranks}")
    problems.raise_any(f"{HEADLINE}: {_TWO_CHECKPOINTS}")


def _placed_weights(part: Part, parts: Sequence[Part]) -> Iterator[str]:
    """Yield the weights whose place in the whole model is known.

    Beside DTensors a plain parameter is replicated, unless its module was sharded by hand. That
    shows in a matrix which differs.
    """
    placed = part.place.weights
    yield from (x for x in placed if x in part.tensors and part.shard_of(x).shape is not None)
    if not placed:
        return
    parameters = part.program.graph_signature.parameters
    plain = [x for x in parameters if x not in placed and all(x in y.tensors for y in parts)]
    by_hand = {
        name.rpartition(".")[0]
        for name in plain
        if part.tensors[name].dim() > 1 and not all(part.has_same_weight(x, name) for x in parts)
    }
    yield from (name for name in plain if name.rpartition(".")[0] not in by_hand)


def refuse_mixed_operands(
    parts: Sequence[Part], inputs: Mapping[str, Split], sameness: Sameness
) -> None:
    """Refuse a column-parallel product whose ranks would not get one and the same input."""
    found: dict[str, str] = {}
    operands = {part.rank: _column_operands(part) for part in parts}
    by_rank = {part.rank: part for part in parts}
    for part in parts:
        origins = _origins(part, list(inputs))
        for (weight, use), (product, operand, peers) in operands[part.rank].items():
            theirs = [operands[rank].get((weight, use), (None, operand))[1] for rank in peers]
            if len(set(map(sameness.number_of, theirs))) == 1:
                continue
            where = f"ranks {list(peers)} split {weight} in {NodeInfo(product)}"
            for name in origins[operand] - found.keys():
                if name in inputs and len({inputs[name].indices[rank] for rank in peers}) > 1:
                    found[name] = (
                        f"is given a Shard, but {where}, and need the same input. "
                        "Use Replicate() for that axis of the mesh"
                    )
                elif name in part.weights.values() and _differs(name, peers, by_rank):
                    found[name] = f"has other values on each rank, but {where}; {_TWO_CHECKPOINTS}"
    problems = Problems()
    for name, text in found.items():
        problems.add(name, text)
    problems.raise_any(HEADLINE)


def _differs(name: str, ranks: Sequence[int], by_rank: Mapping[int, Part]) -> bool:
    first, *others = (by_rank[rank] for rank in ranks)
    return not all(name in each.tensors and each.has_same_weight(first, name) for each in others)


def _origins(part: Part, paths: Sequence[str]) -> dict[Node, frozenset[str]]:
    """Find, for each node, the inputs and parameters that reach it without a collective."""
    parameters = set(part.program.graph_signature.parameters) - part.place.weights.keys()
    names = {node: name for node, name in part.weights.items() if name in parameters}
    names |= dict(zip(part.inputs, paths, strict=True))
    origins: dict[Node, frozenset[str]] = {}
    for node in part.nodes:
        if node in names:
            origins[node] = frozenset([names[node]])
        elif NodeInfo(node).is_collective or not NodeInfo(node).gives_tensors:
            origins[node] = frozenset()
        else:
            origins[node] = frozenset().union(*(origins[each] for each in node.all_input_nodes))
    return origins


def _column_operands(part: Part) -> dict[tuple[str, int], tuple[Node, Node, tuple[int, ...]]]:
    """Return each product whose outputs are shared out, its input, and the ranks that share them.

    A product is known on all ranks by its weight, and the number of that weight's earlier uses.
    """
    found: dict[tuple[str, int], tuple[Node, Node, tuple[int, ...]]] = {}
    for node in part.nodes:
        info = NodeInfo(node)
        if not (info.is_operator and info.name in _PRODUCTS):
            continue
        operand, weight, axis = _PRODUCTS[info.name]
        arguments = info.arguments
        source, axis = _before_transposing(arguments[weight], axis)
        name = part.weights.get(source, "")
        sharding = part.place.weights.get(name)
        if not (sharding and part.rank in sharding.mesh.ranks and value_of(source).dim() == 2):
            continue
        for mesh_axis, placement in enumerate(sharding.placements):
            if placement.dim == axis:
                use = next(at for at in range(len(found) + 1) if (name, at) not in found)
                found[name, use] = node, arguments[operand], sharding.mesh.row(part.rank, mesh_axis)
    return found


def _before_transposing(matrix: Node, axis: int) -> tuple[Node, int]:
    """Follow a matrix back through casts, aliases and transposes, and one of its axes with it."""
    while NodeInfo(matrix).is_operator:
        name = NodeInfo(matrix).name
        if name in ("t", "transpose", "numpy_T") or matrix.args[1:] == ([1, 0],):
            axis = 1 - axis
        elif name not in ("alias", "detach", "view", "to", "_to_copy"):
            break
        matrix = matrix.all_input_nodes[0]
    return matrix, axis
