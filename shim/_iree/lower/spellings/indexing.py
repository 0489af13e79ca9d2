"""Operators that pick, gather or sample."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from ...._graph.editing import aten
from ..rules import overloads_of, spelling

_SUM, _MEAN, _MAX = range(3)  # the modes of a bag


def as_slices(x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [aten.slice(x, dim, start, end) for start, end in bounds]


split_with_sizes = spelling("iree-operators", aten.split_with_sizes.default)(as_slices)


@spelling("iree-operators", aten.index_fill.int_Scalar)
def index_fill(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    """Use `index_put`, which is what earlier releases of torch trace for `x[index] = 0`."""
    indices = [*[None] * (dim % max(x.dim(), 1)), index]
    result: Tensor = aten.index_put(x, indices, x.new_full((), value))
    return result


@spelling(
    "iree-operators", *overloads_of("embedding_bag _embedding_bag _embedding_bag_forward_only")
)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """Give only the first result. The others serve the backward pass."""
    starts = offsets[:-1] if include_last_offset else offsets
    places = torch.arange(indices.shape[0], device=indices.device)
    bag_of = (places[:, None] >= starts).sum(1) - 1
    counts = places < offsets[-1] if include_last_offset else places >= 0
    if padding_idx is not None and padding_idx >= 0:
        counts = counts.logical_and(indices != padding_idx)
    rows = aten.embedding(weight, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    bags = torch.arange(starts.shape[0], device=indices.device)
    is_member = (bags[:, None] == bag_of).logical_and(counts)
    sizes = is_member.sum(1, keepdim=True)
    if mode == _MAX:
        largest = torch.where(is_member[:, :, None], rows, -math.inf).amax(1)
        return [torch.where(sizes > 0, largest, 0.0)]
    zeros = weight.new_zeros(starts.shape[0], weight.shape[1])
    sums = zeros.index_put((bag_of,), torch.where(counts[:, None], rows, 0.0), accumulate=True)
    return [sums / sizes.clamp(min=1) if mode == _MEAN else sums]


@spelling("iree-operators", aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, **_: object) -> Tensor:
    """Let each category race against an exponential clock, and take the first to arrive."""
    is_one_race = not replacement and count != 1
    entrants = weights.float().unsqueeze(-2)
    shape = [*weights.shape[:-1], 1 if is_one_race else count, weights.shape[-1]]
    uniform = torch.rand(shape, device=weights.device).clamp(2**-24, 1 - 2**-24)
    speeds = entrants / -uniform.log()
    return speeds.select(-2, 0).topk(count).indices if is_one_race else speeds.argmax(-1)
