"""The grouped product of a mixture of experts: each expert multiplies only its own rows."""

from __future__ import annotations

import torch
from iree.compiler import ir
from torch import Tensor
from torch.fx import Node

from ..._calls.graph.nodes import NodeInfo, value_of
from ..._patches import is_in_force
from ..._patches.steps import step
from . import mlir, tensors
from .rules import aten, spelling

# Torch has the operator only for bfloat16, so transformers brings one of its own.
_NAMES = ("aten._grouped_mm", "transformers.grouped_mm_fallback")


@spelling("grouped-products", aten.histc.default)
def histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Count by comparing each element's bin with all bins. Experts count their tokens so."""
    if type(min) not in (int, float) or type(max) not in (int, float) or not min < max:
        raise NotImplementedError("the range depends on the data")
    is_small_integer = not x.is_floating_point() and -(2**23) < min < max < 2**23
    if not (x.dtype is torch.float32 or is_small_integer):
        raise NotImplementedError("float32 may put a value into another bin")
    values = x.flatten().float()
    places = ((values - min) * bins / (max - min)).clamp(0, bins - 1).long()
    is_counted = (values >= min).logical_and(values <= max)
    is_in_bin = (places == torch.arange(bins, device=x.device)[:, None]).logical_and(is_counted)
    return is_in_bin.int().sum(1).to(x.dtype)


def is_grouped_product(node: Node) -> bool:
    """Return whether `expand` takes this call: rows, a stack of matrices and offsets alone."""
    if str(node.target).removesuffix(".default") not in _NAMES:
        return False
    given = [value_of(x) for x in NodeInfo(node).arguments.values() if x is not None]
    ranks = [each.dim() if torch.is_tensor(each) else None for each in given]
    return is_in_force("grouped-products") and ranks == [2, 3, 1] and type(len(given[1])) is int


@step("grouped-products")
def expand(function: ir.Operation) -> None:
    """Replace each grouped product by one product for each expert."""
    for operation in mlir.operations_in(function, "torch.operator"):
        if mlir.operator_of(operation) in _NAMES:
            mlir.replace(operation, _by_expert)


def _by_expert(product: ir.Operation) -> ir.Value:
    """Multiply in float32 or wider. A row beyond the last offset has no expert, and gives 0."""
    rows, weights, offsets, *_ = product.operands
    count, depth, width = mlir.shape_of(weights)
    assert count
    assert width
    dtype = mlir.dtype_of(rows)
    wide = "f32" if dtype in ("f16", "bf16") else dtype
    rows = mlir.awaited(tensors.cast(rows, wide))
    offsets = mlir.awaited(offsets)
    start = mlir.integer(0)
    total = mlir.create("torch.aten.size.int", "!torch.int", rows, start)
    shape = [mlir.shape_of(rows)[0], width]
    result = tensors.aten("new_zeros", shape, rows, [total, width], None, None, None, None)
    # The host reads all offsets ahead of the first product, so that no read waits for a product.
    scalars = [tensors.aten("select.int", [], offsets, 0, expert) for expert in range(count)]
    ends = [mlir.create("torch.aten.Int.Tensor", "!torch.int", each) for each in scalars]
    for expert, given_end in enumerate(ends):
        end = mlir.create("torch.prim.max.int", "!torch.int", start, given_end)
        end = mlir.create("torch.prim.min.int", "!torch.int", total, end)
        own = mlir.awaited(tensors.aten("slice.Tensor", [None, depth], rows, 0, start, end, 1))
        weight = tensors.cast(tensors.aten("select.int", [depth, width], weights, 0, expert), wide)
        part = mlir.awaited(tensors.aten("mm", [None, width], own, weight))
        result = tensors.aten("slice_scatter", None, result, part, 0, start, end, 1)
        start = end
    return tensors.cast(result, dtype)
