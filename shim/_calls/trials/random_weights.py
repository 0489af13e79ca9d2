"""Give weights on the meta device random values for a trial, in little memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from ... import _compat

# A weight of up to this many elements gets memory of its own.
_SMALL = 2**16
# All larger weights are views of a pool of this many elements.
_POOL = 2**23
_PERIOD = 2**20 + 7  # a prime, so that the rows of a view differ
_SPREAD = 0.1  # of a vector's values around 1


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
                        holder[name] = values.values_for(tensor)
        yield


class _Values:
    """Makes the random weights. Meta tensors that are one and the same get the same values."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)
        self._made: dict[object, torch.Tensor] = {}
        self._pool = functools.cache(self._new_pool)
        self.values_for = functools.cache(self._new_weight)  # a tensor hashes by its identity

    def _new_weight(self, tensor: Any) -> torch.Tensor:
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
        """Values under which a layer keeps its input's magnitude, so that no difference drowns."""
        count = like.numel()
        # A product sums over all axes but the first. Weights with one power of 4 share a pool.
        terms = count // like.shape[0] if like.dim() > 1 and count else 1
        deviation = 2.0 ** -(terms.bit_length() // 2)
        if count <= _SMALL or (like.is_floating_point() and not is_parameter):
            values = self._noise(like.shape, like.dtype, deviation if like.dim() > 1 else None)
            return torch.empty_like(like, device=self._device).copy_(values)
        pool = self._pool(like.dtype, deviation)
        start = len(self._made) % _PERIOD
        if count > _POOL and sum(like.shape) <= _POOL:  # each row is the one before, shifted by one
            return pool.as_strided(like.shape, [1] * like.dim(), start)
        repeated = pool if count <= _POOL else pool.repeat(math.ceil(count / _POOL))
        return repeated[start : start + count].view(like.shape)

    def _new_pool(self, dtype: torch.dtype, deviation: float) -> torch.Tensor:
        period = self._noise([_PERIOD], dtype, deviation).to(self._device, dtype)
        return period.repeat(_POOL // _PERIOD + 2)

    def _noise(
        self, shape: Sequence[int], dtype: torch.dtype, deviation: float | None
    ) -> torch.Tensor:
        """Random values. Without a deviation they are near 1, as a variance or a scale is."""
        if not (dtype.is_floating_point or dtype.is_complex):
            # Bytes are quantized weights. Wider integers may be indices, which 0 and 1 mostly are.
            most = 8 if dtype in (torch.int8, torch.uint8) else 2
            return torch.randint(most, tuple(shape), generator=self._generator, device="cpu")
        noise = torch.randn(shape, generator=self._generator, device="cpu")
        return noise * _SPREAD + 1 if deviation is None else noise * deviation
