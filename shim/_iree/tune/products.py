"""Give a product the form that IREE tiles best, and barriers where fusing would go wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator

from iree.compiler import ir

from ..lower.mlir import awaited, dtype_of, is_tensor, name_of, shape_of
from ..lower.padding import PRODUCTS
from ..lower.tensors import aten, cast, flatten, size, view


def _operations(names: str) -> frozenset[str]:
    return frozenset(f"torch.aten.{name}" for name in names.split())


_SLICES = _operations("slice.Tensor select.int narrow slice_copy.Tensor select_copy.int")
# IREE folds these into the packing of an operand.
_VIEWS = _operations(
    """view _unsafe_view reshape flatten.using_ints unflatten.int unsqueeze squeeze squeeze.dim
    transpose.int permute t mT expand clone contiguous alias detach to.dtype _to_copy type_as"""
) | {"torch.prims.convert_element_type", "torch.tensor_static_info_cast"}
_MOST_INLINED = 128  # the elements of a constant that IREE may copy into a kernel
_MOST_FUSED = 8  # how many operators after a product are looked at


def of_rows(linear: ir.Operation) -> ir.Value | None:
    """Project a batch as one matrix. IREE would make a batched product of it, which is slower."""
    x, weight, bias = linear.operands
    *batch, _ = shape_of(x)
    if len(batch) < 2 or len(shape_of(weight)) != 2 or 0 in shape_of(x):
        return None
    if is_tensor(bias) and len(shape_of(bias)) > 1:
        return None
    rows = flatten(x, 0, len(batch) - 1)
    result = aten("linear", [shape_of(rows)[0], shape_of(weight)[0]], rows, weight, bias)
    return view(result, [*(size(x, at) for at in range(len(batch))), size(weight, 0)])


def between_barriers(product: ir.Operation) -> ir.Value | None:
    """Put a barrier at each operand of a product, and at a result that needs one."""
    operands = [awaited(x) if is_tensor(x) and _must_be_whole(x) else x for x in product.operands]
    result = product.results[0]
    # IREE would pass a vector of dynamic length on with its padding.
    is_padded = [each for each in shape_of(result) if each != 1] == [None]
    hides_result = is_padded or _meets_a_mask(result)
    if operands == list(product.operands) and not hides_result:
        return None
    new = product.clone()
    for at, each in enumerate(operands):
        new.operands[at] = each
    return awaited(new.results[0]) if hides_result else new.results[0]


def in_float32(product: ir.Operation) -> ir.Value | None:
    """Multiply bfloat16 as float32, with each cast in a kernel of its own, as SPIR-V needs."""
    sources = (x for each in product.operands if is_tensor(each) for x in _way_back(each, _VIEWS))
    old = product.results[0]
    if dtype_of(old) not in ("bf16", "f32") or all(dtype_of(each) != "bf16" for each in sources):
        return None
    operands = [awaited(cast(x, "f32")) if is_tensor(x) else x for x in product.operands]
    name = product.name.removeprefix("torch.aten.")
    return cast(awaited(aten(name, shape_of(old), *operands)), dtype_of(old))


def _must_be_whole(operand: ir.Value) -> bool:
    """Return whether an operand has to be in memory, on its own, before it is packed."""
    *views, source = _way_back(operand, _VIEWS | _SLICES)
    shape = shape_of(operand)
    if name_of(source) == "torch.vtensor.literal" or _is_a_global(source):
        # A microkernel cannot read a constant that lies within its own code.
        return math.prod(each or 1 for each in shape) <= _MOST_INLINED
    # Where packing moves nothing, a microkernel reads a slice in place, and ignores its stride.
    is_a_slice = any(name_of(each) in _SLICES for each in views)
    # IREE cannot fuse a softmax over two dynamic axes with its packing.
    return is_a_slice or shape[-2:] == [None, None]


def _meets_a_mask(result: ir.Value) -> bool:
    """Return whether what follows takes bools from elsewhere. IREE would tile those, and cannot."""
    derived = {result}
    level = [result]
    for _ in range(_MOST_FUSED):
        users = [use.owner.operation for each in level for use in each.uses]
        users = [each for each in users if each.name not in PRODUCTS]
        level = [x for each in users for x in each.results if is_tensor(x) and x not in derived]
        derived.update(level)
        others = (x for each in users for x in each.operands if is_tensor(x) and x not in derived)
        masks = (each for other in others for each in _way_back(other, _VIEWS))
        if any(dtype_of(each) == "i1" and not _follows(each, derived) for each in masks):
            return True
    return False


def _follows(mask: ir.Value, values: set[ir.Value]) -> bool:
    """Return whether a mask is computed from one of these values, as `isnan` of them is."""
    return any(each in values for each in getattr(mask.owner, "operands", ()))


def _way_back(value: ir.Value, through: frozenset[str]) -> Iterator[ir.Value]:
    """Yield a value, and each that it is made from by one of these operators."""
    yield value
    while name_of(value) in through:
        value = value.owner.operands[0]
        yield value


def _is_a_global(value: ir.Value) -> bool:
    is_converted = name_of(value) == "torch_c.from_builtin_tensor"
    return is_converted and name_of(value.owner.operands[0]) == "util.global.load"
