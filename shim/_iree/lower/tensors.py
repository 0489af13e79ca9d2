"""Add calls of torch's operators to an MLIR function, and work out the types of their results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from iree.compiler import ir

from . import mlir
from .mlir import Shape, dtype_of, shape_of

Size: TypeAlias = "int | ir.Value"

_DTYPE_CODES = {"f16": 5, "f32": 6, "f64": 7, "bf16": 15}  # as in torch's `ScalarType`


def aten(name: str, shape: Shape | None, *arguments: object, dtype: str = "") -> ir.Value:
    """Call an operator. By default the result has the shape and dtype of its first operand."""
    operands = list(map(_operand, arguments))
    shape = shape_of(operands[0]) if shape is None else shape
    sizes = ",".join("?" if each is None else str(each) for each in shape)
    result = f"!torch.vtensor<[{sizes}],{dtype or dtype_of(operands[0])}>"
    return mlir.create(f"torch.aten.{name}", result, *operands)


def size(tensor: ir.Value, axis: int) -> Size:
    static = shape_of(tensor)[axis]
    if static is not None:
        return static
    return mlir.create("torch.aten.size.int", "!torch.int", tensor, mlir.integer(axis))


def shifted_quotient(dividend: Size, shift: int, divisor: int) -> Size:
    """Compute `(dividend + shift) // divisor`."""
    if isinstance(dividend, int):
        return (dividend + shift) // divisor
    total = mlir.create("torch.aten.add.int", "!torch.int", dividend, mlir.integer(shift))
    return mlir.create("torch.aten.floordiv.int", "!torch.int", total, mlir.integer(divisor))


def cast(tensor: ir.Value, dtype: str) -> ir.Value:
    if dtype_of(tensor) == dtype:
        return tensor
    return aten("to.dtype", None, tensor, _DTYPE_CODES[dtype], False, False, None, dtype=dtype)


def zeros(sizes: Sequence[Size]) -> ir.Value:
    options = _DTYPE_CODES["f32"], None, None, None
    return aten("zeros", _static(sizes), list(sizes), *options, dtype="f32")


def view(tensor: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    return aten("view", _static(sizes), tensor, list(sizes))


def permute(tensor: ir.Value, order: Sequence[int]) -> ir.Value:
    return aten("permute", [shape_of(tensor)[axis] for axis in order], tensor, list(order))


def flatten(tensor: ir.Value, first: int, last: int) -> ir.Value:
    shape = shape_of(tensor)
    merged = shape[first : last + 1]
    total = None if None in merged else math.prod(each or 0 for each in merged)
    return aten(
        "flatten.using_ints", [*shape[:first], total, *shape[last + 1 :]], tensor, first, last
    )


def narrow(tensor: ir.Value, axis: int, start: int, end: Size) -> ir.Value:
    shape = shape_of(tensor)
    shape[axis] = end - start if isinstance(end, int) else None
    return aten("slice.Tensor", shape, tensor, axis, start, end, 1)


def pad(tensor: ir.Value, amounts: Sequence[tuple[int, int]], value: float = 0.0) -> ir.Value:
    """Pad the last axes, each by so much before it and after it."""
    shape = shape_of(tensor)
    for axis, amount in enumerate(amounts, len(shape) - len(amounts)):
        length = shape[axis]
        shape[axis] = None if length is None else length + sum(amount)
    flat = [each for amount in reversed(amounts) for each in amount]
    return aten("constant_pad_nd", shape, tensor, flat, value) if any(flat) else tensor


def tiled(matrix: ir.Value, height: int) -> ir.Value:
    """Lay a matrix out as `[tile, column, row in the tile, 1]`, as `linalg.mmt4d` takes it."""
    count = shifted_quotient(size(matrix, 0), height - 1, height)
    if isinstance(count, int):
        rows: Size = count * height
    else:
        rows = mlir.create("torch.aten.mul.int", "!torch.int", count, mlir.integer(height))
    known = shape_of(matrix)[0]
    padded = pad(matrix, [(0, height - 1 if known is None else -known % height), (0, 0)])
    columns = size(matrix, 1)
    tiles = view(narrow(padded, 0, 0, rows), [count, height, columns])
    return view(permute(tiles, [0, 2, 1]), [count, columns, height, 1])


def elementwise(indices: Sequence[str], rank: int | None = None) -> str:
    """Return the head of a kernel that reads its one input at these indices of `d0, d1, ...`."""
    rank = len(indices) if rank is None else rank
    loops = ", ".join(f"d{at}" for at in range(rank))
    maps = f"[affine_map<({loops}) -> ({', '.join(indices)})>, affine_map<({loops}) -> ({loops})>]"
    kinds = ", ".join(['"parallel"'] * rank)
    return f"generic {{indexing_maps = {maps}, iterator_types = [{kinds}]}}"


def linalg(head: str, inputs: Sequence[ir.Value], like: ir.Value, body: str = "") -> ir.Value:
    """Add an operation of linalg, from its text. That dialect's Python bindings need PyYAML."""
    operands = [
        mlir.create("torch_c.to_builtin_tensor", mlir.builtin_type(each), each)
        for each in (*inputs, like)
    ]
    names = [f"%{at}" for at in range(len(operands))]
    types = [str(each.type) for each in operands]
    parsed = ir.Module.parse(f"""
        func.func @holder({", ".join(map("{}: {}".format, names, types))}) {{
            %result = linalg.{head} ins({", ".join(names[:-1])} : {", ".join(types[:-1])})
                outs({names[-1]} : {types[-1]}) {body} -> {types[-1]}
            return
        }}""")
    operation = parsed.body.operations[0].regions[0].blocks[0].operations[0].clone()
    for at, each in enumerate(operands):
        operation.operands[at] = each
    return mlir.create("torch_c.from_builtin_tensor", like.type, operation.result)


def _static(sizes: Sequence[Size]) -> Shape:
    return [each if isinstance(each, int) else None for each in sizes]


def _operand(value: object) -> ir.Value:
    match value:
        case None:
            return mlir.create("torch.constant.none", "!torch.none")
        case bool():
            return mlir.constant("torch.constant.bool", "!torch.bool", str(value).lower())
        case int():
            return mlir.integer(value)
        case float():
            number = ir.FloatAttr.get(ir.F64Type.get(), value)
            return mlir.constant("torch.constant.float", "!torch.float", str(number))
        case list():
            items = map(_operand, value)
            return mlir.create("torch.prim.ListConstruct", "!torch.list<int>", *items)
    return value
