"""Describe where the model that is being exported stands among its ranks."""

from __future__ import annotations

import hashlib
import inspect
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.export import ExportedProgram

from ..._calls.graph.nodes import NodeInfo
from ..._calls.program import groups
from ..._calls.program.modules import check_of
from ..._calls.program.rank import Mesh, Placement, Rank, Sharding
from ..._patches.steps import step

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def rank_of(model: torch.nn.Module, program: ExportedProgram) -> Rank | None:
    """Return the place of a program of plain tensors, or None if it has no collective or shard."""
    check = check_of(model)
    if check and check.rank:  # it is exported again, perhaps in another process
        names = groups.names_in(model, check.rank)
        members = {names[name]: each for name, each in check.rank.groups.items()}
        backends = {names[name]: each for name, each in check.rank.backends.items()}
        return check.rank._replace(groups=members, backends=backends)
    inner = inner_ranks(model)
    if inner and not groups.is_initialized():
        return _wrapping(model, inner)
    if not (_groups_in(program.graph_module) or inner):
        return None
    shift = {prefix: dist.get_rank() - each.rank for prefix, each in inner.items()}
    weights = {
        f"{prefix}.{name}": _shifted(sharding, shift[prefix])
        for prefix, each in inner.items()
        for name, sharding in each.weights.items()
    }
    return of_this_process(model, program.graph_module, weights)


def of_this_process(
    model: torch.nn.Module, graph: torch.fx.GraphModule, weights: dict[str, Sharding]
) -> Rank:
    """Return the place of a model that this process has traced to this graph."""
    used = _groups_in(graph)
    members = {name: group.members for name, group in used.items()}
    backends = {name: group.backend for name, group in used.items()}
    world_size = dist.get_world_size()
    return Rank(dist.get_rank(), world_size, fingerprint(model), members, weights, (), backends)


def inner_ranks(model: torch.nn.Module) -> dict[str, Rank]:
    """Return the place of each submodule that was made from a rank's program, by its path."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    checks = {path: check_of(module) for path, module in modules if path}
    return {path: check.rank for path, check in checks.items() if check and check.rank}


@step("rank-record")
def attach_inner_programs(model: torch.nn.Module) -> None:
    """Give the programs inside a model this process's names for their groups."""
    if not groups.is_initialized():
        return
    for path, rank in inner_ranks(model).items():
        groups.attach(model.get_submodule(path), rank)


def _groups_in(module: torch.fx.GraphModule) -> dict[str, groups.Group]:
    """Return each process group that a graph names."""
    live = groups.live_groups()
    if not live:
        return {}
    names = (NodeInfo(node).group_name for node in groups.collectives_in(module))
    return {name: live[name] for name in names if name in live}


def sharding_of(tensor: DTensor) -> Sharding:
    """Describe a DTensor's mesh, placements and whole shape as data."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes(), unset_fake_temporarily():  # a mesh is a tensor
        ranks = tensor.device_mesh.mesh
        mesh = Mesh(tuple(ranks.shape), tuple(ranks.flatten().tolist()))
    placements = tuple(
        Placement(
            type(each).__name__.strip("_").lower(),
            getattr(each, "dim", None),
            getattr(each, "split_factor", None),
        )
        for each in tensor.placements
    )
    shape = tuple(size if type(size) is int else None for size in tensor.shape)
    return Sharding(mesh, placements, shape)


def fingerprint(model: torch.nn.Module) -> str:
    """Return the model's class and a digest of its kinds of module, which all ranks share."""
    kinds = {_kind_of(module) for module in model.modules()}
    digest = hashlib.sha256(repr(sorted(kinds)).encode()).hexdigest()
    return f"{type(model).__name__} {digest[:12]}"


def _kind_of(module: torch.nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or type(module).__module__.startswith("torch."):
        return type(module).__name__
    return f"{type(module).__name__} {code.co_name} {code.co_names}"


def _wrapping(model: torch.nn.Module, inner: dict[str, Rank]) -> Rank:
    """Return the place of a model without a process group, from the programs inside it."""
    first = next(iter(inner.values()))
    members: dict[str, tuple[int, ...]] = {}
    weights: dict[str, Sharding] = {}
    for path, each in inner.items():
        names = groups.names_in(model.get_submodule(path), each)
        named = {names[name]: ranks for name, ranks in each.groups.items()}
        if each.rank != first.rank or any(members.get(x, named[x]) != named[x] for x in named):
            raise groups.RankError(f"{path}: is for another rank or other groups than the rest")
        members |= named
        weights |= {f"{path}.{name}": sharding for name, sharding in each.weights.items()}
    return Rank(first.rank, first.world_size, fingerprint(model), members, weights)


def _shifted(sharding: Sharding, shift: int) -> Sharding:
    ranks = tuple(rank + shift for rank in sharding.mesh.ranks)
    return sharding._replace(mesh=sharding.mesh._replace(ranks=ranks))
