"""The grouped product of a mixture of experts: each expert multiplies only its own rows."""

from __future__ import annotations

import torch
from iree.compiler import ir
from torch import Tensor
from torch.fx import Node

from ..._calls.graph.nodes import NodeInfo, value_of
from ..._patches import is_in_force
from ..._patches.steps import step
from . import mlir
from .rules import aten, spelling

# Torch has the operator only for bfloat16, so transformers brings one of its own.
_NAMES = ("aten._grouped_mm", "transformers.grouped_mm_fallback")
_FLOAT32 = 6  # as in torch's `ScalarType`
_DTYPE_CODES = {"f16": 5, "bf16": 15}


@spelling("grouped-products", aten.histc.default)
def histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Count by comparing each element's bin with all bins. Experts count their tokens so."""
    if type(min) not in (int, float) or type(max) not in (int, float) or not min < max:
        raise NotImplementedError("the range depends on the data")
    values = x.flatten().float()
    places = ((values - min) * bins / (max - min)).clamp(0, bins - 1).long()
    is_counted = (values >= min).logical_and(values <= max)
    is_in_bin = (places == torch.arange(bins, device=x.device)[:, None]).logical_and(is_counted)
    return is_in_bin.int().sum(1).to(x.dtype)


def is_grouped_product(node: Node) -> bool:
    """Whether `expand` takes this call: rows, a stack of matrices, offsets, and nothing else."""
    if str(node.target).removesuffix(".default") not in _NAMES:
        return False
    given = [value_of(x) for x in NodeInfo(node).arguments.values() if x is not None]
    ranks = [each.dim() if torch.is_tensor(each) else None for each in given]
    return is_in_force("grouped-products") and ranks == [2, 3, 1] and type(len(given[1])) is int


@step("grouped-products")
def expand(function: ir.Operation) -> None:
    """Replace each grouped product by one product for each expert."""
    for operation in mlir.operations_in(function, "torch.operator"):
        if str(operation.attributes["name"]).strip('"').removeprefix("torch.") in _NAMES:
            mlir.replace(operation, _by_expert)


def _by_expert(product: ir.Operation) -> ir.Value:
    """Multiply in float32 or wider. A row beyond the last offset has no expert, and gives 0."""
    rows, weights, offsets, *_ = product.operands
    count, depth, width = mlir.shape_of(weights)
    assert count
    dtype = mlir.dtype_of(rows)
    rows = mlir.awaited(_cast(rows, "f32", _FLOAT32) if dtype in _DTYPE_CODES else rows)
    offsets = mlir.awaited(offsets)
    zero, one = mlir.integer(0), mlir.integer(1)
    total = mlir.create("torch.aten.size.int", "!torch.int", rows, zero)
    result = _zeros(rows, total, width)
    start = zero
    for expert in map(mlir.integer, range(count)):
        offset = _call("select.int", [], offsets, zero, expert)
        end = mlir.create("torch.aten.Int.Tensor", "!torch.int", offset)
        end = mlir.create("torch.prim.max.int", "!torch.int", start, end)
        end = mlir.create("torch.prim.min.int", "!torch.int", total, end)
        own = mlir.awaited(_call("slice.Tensor", [None, depth], rows, zero, start, end, one))
        weight = _call("select.int", [depth, width], weights, zero, expert)
        weight = _cast(weight, "f32", _FLOAT32) if dtype in _DTYPE_CODES else weight
        part = mlir.awaited(_call("mm", [None, width], own, weight))
        result = _call("slice_scatter", mlir.shape_of(result), result, part, zero, start, end, one)
        start = end
    return _cast(result, dtype, _DTYPE_CODES[dtype]) if dtype in _DTYPE_CODES else result


def _call(
    name: str, shape: mlir.Shape, first: ir.Value, *rest: ir.Value, dtype: str = ""
) -> ir.Value:
    sizes = ",".join("?" if each is None else str(each) for each in shape)
    result = f"!torch.vtensor<[{sizes}],{dtype or mlir.dtype_of(first)}>"
    return mlir.create(f"torch.aten.{name}", result, first, *rest)


def _cast(tensor: ir.Value, dtype: str, code: int) -> ir.Value:
    no = mlir.constant("torch.constant.bool", "!torch.bool", "false")
    none = mlir.create("torch.constant.none", "!torch.none")
    return _call(
        "to.dtype", mlir.shape_of(tensor), tensor, mlir.integer(code), no, no, none, dtype=dtype
    )


def _zeros(like: ir.Value, rows: ir.Value, width: int | None) -> ir.Value:
    assert width
    sizes = mlir.create("torch.prim.ListConstruct", "!torch.list<int>", rows, mlir.integer(width))
    none = mlir.create("torch.constant.none", "!torch.none")
    return _call("new_zeros", [mlir.shape_of(like)[0], width], like, sizes, *[none] * 4)
