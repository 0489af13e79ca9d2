"""Convert weights of int8 inside their product with one row, so that no float copy is made."""

from __future__ import annotations

from iree.compiler import ir

from ..lower.mlir import awaited, dtype_of, shape_of
from ..lower.tensors import linalg, view, zeros

OPERATIONS = ("torch.aten.mm", "torch.aten.matmul")
_CASTS = ("torch.aten._to_copy", "torch.aten.to.dtype", "torch.prims.convert_element_type")
_HEAD = """generic {
    indexing_maps = [
        affine_map<(n, k) -> (k)>, affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>
    ],
    iterator_types = ["parallel", "reduction"]
}"""
_BODY = """{
^bb0(%x: f32, %quantized: i8, %sum: f32):
    %weight = arith.sitofp %quantized : i8 to f32
    %product = arith.mulf %x, %weight : f32
    %total = arith.addf %sum, %product : f32
    linalg.yield %total : f32
}"""


def converted_inside(product: ir.Operation) -> ir.Value | None:
    """Rewrite `row @ weight.t().float()`, as torchao spells a linear layer with int8 weights."""
    row, operand = product.operands
    weight = _input_of(_input_of(operand, *_CASTS), "torch.aten.t")
    if weight is None or (dtype_of(weight), dtype_of(row)) != ("si8", "f32"):
        return None
    columns, depth = shape_of(weight)
    if not (columns and depth) or shape_of(row) != [1, depth]:
        return None
    result = linalg(_HEAD, [awaited(view(row, [depth])), weight], zeros([columns]), _BODY)
    return view(awaited(result), [1, columns])


def _input_of(value: ir.Value | None, *names: str) -> ir.Value | None:
    """Return the first operand of the operation that makes a value, if it is one of these."""
    maker = getattr(value, "owner", None)
    return maker.operands[0] if maker is not None and getattr(maker, "name", "") in names else None
