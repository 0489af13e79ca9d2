"""Copies of an example tensor, at its own size or another."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import torch

from . import internals


def twin(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor with its class, strides and attributes, so that a tracer sees two."""
    with internals.mode_for(tensor):
        data = tensor.detach()
        if type(data) is not torch.Tensor or data.layout is not torch.strided or data.is_nested:
            return _dressed_as(tensor, data.clone())
        # A clone would pack a slice, and the model may ask whether it is contiguous.
        reach = sum((size - 1) * step for size, step in zip(data.shape, data.stride(), strict=True))
        memory = data.as_strided([reach + 1 if data.numel() else 0], [1]).clone()
        return _dressed_as(tensor, memory.as_strided(data.shape, data.stride()).detach())


def resized(tensor: torch.Tensor, sizes: Mapping[int, int]) -> torch.Tensor:
    """Cut or repeat the tensor's own values, so that token ids and masks stay valid."""
    with internals.mode_for(tensor):
        data = tensor.detach()
        for axis, size in sizes.items():
            if data.shape[axis] == 0:
                data = data.new_zeros([*data.shape[:axis], size, *data.shape[axis + 1 :]])
            elif data.shape[axis] != size:
                data = torch.cat([data] * (size // data.shape[axis] + 1), axis)
                data = data.narrow(axis, 0, size)
        return _dressed_as(tensor, data.clone(memory_format=torch.contiguous_format))


def _dressed_as(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Give `data` the class, the attributes and the `requires_grad` of `tensor`."""
    if type(tensor) is torch.nn.Parameter:
        data = torch.nn.Parameter(data, requires_grad=False)
    for name, value in vars(tensor).items():
        # Export writes to the sets in which dynamo marks axes.
        vars(data).setdefault(name, copy.copy(value) if isinstance(value, set) else value)
    return data.requires_grad_(tensor.requires_grad)
