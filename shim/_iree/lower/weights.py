"""Weights that turbine or IREE cannot take as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from iree.compiler import ir
from torch.fx import Node

from ..._calls.graph.editing import Emitter, Replacement
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._patches import is_in_force
from .rules import aten, rule

_MOST_INLINED = 256  # bytes of a constant that IREE copies into a kernel
_INTS = {1: torch.int8, 2: torch.int16}


@rule("weight-norm", aten._weight_norm.default, aten._weight_norm_interface.default)
def weight_norm(emit: Emitter, node: Node) -> Replacement:
    """Compute a weight from its direction and its length."""
    arguments = NodeInfo(node).arguments
    traced = value_of(arguments["v"])
    wide = torch.promote_types(traced.dtype, torch.float32)
    direction = emit.cast(arguments["v"], wide)
    # To this operator, -1 means that no axis is kept.
    kept = None if arguments["dim"] == -1 else arguments["dim"] % traced.dim()
    axes = [axis for axis in range(traced.dim()) if axis != kept]
    squares = emit(aten.mul.Tensor, direction, direction)
    if axes:
        squares = emit(aten.sum.dim_IntList, squares, axes, True)
    norm = emit(aten.sqrt.default, squares)
    factor = emit(aten.div.Tensor, emit.cast(arguments["g"], wide), norm)
    weight = emit.cast(emit(aten.mul.Tensor, direction, factor), traced.dtype)
    return weight if node.target is aten._weight_norm.default else [weight, norm]


class _Bits(torch.Tensor):
    """Gives numpy its bits, flat. Turbine takes the shape and the dtype from the tensor."""

    def __array__(self, *args: object, **kwargs: object) -> Any:
        flat = self.as_subclass(torch.Tensor).reshape(-1)
        return flat.view(_INTS.get(flat.element_size(), flat.dtype)).numpy().copy()


def is_small_bfloat16(tensor: torch.Tensor) -> bool:
    """Return whether IREE would copy a weight into a kernel, and fail to upcast it there."""
    return tensor.dtype == torch.bfloat16 and 0 < tensor.nbytes <= _MOST_INLINED


def create_global(
    create: Callable[..., Any], self: object, name: str, t: torch.Tensor, **options: object
) -> object:
    """Make a global of a weight. A narrow float or a single element is handed over as bits."""
    is_unknown_to_numpy = (
        t.is_floating_point() and t.element_size() <= 2 and t.dtype != torch.float16
    )
    is_scalar = t.numel() == 1 and t.dtype != torch.bool and is_in_force("scalar-state")
    if not (is_scalar or (is_unknown_to_numpy and is_in_force("bfloat16-weights"))):
        return create(self, name, t, **options)
    bits = t.detach().as_subclass(_Bits)
    vars(bits).update(vars(t))  # keep turbine's marks of a device and an external name
    created = create(self, name, bits, **options)
    _, operation, tensor_type = created
    is_spelt_out = is_scalar or is_small_bfloat16(t)
    if is_spelt_out and str(operation.attributes["initial_value"]).startswith("dense_resource"):
        text = f'dense<"0x{bits.cpu().__array__().tobytes().hex()}"> : {tensor_type}'
        operation.attributes["initial_value"] = ir.Attribute.parse(text, operation.context)
    return created
