"""Have torch's decompositions of upsampling ignore a factor wherever eager does.

Eager goes by the sizes alone if an axis keeps its size, as 7 does at a factor of 1.125, and in its
nearest mode also if the size doubles. The decompositions always go by the factor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..sizes.capture import decide

Factors = Sequence[float | None]

# Eager treats any image as channels last if its height plus its width is at most this.
_SMALL_IMAGE = 128
# A larger image needs more channels than this to count as channels last.
_FEW_CHANNELS = 3


def linear(
    upsample: Callable[..., Tensor], x: Tensor, sizes: Sequence[int], aligns: bool, factors: Factors
) -> Tensor:
    """Upsample linearly, without the factor of an axis that keeps its size."""
    if not aligns:
        axes = zip(x.shape[2:], factors, strict=False)
        factors = [None if _only_multiplies(size, each, by=[1]) else each for size, each in axes]
    return upsample(x, sizes, aligns, factors)


def nearest(
    indices: Callable[..., object],
    x: Tensor,
    sizes: Sequence[int],
    factors: Factors,
    exact: bool = False,
) -> object:
    """Find the nearest neighbours, without the factor of an axis that keeps or doubles its size."""

    def is_ignored(size: int, factor: float | None) -> bool:
        return _only_multiplies(size, factor, by=[1, 2]) and decide(sum(sizes) <= most_by_sizes(x))

    if not exact:
        axes = zip(x.shape[2:], factors, strict=False)
        factors = [None if is_ignored(size, each) else each for size, each in axes]
    return indices(x, sizes, factors, exact)


def most_by_sizes(x: Tensor) -> int:
    """Return the largest sum of the new sizes at which eager's nearest mode may ignore a factor."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if layout and x.is_contiguous(memory_format=layout) and x.shape[1] > _FEW_CHANNELS:
        return 2**40
    return _SMALL_IMAGE if x.dim() == 4 else 0


def _only_multiplies(size: int, factor: float | None, by: Sequence[int]) -> bool:
    """Return whether the fraction of a factor adds nothing to a size, so that it is one of `by`."""
    if not isinstance(factor, float) or factor.is_integer() or math.floor(factor) not in by:
        return False
    whole = math.floor(factor)
    largest = int(1 / (factor - whole))
    if int(largest * factor) > largest * whole:
        largest -= 1
    # An axis of size 1 gives the same result by any factor.
    return largest > 1 and decide(size <= largest)
