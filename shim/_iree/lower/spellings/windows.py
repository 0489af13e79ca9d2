"""Pooling, by masks of its windows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...._graph.editing import aten
from ..rules import spelling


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
