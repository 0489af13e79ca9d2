"""Which rank a program is for, and the check that it runs there."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _torch
from .._arguments.errors import StructureError


class RankError(StructureError, RuntimeError):
    """Torch raises a `RuntimeError` for a missing process group."""


class Ranks(NamedTuple):
    rank: int
    world_size: int
    mesh_shape: list[int]
    placements: dict[str, list[str]]  # by the name of a parameter, one for each axis of its mesh
    groups: dict[str, list[int]]  # the members of each process group that the graph names

    def check(self, inputs: Iterable[Any]) -> None:
        """Tracing the program starts no collective, and may be done anywhere."""
        if any(_torch.is_traced(each) or isinstance(each, torch.fx.Proxy) for each in inputs):
            return
        wanted = f"this program is for rank {self.rank} of a world size of {self.world_size}"
        if not (dist.is_available() and dist.is_initialized()):
            raise RankError(f"{wanted}, and there is no process group; call init_process_group")
        if (rank := dist.get_rank(), size := dist.get_world_size()) != (self.rank, self.world_size):
            raise RankError(f"{wanted}, and is called on rank {rank} of {size}")
        for name, members in self.groups.items():
            if _torch.members_of_group(name) != members:
                raise RankError(
                    f"{wanted}, and needs the process group {name!r} of the ranks {members}; make "
                    f"the mesh of shape {self.mesh_shape} and other groups as at export, in order"
                )
