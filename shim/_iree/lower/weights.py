"""Weights that turbine or IREE cannot take as they are."""

from __future__ import annotations

from typing import Any

import torch
from iree.compiler import ir
from torch.fx import Node

from ..._compat import Original, arguments_of
from ..._graph.editing import Before, aten, replace, value_of
from ..._patches import mends

_INTS = {1: torch.int8, 2: torch.int16}


def respell_norm(node: Node) -> None:
    if node.target not in (aten._weight_norm.default, aten._weight_norm_interface.default):
        return
    emit, call, traced = Before(node), arguments_of(node), value_of(node)
    dtype, rank = value_of(call["v"]).dtype, value_of(call["v"]).dim()
    v, g = (emit.cast(call[name], torch.promote_types(dtype, torch.float32)) for name in "vg")
    kept = None if call["dim"] == -1 else call["dim"] % rank  # to torch, -1 is no axis
    squares = emit(aten.mul.Tensor, v, v)
    if axes := [axis for axis in range(rank) if axis != kept]:
        squares = emit(aten.sum.dim_IntList, squares, axes, True)
    norm = emit(aten.sqrt.default, squares)
    weight = emit.cast(emit(aten.mul.Tensor, v, emit(aten.div.Tensor, g, norm)), dtype)
    replace(node, weight, *([] if torch.is_tensor(traced) else [norm]))


class _Bits(torch.Tensor):
    """Gives numpy its bits, flat. Turbine takes the shape and the dtype from the tensor."""

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        flat = self.as_subclass(torch.Tensor).reshape(-1)
        return flat.view(_INTS.get(flat.element_size(), flat.dtype)).numpy().copy()


def create_global(create: Original, self: Any, name: str, t: torch.Tensor, **options: Any) -> Any:
    is_alien = t.is_floating_point() and t.element_size() <= 2 and t.dtype != torch.float16
    is_scalar = t.numel() == 1 and t.dtype != torch.bool and mends("scalar-state")
    if not (is_scalar or (is_alien and mends("bfloat16-weights"))):
        return create(self, name, t, **options)
    bits = t.detach().as_subclass(_Bits)
    vars(bits).update(vars(t))  # turbine's marks
    _, operation, tensor_type = created = create(self, name, bits, **options)
    if is_scalar and str(operation.attributes["initial_value"]).startswith("dense_resource"):
        text = f'dense<"0x{bits.cpu().__array__().tobytes().hex()}"> : {tensor_type}'
        operation.attributes["initial_value"] = ir.Attribute.parse(text, operation.context)
    return created
