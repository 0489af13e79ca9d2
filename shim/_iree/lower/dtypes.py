"""Compute in the dtypes that eager does, where IREE would misread one or accumulate in it."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._calls.graph.editing import Emitter, Replacement
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.graph.programs import Graphs
from ..._patches.steps import step
from .rules import aten, overloads_of, rule

_FROM_BYTES = {torch.uint8: torch.int32}
_FROM_HALVES = {torch.float16: torch.float32, torch.bfloat16: torch.float32}

# These only move or combine bits, so it does not matter that IREE takes bytes as signed.
_MOVE_BITS = overloads_of(
    """cat stack clone copy flip repeat select_scatter slice_scatter _unsafe_view view_copy
    lift_fresh_copy empty empty_like zeros bitwise_and bitwise_or bitwise_xor bitwise_not"""
)
# Indexing only moves bits too, and must not have a mask of bytes upcast into indices.
_INDEXING = overloads_of("index index_put index_select gather scatter embedding")
# Torch counts these as views, since they may return their input.
_CASTS = overloads_of("to type_as")
_ORDER_OR_ADD = overloads_of(
    """amax amin aminmax max min maximum minimum clamp clamp_min clamp_max scatter_add
    scatter_reduce sort argsort"""
)
_COMPARE_WITH_A_NUMBER = [x.Scalar for x in (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne)]
_TAKE_A_WIDE_NUMBER = overloads_of("mul div true_divide floor_divide addcdiv addcmul leaky_relu")
_COUNT_IN_DOUBLES = overloads_of("arange linspace logspace")
_REDUCTIONS = overloads_of(
    """sum nansum mean prod cumsum cumprod var std var_mean std_mean norm linalg_vector_norm
    linalg_norm softmax _softmax _safe_softmax log_softmax _log_softmax logsumexp layer_norm
    native_layer_norm rms_norm _fused_rms_norm group_norm native_group_norm instance_norm
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d"""
)


@rule("unsigned-bytes")
def unsigned_bytes(emit: Emitter, node: Node) -> Replacement | None:
    """Compute with `uint8` in int32, unless the operator only moves its bits."""
    is_view = NodeInfo(node).is_view and node.target not in _CASTS
    keeps_bytes = getattr(value_of(node), "dtype", None) == torch.uint8
    if is_view or node.target in _INDEXING or (node.target in _MOVE_BITS and keeps_bytes):
        return None
    return _upcast(emit, node, _FROM_BYTES)


@rule("iree-operators", *_ORDER_OR_ADD, aten.add.Tensor, aten.add.Scalar)
def bools(emit: Emitter, node: Node) -> Replacement | None:
    """Order and add bools as int32. IREE takes `True` for -1, and adds bools without a carry."""
    takes_bools = getattr(value_of(node.args[0]), "dtype", None) == torch.bool
    return _upcast(emit, node, {torch.bool: torch.int32}) if takes_bools else None


@rule("iree-operators", aten.index_put.default)
def accumulated_bools(emit: Emitter, node: Node) -> Node | None:
    """Accumulate bools as int32. IREE adds them without a carry, so that two cancel."""
    x, indices, values, accumulates = NodeInfo(node).arguments.values()
    if not (accumulates and value_of(node).dtype is torch.bool):
        return None
    x, values = (emit.cast(each, torch.int32) for each in (x, values))
    return emit(aten.ne.Scalar, emit(aten.index_put.default, x, indices, values, True), 0)


@rule("awkward-values", *_COMPARE_WITH_A_NUMBER)
def compare_in_one_dtype(emit: Emitter, node: Node) -> Node | None:
    """Compare a tensor with a number of its own kind. IREE misreads a constant of another."""
    tensor, number = node.args
    if not (isinstance(tensor, Node) and isinstance(number, int | float)):
        return None
    dtype = torch.result_type(value_of(tensor), number)
    alike = float(number) if dtype.is_floating_point else number
    if dtype == value_of(tensor).dtype and type(alike) is type(number):
        return None
    return emit(NodeInfo(node).target, emit.cast(tensor, dtype), alike)


@rule("iree-operators", *overloads_of("arange"))
def range_of_floats(emit: Emitter, node: Node) -> Node | None:
    """Count in integers. IREE would compute a dynamic length in floats, and then lose track."""
    result = value_of(node)
    is_whole = all(isinstance(value_of(each), int | torch.SymInt) for each in node.args)
    if not (result.is_floating_point() and is_whole and node.all_input_nodes):
        return None
    options = {**node.kwargs, "dtype": torch.int64}
    return emit.cast(emit(NodeInfo(node).target, *node.args, **options), result.dtype)


@rule("half-reductions", *_REDUCTIONS)
def half_reductions(emit: Emitter, node: Node) -> Replacement | None:
    """Compute a reduction or a norm of float16 or bfloat16 in float32."""
    return _upcast(emit, node, _FROM_HALVES)


@rule("half-products", *overloads_of("linear matmul mv dot"))
def half_products(emit: Emitter, node: Node) -> Replacement | None:
    """Compute a product of float16 or bfloat16 in float32."""
    return _upcast(emit, node, _FROM_HALVES)


@rule("size-operands", *_TAKE_A_WIDE_NUMBER)
def half_by_a_number(emit: Emitter, node: Node) -> Replacement | None:
    """Compute with halves in float32, as eager does, if a half may be unable to hold a number."""
    numbers = map(value_of, (*node.args, *node.kwargs.values()))
    return _upcast(emit, node, _FROM_HALVES) if any(map(_may_exceed_a_half, numbers)) else None


def _may_exceed_a_half(number: object) -> bool:
    if isinstance(number, int | float):
        limits = torch.finfo(torch.float16)
        return number != 0 and not limits.tiny <= abs(number) <= limits.max
    return isinstance(number, torch.SymInt | torch.SymFloat)


@step("awkward-values")
def round_numbers(program: ExportedProgram) -> None:
    """Round each Python float to the nearest value of the dtype that its operator computes in.

    IREE would round it towards 0, and so make 0 of `int(3 * (1 / 3))`.
    """
    for node in Graphs(program).calls():
        info = NodeInfo(node)
        if not info.gives_tensors:
            continue
        values = pytree.tree_leaves([value_of(x) for x in (node, *node.all_input_nodes)])
        floats = [x.dtype for x in values if torch.is_tensor(x) and x.is_floating_point()]
        if not floats or node.target in _COUNT_IN_DOUBLES:
            continue
        arguments = info.arguments
        for parameter in info.schema.arguments:
            number = arguments[parameter.name]
            # A parameter that is declared as `float`, such as a scale of sizes, stays a double.
            if not isinstance(number, float) or "float" in str(parameter.type):
                continue
            nearest = _nearest(number, floats[0])
            if nearest != number:
                Emitter(node).set_argument(parameter.name, nearest)


def _nearest(number: float, dtype: torch.dtype) -> float:
    """Return the nearest finite value of a dtype, if rounding towards 0 would miss it."""
    rounded = torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    return rounded if abs(number) < abs(rounded) < math.inf else number


def _upcast(
    emit: Emitter, node: Node, wider: Mapping[torch.dtype, torch.dtype]
) -> Replacement | None:
    """Repeat a call in wider dtypes and cast it back. Return None if it has no narrow dtype."""
    results = pytree.tree_leaves(value_of(node))
    values = [*results, *map(value_of, node.all_input_nodes)]
    is_narrow = any(torch.is_tensor(each) and each.dtype in wider for each in values)
    if not (is_narrow and results and all(map(torch.is_tensor, results))):
        return None
    if node.target is torch.ops.prims.convert_element_type.default and _is_safe_cast(node):
        return None

    def upcast(argument: object) -> object:
        if isinstance(argument, bool) and node.target in (aten.add.Tensor, aten.add.Scalar):
            return int(argument)
        if isinstance(argument, torch.dtype):
            return wider.get(argument, argument)
        if not (isinstance(argument, Node) and torch.is_tensor(value_of(argument))):
            return argument
        dtype = value_of(argument).dtype
        if dtype not in wider:
            return argument
        wide = emit.cast(argument, wider[dtype])
        return emit(aten.bitwise_and.Scalar, wide, 0xFF) if dtype == torch.uint8 else wide

    args, kwargs = pytree.tree_map(upcast, (node.args, dict(node.kwargs)))
    wide = emit(NodeInfo(node).target, *args, **kwargs)
    if torch.is_tensor(value_of(node)):
        return emit.cast(wide, results[0].dtype)
    parts = [emit(operator.getitem, wide, place) for place in range(len(results))]
    return [emit.cast(part, like.dtype) for part, like in zip(parts, results, strict=True)]


def _is_safe_cast(node: Node) -> bool:
    """Return whether it is one of the casts that upcasting itself adds."""
    if value_of(node).dtype == torch.uint8:
        return bool(value_of(node.args[0]).dtype == torch.int32)
    readers = [(user.target, user.args[1:]) for user in node.users]
    return readers == [(aten.bitwise_and.Scalar, (0xFF,))]
