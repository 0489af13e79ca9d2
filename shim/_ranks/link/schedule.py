"""Put the nodes of all ranks in one order, in which the members of each collective meet."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from ..._calls.graph.nodes import NodeInfo
from ..._errors import StructureError
from . import transfers
from .parts import HEADLINE, Part


class Step(NamedTuple):
    """A node that one rank runs alone."""

    part: Part
    node: Node


class Collective(NamedTuple):
    """A collective at which all members of a group have arrived."""

    steps: list[Step]  # one for each member, in the order of the group


def schedule(parts: Sequence[Part]) -> Iterator[Step | Collective]:
    """Run each rank up to its next collective, and then those at which all members stand."""
    by_rank = {part.rank: part for part in parts}
    pending = {
        part.rank: deque(node for node in part.nodes if node.op not in ("placeholder", "output"))
        for part in parts
    }

    def waits_for(rank: int) -> tuple[int, ...] | None:
        return _members(by_rank[rank], pending[rank][0]) if pending[rank] else None

    while True:
        for rank, nodes in pending.items():
            while nodes and not waits_for(rank):
                yield Step(by_rank[rank], nodes.popleft())
        waiting = list(filter(None, map(waits_for, pending)))
        if not waiting:
            return
        ready = [group for group in waiting if all(waits_for(rank) == group for rank in group)]
        if not ready:
            stands = [f"rank {rank} {_standing(nodes)}" for rank, nodes in pending.items()]
            raise StructureError("\n  ".join([f"{HEADLINE}, which wait for each other", *stands]))
        for group in dict.fromkeys(ready):
            yield _matched([Step(by_rank[rank], pending[rank].popleft()) for rank in group])


def _members(part: Part, node: Node) -> tuple[int, ...] | None:
    """Return the ranks that a node waits for, or None if the rank runs it alone."""
    if not NodeInfo(node).is_collective or transfers.only_waits(node):
        return None
    name = NodeInfo(node).group_name
    if name not in part.place.groups or not transfers.is_supported(node):
        raise StructureError(
            f"{HEADLINE}\n  rank {part.rank} {_standing([node])}, which has no transfer"
        )
    return part.place.groups[name]


def _matched(steps: list[Step]) -> Collective:
    if len({_outline(step.node) for step in steps}) > 1:
        calls = [f"rank {x.part.rank} {_standing([x.node])}: {_outline(x.node)}" for x in steps]
        raise StructureError("\n  ".join([f"{HEADLINE}, which are of different models", *calls]))
    return Collective(steps)


def _outline(node: Node) -> str:
    """Return what the members of one collective must have in common."""
    arguments = NodeInfo(node).arguments
    tensor = arguments["input"].meta["val"]
    sizes = [size if type(size) is int else "?" for size in tensor.shape]
    if node.target is torch.ops._c10d_functional.all_to_all_single.default:
        sizes = sizes[1:]
    options = [
        arguments[x] for x in ("reduce_op", "src", "gather_dim", "shard_dim") if x in arguments
    ]
    return f"{NodeInfo(node).name}{options or ''} of {tensor.dtype}{sizes}"


def _standing(nodes: Sequence[Node]) -> str:
    return f"is at {NodeInfo(nodes[0])}" if nodes else "has finished"
