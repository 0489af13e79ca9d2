"""Spell attention as two products and a softmax, which IREE compiles for every target."""

from __future__ import annotations

import math

from iree.compiler import ir

from ..lower.mlir import awaited, constant_of, dtype_of, is_tensor, name_of, shape_of
from ..lower.tensors import aten, cast

OPERATIONS = ("torch.aten.scaled_dot_product_attention",)


def as_products(attention: ir.Operation) -> ir.Value | None:
    """Compute attention in float32 or wider. Lowering has made any mask one of floats."""
    query, key, value, mask, dropout, is_causal, scale, *_ = attention.operands
    *batch, rows, width = shape_of(query)
    factor = constant_of(scale)
    has_computed_scale = factor is None and str(scale.type) != "!torch.none"
    if constant_of(dropout) != 0 or has_computed_scale or not (batch and width):
        return None
    dtype = dtype_of(query)
    wide = "f64" if dtype == "f64" else "f32"
    query = aten("mul.Scalar", None, cast(query, wide), width**-0.5 if factor is None else factor)
    key, value = (_for_each_head(cast(each, wide), batch[-1]) for each in (key, value))
    columns = shape_of(key)[-2]
    key = aten("transpose.int", [*shape_of(key)[:-2], width, columns], key, -2, -1)
    scores = aten("matmul", [*batch, rows, columns], query, key)
    if constant_of(is_causal):
        hidden = aten("full_like", None, scores, -math.inf, None, None, None, None, None)
        seen = aten("tril", None, scores, 0)  # so that a NaN in a later key stays hidden
        scores = aten("add.Tensor", None, seen, aten("triu", None, hidden, 1), 1)
    if is_tensor(mask):
        scores = aten("add.Tensor", None, scores, _computed_once(mask, wide), 1)
    return cast(_weighted_mean(value, scores), dtype)


def _weighted_mean(value: ir.Value, scores: ir.Value) -> ir.Value:
    """Multiply by a softmax of the scores. Dividing last is a fifth quicker than IREE's own."""
    by_row = [*shape_of(scores)[:-1], 1]
    # Up to IREE 3.12, the maximum of negative numbers may come out as 0.
    lowest = aten("amin", by_row, aten("neg", None, scores), [-1], True)
    weights = aten("exp", None, aten("add.Tensor", None, scores, lowest, 1))
    total = aten("sum.dim_IntList", by_row, weights, [-1], True, None)
    weighted = aten("matmul", [*by_row[:-1], shape_of(value)[-1]], weights, value)
    return aten("div.Tensor", None, weighted, total)


def _computed_once(mask: ir.Value, dtype: str) -> ir.Value:
    """Return a mask as it was before it was expanded, behind a barrier.

    IREE would otherwise compute it within each product, and then fail to tile that.
    """
    is_expanded = name_of(mask) == "torch.aten.expand"
    return awaited(cast(mask.owner.operands[0] if is_expanded else mask, dtype))


def _for_each_head(tensor: ir.Value, heads: int | None) -> ir.Value:
    """Repeat a key or a value for each of the grouped queries that share it."""
    *batch, own, length, width = shape_of(tensor)
    if not (own and heads and own < heads):
        return tensor
    repeated = [*batch, heads, length, width]
    return aten("repeat_interleave.self_int", repeated, tensor, heads // own, len(batch), None)
