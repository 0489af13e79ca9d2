"""Let one process play each rank in turn, under torch's fake process group."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ... import _compat
from ..._compat import is_dtensor
from ..._errors import Problems, StructureError
from . import internals
from .local import HEADLINE


def destroy_group(destroy: Callable[..., Any], /, *args: object, **kwargs: object) -> None:
    """Destroy a process group, and empty DTensor's caches, which hold its meshes.

    The meshes of two ranks compare equal, so the next rank would be handed this one's.
    """
    destroy(*args, **kwargs)
    if not dist.is_initialized() and "torch.distributed.tensor._api" in sys.modules:
        internals.clear_dtensor_caches()


def scatter(send: Callable[..., Any], output: torch.Tensor, /, *args: Any, **kwargs: Any) -> object:
    """Scatter the shards of a tensor. A fake group sends none, so mark the shard as unfilled."""
    work = send(output, *args, **kwargs)
    if dist.is_initialized() and dist.get_backend() == "fake" and not output.is_meta:
        chunks, mesh = args[:2]
        axis = args[2] if args[2:] else kwargs.get("mesh_dim", 0)
        source = kwargs.get("group_src", 0)
        if mesh.get_local_rank(axis) == source:
            output.detach().copy_(chunks[source].detach())
        else:
            output.detach().fill_(_unfilled(output.dtype))
    return work


def refuse_unfilled(model: torch.nn.Module) -> None:
    """Refuse each shard that a fake group was to send, and that nothing has been loaded into."""
    if dist.get_backend() != "fake":
        return
    problems = Problems()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_dtensor(tensor) and _is_unfilled(tensor.detach().to_local()):  # type: ignore[attr-defined]
            problems.add(name, "is uninitialised")
    advice = (
        "Under the fake process group no data moves between ranks. Shard with "
        "src_data_rank=None, load each rank's own weights, or build the model on the meta device."
    )
    if problems:
        raise StructureError(problems.message(HEADLINE, advice))


def _unfilled(dtype: torch.dtype) -> float:
    """Return the value that torch's deterministic mode gives to uninitialised memory."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _is_unfilled(shard: torch.Tensor) -> bool:
    if not (_compat.has_values(shard) and shard.numel()) or shard.dtype == torch.bool:
        return False
    if shard.is_floating_point() or shard.is_complex():
        return bool(shard.isnan().all())
    return bool((shard == _unfilled(shard.dtype)).all())
