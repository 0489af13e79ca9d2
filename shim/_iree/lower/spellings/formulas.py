"""Elementwise functions, products and reductions, by their formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..rules import aten, spelling


@spelling("iree-operators", aten.log10.default)
def log10(x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@spelling("iree-operators", aten._int_mm.default)
def product_of_bytes(x: Tensor, y: Tensor) -> Tensor:
    return x.int().mm(y.int())


@spelling("negative-maxima", aten.amax.default, aten.max.default)
def negated_minimum(x: Tensor, dim: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """Take a maximum as a negated minimum. IREE may pad an axis with zeros, which would win."""
    if not x.is_floating_point():
        raise NotImplementedError("only floats are affected")
    return -(-x).amin(list(dim or range(x.dim())), keepdim)


@spelling("iree-operators", aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Shift each sum by its own largest term, at the cost of the axis's square."""
    rows = x.transpose(dim, -1)
    places = torch.arange(rows.shape[-1], device=x.device)
    terms = torch.where(places[:, None] >= places, rows[..., None, :], -math.inf)
    return terms.logsumexp(-1).transpose(dim, -1)
