"""Find the process groups of a rank's program in this process, and point its collectives at them.

A graph names a group as torch did at export, and those names differ between releases and between
processes. So a group is found by its members and its backend.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.fx import GraphModule, Node

from ..._compat import nodes_in
from ..._errors import StructureError, made_by
from ..graph.editing import Emitter
from ..graph.nodes import NodeInfo
from ..graph.programs import copied
from .rank import Rank

# In a module's `meta`: the name that its graph now has for each recorded group.
_NAMES = "shim.group_names"


class Group(NamedTuple):
    """A process group of this process."""

    members: tuple[int, ...]
    backend: str


class RankError(StructureError, RuntimeError):
    """A program is not in its place. Torch raises a `RuntimeError` for a missing group."""


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def collectives_in(module: GraphModule) -> Iterator[Node]:
    return (node for node in nodes_in(module) if NodeInfo(node).is_collective)


def live_groups() -> dict[str, Group]:
    """Return each process group that this rank is in, by torch's name for it."""
    if not is_initialized():
        return {}
    return {
        name: Group(tuple(dist.get_process_group_ranks(group)), str(dist.get_backend(group)))
        for group, name in dist.distributed_c10d._world.pg_names.items()
    }


def find(rank: Rank) -> dict[str, str]:
    """Return this process's name for each recorded group. Raises if the program cannot run here.

    It runs on its own rank, and on the same place of a data-parallel replica.
    """
    wanted = f"this program is for rank {rank.rank} of a world size of {rank.world_size}"
    if not is_initialized():
        raise RankError(f"{wanted}, and there is no process group; call init_process_group")
    wanted += f", and is called on rank {dist.get_rank()} of {dist.get_world_size()}"
    shift = dist.get_rank() - rank.rank
    for peers in rank.peers():
        moved = {each + shift for each in peers}
        is_in_world = min(moved) >= 0 and max(moved) < dist.get_world_size()
        if not is_in_world or (shift and not moved.isdisjoint(peers)):
            raise RankError(f"{wanted}\n{made_by('rank-record')}")
    live = live_groups()
    names = {}
    for name, members in rank.groups.items():
        here = tuple(each + shift for each in members)
        fitting = _fitting(live, name, Group(here, rank.backends.get(name, "fake")))
        if not fitting:
            raise RankError(
                f"{wanted}, where it needs a process group of the ranks {list(here)}; make the "
                "mesh or the group as at export"
            )
        names[name] = fitting[0]
    return names


def _fitting(live: dict[str, Group], name: str, recorded: Group) -> list[str]:
    """Return the groups of the same members, best first: by their backend, and then by their name.

    A fake group moves no data, so it serves only where the default group is fake too.
    """
    default = str(dist.get_backend())
    wanted = default if recorded.backend == "fake" else recorded.backend
    same = {x: group.backend for x, group in live.items() if group.members == recorded.members}
    usable = [each for each, backend in same.items() if backend != "fake" or default == "fake"]
    return sorted(usable, key=lambda x: (same[x] != wanted, same[x] != default, x != name))


def names_in(module: torch.nn.Module, rank: Rank) -> dict[str, str]:
    """Return what the graph of a program's module now calls each recorded group."""
    return dict(vars(module)["meta"].get(_NAMES) or {name: name for name in rank.groups})


def forget_names(module: GraphModule) -> None:
    """Drop the names that torch has copied into a new program from a module that it traced."""
    module.meta.pop(_NAMES, None)


def attach(module: torch.nn.Module, rank: Rank) -> None:
    """Make the collectives of a program's module use this process's groups."""
    found = find(rank)
    current = names_in(module, rank)
    if found != current:
        _rename(module, {current[name]: found[name] for name in found})
        vars(module)["meta"] = vars(module)["meta"] | {_NAMES: found}


def _rename(root: torch.nn.Module, names: dict[str, str]) -> None:
    for module in list(root.modules()):  # the branches of `cond` are shared with the program
        for name, child in module.named_children():
            if isinstance(child, GraphModule):
                setattr(module, name, copied(child))
    owners = [each for each in root.modules() if hasattr(each, "graph")]
    graphs = {each.graph for each in owners if isinstance(each.graph, torch.fx.Graph)}
    for node in [node for each in graphs for node in each.nodes]:
        group = NodeInfo(node).group_name
        if group:
            Emitter(node).set_argument("group_name", names.get(group, group))
    for each in owners:  # an unflattened module keeps its code in a graph module beside it
        code = vars(each).get("graph_module", each)
        if isinstance(code, GraphModule):
            code.recompile()
