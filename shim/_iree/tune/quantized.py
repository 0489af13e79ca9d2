"""Keep weights of int8 in that form, and convert them inside their product."""

from __future__ import annotations

from typing import NamedTuple

from iree.compiler import ir

from ..lower import tensors
from ..lower.mlir import awaited, constant_of, dtype_of, is_tensor, name_of, shape_of
from ..lower.tensors import aten, cast, flatten, narrow, permute, size, tiled, view

OPERATIONS = ("torch.aten.mm", "torch.aten.matmul", "torch.aten.linear")
_CASTS = (
    *("torch.aten._to_copy", "torch.aten.to.dtype", "torch.aten.type_as"),
    "torch.prims.convert_element_type",
)
_FLOATS = ("f16", "bf16", "f32")
# The rows in one tile: of IREE's microkernel for floats, and of the loop that converts.
_FLOAT_ROWS = 8
_CONVERTING_ROWS = 4


class _Weight(NamedTuple):
    """A matrix of int8. Each of its rows is cut into equal groups, with a scale for each."""

    values: ir.Value
    scales: ir.Value | None = None

    @property
    def groups(self) -> int:
        return 1 if self.scales is None else shape_of(self.scales)[1] or 1


def converted_inside(product: ir.Operation, lanes: int) -> ir.Value | None:
    """Multiply by a quantized weight, on a CPU whose vectors hold `lanes` floats."""
    x, operand, *bias = product.operands
    *batch, depth = shape_of(x)
    if not (batch and depth and dtype_of(x) in _FLOATS) or 0 in batch:
        return None
    weight = _weight_behind(operand, is_transposed=product.name != "torch.aten.linear")
    if weight is None:
        return None
    rows = cast(flatten(x, 0, len(batch) - 1), "f32")
    # A sum for each group and each of many rows would take more memory than the weight as floats.
    is_small = weight.groups == 1 or size(rows, 0) == 1
    tiles = (_summed_by_group if is_small else _through_floats)(rows, weight, lanes)
    result = flatten(flatten(permute(tiles, [0, 2, 1, 3]), 2, 3), 0, 1)
    columns = size(weight.values, 0)
    result = narrow(narrow(result, 0, 0, size(rows, 0)), 1, 0, columns)
    result = view(result, [*(size(x, at) for at in range(len(batch))), columns])
    if bias and is_tensor(bias[0]):
        result = aten("add.Tensor", None, result, cast(bias[0], "f32"), 1)
    return cast(result, dtype_of(x))


def _summed_by_group(rows: ir.Value, weight: _Weight, lanes: int) -> ir.Value:
    """Multiply by the integers of each group, and then scale and add up those products."""
    height = 1 if size(rows, 0) == 1 else _CONVERTING_ROWS
    width = 2 * lanes
    left = awaited(_by_group(tiled(rows, height), weight.groups))
    right = _by_group(tiled(weight.values, width), weight.groups)
    shape = [size(left, 1), size(right, 1), height, width]
    total = tensors.zeros([weight.groups, *shape])
    sums = awaited(tensors.linalg("batch_mmt4d", [left, awaited(right)], total))
    if weight.scales is not None:
        scales = permute(tiled(cast(weight.scales, "f32"), width), [1, 0, 3, 2])
        sums = aten("mul.Tensor", None, sums, view(scales, [weight.groups, 1, shape[1], 1, width]))
    return aten("sum.dim_IntList", shape_of(sums)[1:], sums, [0], False, None)


def _through_floats(rows: ir.Value, weight: _Weight, lanes: int) -> ir.Value:
    """Scale the weight for this call alone, straight into the tiles of IREE's microkernel."""
    assert weight.scales is not None
    values = tiled(weight.values, lanes)
    count, depth = size(values, 0), size(values, 1)
    length = tensors.shifted_quotient(depth, 0, weight.groups)
    # Without the barrier IREE would convert a small weight once, and keep the floats.
    values = awaited(view(values, [count, weight.groups, length, lanes]))
    scales = view(tiled(cast(weight.scales, "f32"), lanes), [count, weight.groups, 1, lanes])
    right = view(aten("mul.Tensor", None, cast(values, "f32"), scales), [count, depth, lanes, 1])
    left = awaited(tiled(rows, _FLOAT_ROWS))
    total = tensors.zeros([size(left, 0), count, _FLOAT_ROWS, lanes])
    return awaited(tensors.linalg("mmt4d", [left, right], total))


def _by_group(tiles: ir.Value, groups: int) -> ir.Value:
    """Cut tiles along their depth, and make the groups their first axis."""
    length = tensors.shifted_quotient(size(tiles, 1), 0, groups)
    parts = view(tiles, [size(tiles, 0), groups, length, size(tiles, 2), 1])
    return permute(parts, [1, 0, 2, 3, 4])


def _weight_behind(value: ir.Value, is_transposed: bool) -> _Weight | None:
    """Trace an operand back to its integers, through casts, transposes and one scaling."""
    shape = shape_of(value)
    if len(shape) != 2 or not all(shape):
        return None
    if dtype_of(value) == "si8":
        return _Weight(permute(value, [1, 0]) if is_transposed else value)
    if dtype_of(value) not in _FLOATS:
        return None
    name = name_of(value)
    if name in _CASTS:
        return _weight_behind(value.owner.operands[0], is_transposed)
    if _swaps_axes(value):
        return _weight_behind(value.owner.operands[0], not is_transposed)
    if name == "torch.aten.mul.Tensor":
        matrix, scales = value.owner.operands
        return _scaled(matrix, scales, is_transposed)
    if name == "torch.torchao.dequantize_affine" and not is_transposed:
        return _affine(*value.owner.operands)
    return None


def _swaps_axes(matrix: ir.Value) -> bool:
    name = name_of(matrix).removeprefix("torch.aten.")
    if name == "permute":
        return constant_of(matrix.owner.operands[1].owner.operands[0]) in (1, -1)
    if name == "transpose.int":
        one, other = map(constant_of, matrix.owner.operands[1:])
        return one is not None and other is not None and one % 2 != other % 2
    return name in ("t", "numpy_T")


def _scaled(matrix: ir.Value, scales: ir.Value, is_transposed: bool) -> _Weight | None:
    """Read `matrix * scales`, if it has one scale for each column of the product."""
    weight = _weight_behind(matrix, is_transposed) if is_tensor(scales) else None
    if weight is None or weight.scales is not None or dtype_of(scales) not in _FLOATS:
        return None
    columns = size(weight.values, 0)
    fitting = ([columns], [1, columns]) if is_transposed else ([columns, 1],)
    if shape_of(scales) not in fitting:
        return None
    return _Weight(weight.values, view(scales, [columns, 1]))


def _affine(
    values: ir.Value, block: ir.Value, scales: ir.Value, zeros: ir.Value, *options: ir.Value
) -> _Weight | None:
    """Read torchao's weight of under 8 bits, which leaves room to subtract its zero points."""
    _, least, most = map(constant_of, options[:3])
    height, length = map(constant_of, block.owner.operands)
    columns, depth = shape_of(values)
    if not (height == 1 and length and columns and depth and dtype_of(values) == "si8"):
        return None
    groups = depth // int(length)
    if is_tensor(zeros):
        if least is None or most is None or most - least > 127 or dtype_of(zeros) != "si8":
            return None
        grouped = view(values, [columns, groups, int(length)])
        centred = aten("sub.Tensor", None, grouped, view(zeros, [columns, groups, 1]), 1)
        values = view(centred, [columns, depth])
    return _Weight(values, view(scales, [columns, groups]))
