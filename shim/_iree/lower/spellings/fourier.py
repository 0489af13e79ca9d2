"""The Fourier transform of a static number of points, as a product with its matrix."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..rules import aten, spelling

_MOST_POINTS = 4096  # the transform is a matrix, which grows with the square of this


@spelling("iree-operators", aten.stft.default)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Transform each frame of a signal, which `torch.stft` has padded already."""
    if x.is_complex() or (window is not None and window.is_complex()) or align_to_window:
        raise NotImplementedError("only for a real signal and a real, centred window")
    length = win_length or n_fft
    left = (n_fft - length) // 2
    window = x.new_ones(length) if window is None else window
    window = functional.pad(window, (left, n_fft - length - left))
    hop = hop_length or n_fft // 4
    starts = torch.arange(1 + (x.shape[-1] - n_fft) // hop, device=x.device) * hop
    frames = x[..., starts[:, None] + torch.arange(n_fft, device=x.device)] * window
    count = n_fft if onesided is False else n_fft // 2 + 1
    parts = _transform(frames, count, n_fft**-0.5 if normalized else 1).transpose(-3, -2)
    return torch.view_as_complex(parts.contiguous()) if return_complex else parts


@spelling("iree-operators", aten._fft_r2c.default)
def rfft(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    """Transform a real signal along one axis.

    `normalization` is 0 for none, 1 for the root of the length, and 2 for the length.
    """
    points = x.shape[dims[0]]
    if len(dims) > 1 or not isinstance(points, int):
        raise NotImplementedError("only along one static axis")
    axis = dims[0] % x.dim()
    count = points // 2 + 1 if onesided else points
    parts = _transform(x.transpose(axis, -1), count, points ** (-normalization / 2))
    return torch.view_as_complex(parts.transpose(axis, -2).contiguous())


@spelling("iree-operators", aten.hann_window.default, aten.hann_window.periodic)
def hann_window(length: int, periodic: bool = True, **options: Any) -> Tensor:
    """Compute the window as a squared sine. Earlier releases of torch have no decomposition."""
    if not isinstance(length, int) or length < 2:
        raise NotImplementedError("only for a static length of 2 or more")
    places = torch.arange(length, device=options.get("device"))
    angles = places.to(options.get("dtype") or torch.get_default_dtype()) * math.pi
    return (angles / (length if periodic else length - 1)).sin() ** 2


def _transform(x: Tensor, count: int, factor: float) -> Tensor:
    """Return the first frequencies along the last axis, with a new axis for their two parts."""
    points = x.shape[-1]
    if points > _MOST_POINTS:
        raise NotImplementedError("too many points")
    turns = torch.arange(points, device=x.device)[:, None] * torch.arange(count, device=x.device)
    angles = (turns % points).to(x.dtype) * (-2 * math.pi / points)
    return torch.stack([x @ angles.cos(), x @ angles.sin()], -1) * factor
