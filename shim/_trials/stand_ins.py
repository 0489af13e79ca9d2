"""Give weights on the meta device random values for a trial, in little memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _compat

# A weight of up to this many elements gets memory of its own.
_SMALL = 2**16
# All larger weights are views of one pool of this many elements.
_POOL = 2**25
_PERIOD = 2**20 + 7  # a prime, so that the rows of a view differ
_DEVIATION = 0.02  # the usual deviation of initial weights


@contextmanager
def for_meta_weights(
    device: torch.device | None, programs: Sequence[ExportedProgram], model: object = None
) -> Iterator[None]:
    """Replace the meta tensors of programs and of their model, alike in all. None does nothing."""
    holders: list[MutableMapping[str, Any]] = []
    if device:
        holders += [
            each for program in programs for each in (program.state_dict, program.constants)
        ]
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        holders += [each for x in modules for each in (vars(x), x._parameters, x._buffers)]
    values = _Values(device)
    with ExitStack() as undo:
        for holder in holders:
            for name, tensor in list(holder.items()):
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    undo.callback(holder.__setitem__, name, tensor)
                    with _compat.without_tracers():
                        holder[name] = values.stand_in(tensor)
        yield


class _Values:
    """Makes the stand-ins. Meta tensors that are one and the same get the same values."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)
        self._made: dict[object, torch.Tensor] = {}
        self._pool = functools.cache(self._new_pool)
        self.stand_in = functools.cache(self._new_stand_in)  # a tensor hashes by its identity

    def _new_stand_in(self, tensor: Any) -> torch.Tensor:
        is_sharded = hasattr(tensor, "to_local")
        local = tensor.detach().to_local() if is_sharded else tensor
        key = local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.dtype
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if key not in self._made:
            self._made[key] = self._new_values(local, is_parameter)
        values = self._made[key]
        if is_sharded:
            values = _compat.dtensor_like(tensor, values)
        return torch.nn.Parameter(values, requires_grad=False) if is_parameter else values

    def _new_values(self, like: torch.Tensor, is_parameter: bool) -> torch.Tensor:
        if not (like.is_floating_point() or like.is_complex()):
            return torch.zeros_like(like, device=self._device)
        count = like.numel()
        if count <= _SMALL or not is_parameter:
            # A vector may be a variance, or the scale of a norm.
            mean = 1 if like.dim() < 2 else 0
            return torch.empty_like(like, device=self._device).copy_(self._noise(like.shape) + mean)
        pool = self._pool(like.dtype)
        start = len(self._made) % _PERIOD
        if count > _POOL and sum(like.shape) <= _POOL:  # each row is the one before, shifted by one
            return pool.as_strided(like.shape, [1] * like.dim(), start)
        repeated = pool if count <= _POOL else pool.repeat(math.ceil(count / _POOL))
        return repeated[start : start + count].view(like.shape)

    def _new_pool(self, dtype: torch.dtype) -> torch.Tensor:
        return self._noise([_PERIOD]).to(self._device, dtype).repeat(_POOL // _PERIOD + 2)

    def _noise(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu") * _DEVIATION
