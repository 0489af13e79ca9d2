"""Copies of an example tensor, at its own size or another."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence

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
            elif data.shape[axis] < size:
                data = torch.cat([data] * (size // data.shape[axis] + 1), axis)
            if data.shape[axis] != size:
                data = data.narrow(axis, 0, size)
        data = data.clone(memory_format=torch.contiguous_format)
        if type(data) is torch.Tensor and not tensor.is_contiguous():
            order, is_dense = dim_order(tensor.shape, tensor.stride())
            data = in_order(data, order).clone() if is_dense else data
        return _dressed_as(tensor, data)


def dim_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[tuple[int, ...], bool]:
    """Return the axes from the outermost in memory, and whether the tensor is packed."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    by_stride = iter(sorted(axes, key=lambda axis: -strides[axis]))
    # An axis of size 1 may have any stride, so it keeps its place.
    order = tuple(next(by_stride) if axis in axes else axis for axis in range(len(shape)))
    packed = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != packed:
            return order, 0 in shape
        packed *= shape[axis]
    return order, True


def has_order(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Return whether a tensor is packed in memory, with its axes in this order."""
    is_usual = list(order) == sorted(order)
    return (tensor if is_usual else tensor.permute(*order)).is_contiguous()


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Return the tensor packed in memory, with its axes in this order."""
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(*order).contiguous().permute(*back)


def _dressed_as(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Give `data` the class, the attributes and the `requires_grad` of `tensor`."""
    if type(tensor) is torch.nn.Parameter:
        data = torch.nn.Parameter(data, requires_grad=False)
    for name, value in vars(tensor).items():
        # Export writes to the sets in which dynamo marks axes.
        vars(data).setdefault(name, copy.copy(value) if isinstance(value, set) else value)
    return data.requires_grad_(tensor.requires_grad)


def tensors_in(model: object) -> Iterator[torch.Tensor]:
    """Yield a model's parameters, buffers and tensor attributes."""
    if not isinstance(model, torch.nn.Module):
        return
    for module in model.modules():
        for holder in (vars(module), module._parameters, module._buffers):
            yield from filter(torch.is_tensor, holder.values())
