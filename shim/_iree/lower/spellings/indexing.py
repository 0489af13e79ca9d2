"""Operators that pick, gather or sample."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from ...._calls.graph.editing import Emitter, Replacement
from ...._calls.graph.nodes import NodeInfo, value_of
from ...._specs.programs.symbols import static_size
from ..rules import aten, overloads_of, rule, spelling
from ..writes import forbid_broadcasting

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


@spelling("iree-operators", aten.embedding_bag.padding_idx)
def bag_with_padding(*args: Any) -> list[Tensor]:
    """Compute bags whose `padding_idx` counts from the end. To other overloads, -1 means none."""
    weight, *_, padding_idx = args
    if padding_idx is not None:
        padding_idx %= weight.shape[0]
    arguments = *args[:-1], padding_idx
    return _bag(*arguments)


def _bag(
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
    """Reduce each bag of embeddings. The operator's other results only serve the backward pass."""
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


_BAGS = overloads_of("embedding_bag _embedding_bag _embedding_bag_forward_only")
embedding_bag = spelling("iree-operators", *_BAGS)(_bag)


@spelling("iree-operators", aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """Gather along each axis. IREE is wrong where a shift exceeds a dynamic size."""
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    return _roll(x, shifts, dims)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    for shift, dim in zip(shifts, dims, strict=True):
        places = torch.arange(x.shape[dim], device=x.device) - shift
        x = x.index_select(dim, places % torch.full_like(places, x.shape[dim]))
    return x


@rule("iree-operators", aten.index.Tensor)
def index_by_several(emit: Emitter, node: Node) -> Replacement | None:
    """Index several axes as one. IREE cannot broadcast indices of dynamic sizes."""
    indices = [value_of(each) for each in NodeInfo(node).arguments["indices"] if each is not None]
    dynamic = [x for x in indices if any(static_size(size) is None for size in x.shape)]
    are_integers = all(each.dtype in (torch.int32, torch.int64) for each in indices)
    return emit.trace(_index_as_one) if len(dynamic) > 1 and are_integers else None


def _index_as_one(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    given = {axis: each.long() for axis, each in enumerate(indices) if each is not None}
    first = min(given)
    # Eager puts the axes of the indices first, unless the indexed axes are neighbours.
    if max(given) - first + 1 != len(given):
        x = x.permute([*given, *(axis for axis in range(x.dim()) if axis not in given)])
        first = 0
    lengths = x.shape[first : first + len(given)]
    places = None
    for index, length in zip(given.values(), lengths, strict=True):
        index = torch.where(index < 0, index + length, index)
        places = index if places is None else places * length + index
    result: Tensor = aten.index(x.flatten(first, first + len(given) - 1), [*[None] * first, places])
    return result


@spelling("iree-operators", aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, **_: object) -> Tensor:
    """Let each category race against an exponential clock, and take the first to arrive."""
    is_one_race = not replacement and count != 1
    entrants = weights.float().unsqueeze(-2)
    shape = [*weights.shape[:-1], 1 if is_one_race else count, weights.shape[-1]]
    uniform = torch.rand(shape, device=weights.device).clamp(2**-24, 1 - 2**-24)
    speeds = entrants / -uniform.log()
    return speeds.select(-2, 0).topk(count).indices if is_one_race else speeds.argmax(-1)


@rule("iree-operators", aten.index_put.default)
def put_under_a_mask(emit: Emitter, node: Node) -> Replacement | None:
    """Choose between the old and the new values, for `x[mask] = values`."""
    masks = [value_of(each) for each in NodeInfo(node).arguments["indices"] if each is not None]
    is_one_mask = len(masks) == 1 and masks[0].dtype == torch.bool
    return emit.trace(_put_under_a_mask) if is_one_mask else None


def _put_under_a_mask(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    axis, mask = next((at, each) for at, each in enumerate(indices) if each is not None)
    after = x.dim() - axis - mask.dim()  # the axes that follow the mask's
    forbid_broadcasting(values, x.shape[x.dim() - after :])
    if values.dim() > after:  # the values have an axis with an entry for each True of the mask
        hits = values.dim() - 1 - after
        values = _one_for_each_hit(values, hits, mask)
    new = x + values if accumulate else values.to(x.dtype)
    return torch.where(mask.reshape([*mask.shape, *[1] * after]), new, x)


@spelling("iree-operators", aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return torch.where(mask, _one_for_each_hit(source.flatten(), 0, mask), x)


def _one_for_each_hit(values: Tensor, axis: int, mask: Tensor) -> Tensor:
    """Spread an axis over the mask's shape, so that its elements lie at the hits, in order."""
    # A row of zeros stands before the first, so that there is one to read even without a hit.
    padded = functional.pad(values, [0, 0] * (values.dim() - 1 - axis) + [1, 0])
    count = mask.flatten().long().cumsum(0).view(mask.shape)
    last = values.shape[axis]
    spread: Tensor = aten.index(padded, [*[None] * axis, (count - last).clamp(max=0) + last])
    return spread


@spelling("iree-operators", aten.scatter.value)
def scatter_a_number(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    return x.scatter(dim, index, x.new_full(index.shape, value))


@spelling("iree-operators", aten.as_strided.default)
def as_strided(
    x: Tensor, sizes: list[int], strides: list[int], offset: int | None = None
) -> Tensor:
    """Gather the elements, if the tensor is all of its storage in order."""
    if x.storage_offset() != 0 or not x.is_contiguous():
        raise NotImplementedError("only for a tensor that is all of its storage")
    places = torch.zeros((), dtype=torch.int64, device=x.device) + (0 if offset is None else offset)
    for size, stride in zip(sizes, strides, strict=True):
        places = places[..., None] + torch.arange(size, device=x.device) * stride
    gathered: Tensor = aten.index(x.flatten(), [places])
    return gathered
