"""Compute in a wider dtype where IREE would misread a narrow one, or accumulate in it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ... import _compat
from ..._graph.editing import Before, aten, replace, value_of
from ..._patches import mends

_FROM_BYTES = {torch.uint8: torch.int32}
_FROM_HALVES = {torch.float16: torch.float32, torch.bfloat16: torch.float32}

# These move or combine bits, whatever they stand for. So do views.
_BLIND_TO_SIGN = frozenset(
    """cat stack clone copy index index_put index_select gather scatter embedding flip repeat
    select_scatter slice_scatter _unsafe_view view_copy lift_fresh_copy empty empty_like zeros
    bitwise_and bitwise_or bitwise_xor bitwise_not""".split()  # noqa: SIM905
)
_CASTS = ("to", "type_as")  # views, to torch, since they may return their input
_REDUCTIONS = frozenset(
    """sum nansum mean prod cumsum cumprod var std var_mean std_mean norm linalg_vector_norm
    linalg_norm softmax _softmax _safe_softmax log_softmax _log_softmax logsumexp layer_norm
    native_layer_norm rms_norm _fused_rms_norm group_norm native_group_norm instance_norm
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d""".split()  # noqa: SIM905
)
_PRODUCTS = ("linear", "matmul", "mv", "dot")


def respell(node: Node) -> None:
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return
    name = _compat.name_of_function(node.target)
    only_moves = name in _BLIND_TO_SIGN or (_compat.target_of(node).is_view and name not in _CASTS)
    wider = _FROM_BYTES if mends("unsigned-bytes") and not only_moves else {}
    if (name in _REDUCTIONS and mends("half-reductions")) or (
        name in _PRODUCTS and mends("half-products")
    ):
        wider = wider | _FROM_HALVES
    results = pytree.tree_leaves(value_of(node))
    values = [*results, *map(value_of, node.all_input_nodes)]
    is_narrow = any(torch.is_tensor(each) and each.dtype in wider for each in values)
    if is_narrow and results and all(map(torch.is_tensor, results)):
        _widen(node, wider)


def _widen(node: Node, wider: dict[torch.dtype, torch.dtype]) -> None:
    emit = Before(node)

    def widened(argument: Any) -> Any:
        if isinstance(argument, torch.dtype):
            return wider.get(argument, argument)
        dtype = getattr(value_of(argument), "dtype", None)
        if dtype not in wider:
            return argument
        wide = emit.cast(argument, wider[dtype])
        return emit(aten.bitwise_and.Scalar, wide, 0xFF) if dtype == torch.uint8 else wide

    args, kwargs = pytree.tree_map(widened, (node.args, dict(node.kwargs)))
    wide, traced = emit(node.target, *args, **kwargs), value_of(node)
    if torch.is_tensor(traced):
        replace(node, emit.cast(wide, traced.dtype))
    else:
        parts = (emit(operator.getitem, wide, place) for place in range(len(traced)))
        replace(node, *map(emit.cast, parts, (each.dtype for each in traced)))
