"""Convolution and pooling, by slices of their windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...._graph.editing import aten
from ..rules import spelling

_LARGEST_WINDOW = 49  # places, each of which takes a slice


@spelling("iree-operators", aten.adaptive_max_pool2d.default)
def adaptive_max_pool(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """Take the largest in each window, along one axis at a time. Give no indices."""
    for size in reversed(sizes):
        length = x.shape[-1]
        places = torch.arange(length, device=x.device) * size
        starts = torch.arange(size, device=x.device)[:, None] * length
        is_inside = (places + size > starts).logical_and(places < starts + length)
        x = torch.where(is_inside, x[..., None, :], -math.inf).amax(-1).transpose(-1, -2)
    return [x]


@spelling("iree-operators", aten.conv2d.default)
def convolution_as_a_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Lay out each window as a row, and multiply the rows by the kernel."""
    kernel = weight.shape[2:]
    is_plain = groups == 1 and max(dilation) == 1 and x.dim() == 4 and x.dtype == torch.float32
    if not (is_plain and all(type(n) is int for n in kernel) and kernel.numel() <= _LARGEST_WINDOW):
        raise NotImplementedError("only for a small, dense kernel over all channels")
    image = x.permute(0, 2, 3, 1)
    if any(padding):
        image = functional.pad(image, (0, 0, padding[-1], padding[-1], padding[0], padding[0]))
    windows = torch.cat(list(_slices(image, kernel, (stride[0], stride[-1]))), 3)
    rows = windows.flatten(0, 2) @ weight.permute(2, 3, 1, 0).flatten(0, 2)
    if bias is not None:
        rows = rows + bias
    return rows.view(*windows.shape[:3], weight.shape[0]).permute(0, 3, 1, 2).contiguous()


def _slices(image: Tensor, kernel: Sequence[int], steps: Sequence[int]) -> Iterator[Tensor]:
    """For each place in the kernel, the pixels that it meets. The channels are last."""
    for places in itertools.product(*map(range, kernel)):
        part = image
        for axis, place, length, step in zip((1, 2), places, kernel, steps, strict=True):
            part = aten.slice(part, axis, place, image.shape[axis] - length + place + 1, step)
        yield part
