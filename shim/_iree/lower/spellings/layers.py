"""Whole layers that torch has fused into one operator."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..rules import aten, spelling

_PADDING_MASK = 1  # the `mask_type` of a mask with a row for each sample


def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Normalise each channel. A call that updates its statistics has been made functional.

    IREE 3.9 crashes on torch's own decomposition at dynamic sizes.
    """
    axes = list(range(2, x.dim()))
    by_channel = [-1, *[1] * len(axes)]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if use_input_stats or mean is None or variance is None:
        centred = wide - wide.mean(axes, keepdim=True)
        result = centred * torch.rsqrt((centred * centred).mean(axes, keepdim=True) + eps)
    else:
        result = (wide - mean.view(by_channel)) * torch.rsqrt(variance.view(by_channel) + eps)
    if weight is not None:
        result = result * weight.view(by_channel)
    if bias is not None:
        result = result + bias.view(by_channel)
    return result.to(x.dtype)


instance_norm = spelling("iree-operators", aten.instance_norm.default)(_instance_norm)


@spelling("iree-operators", aten._native_batch_norm_legit_no_training.default)
def frozen_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    """Normalise by the running statistics. Torch's early decomposition writes to `mean`."""
    return [_instance_norm(x, weight, bias, mean, variance, False, momentum, eps, False)]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> list[Tensor]:
    """Compute multi-head attention with its projections."""

    def project(x: Tensor, part: int) -> Tensor:
        rows = slice(part * width, (part + 1) * width)
        projected = functional.linear(x, in_weight[rows], in_bias[rows])
        return projected.view(*x.shape[:2], heads, width // heads).transpose(1, 2)

    scores = project(query, 0) @ project(key, 1).transpose(2, 3) / math.sqrt(width // heads)
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    seen = (weights @ project(value, 2)).transpose(1, 2).flatten(2)
    result = functional.linear(seen, out_weight, out_bias)
    if not need_weights:
        return [result]
    return [result, weights.mean(1) if average_attn_weights else weights]


multi_head_attention = spelling("iree-operators", aten._native_multi_head_attention.default)(
    _attend
)


@spelling("iree-operators", aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """Compute a layer of `nn.TransformerEncoder`."""

    def attend(y: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _attend(y, y, y, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = functional.linear(y, up_weight, up_bias)
        active = functional.gelu(hidden) if use_gelu else hidden.relu()
        return functional.linear(active, down_weight, down_bias)

    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
