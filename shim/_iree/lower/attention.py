"""Keep attention fused in a form that IREE gets right, and spell it out where there is none."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch.fx import Node

from ..._calls.graph.editing import Emitter, Replacement
from ..._calls.graph.nodes import NamedArguments, NodeInfo, value_of
from ..._calls.sizes.hooks import discarding_guards
from ..releases import FUSES_MASKS
from .rules import aten, rule

_FUSED = aten.scaled_dot_product_attention.default
_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
_HAS_FLOAT_MASK = "shim.has_float_mask"  # marks, in `meta`, a call that has been rewritten
_LARGEST_FLOAT = torch.finfo(torch.float32).max


def is_masked(node: Node) -> bool:
    return node.target in (_FUSED, _FLASH) and NodeInfo(node).arguments["attn_mask"] is not None


@rule("attention-masks", _FUSED, _FLASH)
def with_a_mask(emit: Emitter, node: Node) -> Replacement | None:
    """Give attention its mask as floats. Spell it out if IREE's operator lacks its shapes."""
    arguments = NodeInfo(node).arguments
    lacks_an_operand = node.target is _FUSED and "enable_gqa" not in arguments  # up to torch 2.4
    query = value_of(arguments["query"])
    has_odd_query = query.dim() == 2 or type(query.shape[-1]) is not int
    if has_odd_query or lacks_an_operand or _is_broadcast(arguments):
        return _in_its_place(emit, node)
    if not is_masked(node) or _HAS_FLOAT_MASK in node.meta:
        return None
    can_be_fused = FUSES_MASKS.has_installed_iree() and not arguments["is_causal"]
    return _in_its_place(emit, node, _with_a_mask_of_floats if can_be_fused else _spelt_out)


@rule("attention-scale", _FUSED, _FLASH)
def with_a_scale(emit: Emitter, node: Node) -> Replacement | None:
    """Spell out attention whose scale is not the default."""
    arguments = NodeInfo(node).arguments
    width = value_of(arguments["query"]).shape[-1]
    scale = arguments["scale"]
    is_usual = scale is None or (type(width) is int and scale == 1 / math.sqrt(width))
    return None if is_usual else _in_its_place(emit, node)


@rule("attention-heads", _FUSED, _FLASH)
def with_shared_keys(emit: Emitter, node: Node) -> Replacement | None:
    """Spell out attention whose query, key and value differ in their batch or their heads."""
    return _in_its_place(emit, node) if _differ_before(NodeInfo(node).arguments, -2) else None


@rule("dynamic-softmax", aten._softmax.default, aten.softmax.int)
def softmax(emit: Emitter, node: Node) -> Node | None:
    """Spell out a softmax over a dynamic axis."""
    result = value_of(node)
    arguments = NodeInfo(node).arguments
    if not result.dim() or type(result.shape[arguments["dim"]]) is int:
        return None
    x = emit.cast(arguments["self"], torch.promote_types(result.dtype, torch.float32))
    shifted = emit(aten.sub.Tensor, x, emit(aten.amax.default, x, [arguments["dim"]], True))
    total = emit(aten.sum.dim_IntList, emit(aten.exp.default, shifted), [arguments["dim"]], True)
    # IREE would turn a division back into its own softmax.
    logarithm = emit(aten.sub.Tensor, shifted, emit(aten.log.default, total))
    return emit.cast(emit(aten.exp.default, logarithm), result.dtype)


@rule("iree-operators", aten._softmax.default, aten.softmax.int)
def softmax_of_halves(emit: Emitter, node: Node) -> Replacement | None:
    """Spell it out if its operand is cast from a half. IREE would keep that cast on the stack."""
    source = node.all_input_nodes[0]
    is_cast = NodeInfo(source).name in ("to", "_to_copy", "convert_element_type")
    is_from_half = is_cast and value_of(source.args[0]).dtype in (torch.float16, torch.bfloat16)
    return softmax.rewrite(emit, node) if is_from_half else None


def _is_broadcast(arguments: NamedArguments) -> bool:
    """Return whether the batches of query, key and value differ in more than grouped heads."""
    may_group = arguments.get("enable_gqa", True)  # the flash kernel always may
    return _differ_before(arguments, -3 if may_group else -2)


def _differ_before(arguments: NamedArguments, axis: int) -> bool:
    """Return whether query, key and value differ in their rank, or in a size ahead of this axis."""
    shapes = [value_of(arguments[name]).shape for name in ("query", "key", "value")]
    # Sizes are compared as text, since comparing symbolic ones would add a guard.
    return len({(len(shape), str(shape[:axis])) for shape in shapes}) > 1


def _in_its_place(
    emit: Emitter, node: Node, spell: Callable[[Emitter, NamedArguments], Node] | None = None
) -> Replacement | None:
    """Respell attention, by default as its formula, unless it has dropout or gives a logsumexp."""
    arguments = NodeInfo(node).arguments
    reads_logsumexp = node.target is _FLASH and any(x.args[1] and x.users for x in node.users)
    if arguments["dropout_p"] or reads_logsumexp:
        return None
    result = (spell or _spelt_out)(emit, arguments)
    return [result] if node.target is _FLASH else result


def _with_a_mask_of_floats(emit: Emitter, arguments: NamedArguments) -> Node:
    """Call fused attention. A row that sees no key would be NaN, so it sees all and is cleared."""
    query, key, value, mask = (arguments[name] for name in ("query", "key", "value", "attn_mask"))
    like = {"dtype": value_of(query).dtype, "device": value_of(query).device}
    zero, one = (emit(aten.scalar_tensor.default, each, **like) for each in (0.0, 1.0))
    if value_of(mask).dtype == torch.bool:
        visible = mask
        bias = zero
    else:
        visible = emit(aten.ne.Scalar, mask, -math.inf)
        # IREE scales the mask by log2(e), which would take the lowest float to -inf.
        lowest = torch.finfo(value_of(query).dtype).min / 2
        bias = emit(aten.clamp.default, emit.cast(mask, value_of(query).dtype), lowest)
    # A float, since IREE cannot tile a product beside a tensor of bools.
    sees_any = emit(aten.amax.default, emit.where(visible, one, 0.0), [-1], True)
    hidden = emit.where(emit(aten.eq.Scalar, sees_any, 0), zero, -math.inf)
    bias = emit(aten.where.self, visible, bias, hidden)
    bias = emit(aten.expand.default, bias, [*emit.sizes(query)[:-1], emit.size(key, -2)])
    if _heads(key) != _heads(query) or _heads(value) != _heads(query):
        key, value = (_for_each_head(emit, each, query) for each in (key, value))
    result = emit(_FUSED, query, key, value, bias, scale=arguments["scale"])
    result.meta[_HAS_FLOAT_MASK] = True
    return emit(aten.mul.Tensor, result, sees_any)


def _heads(tensor: Node) -> str:
    """Return the number of heads as text, which can be compared without a guard."""
    return str(value_of(tensor).shape[-3:-2])


def _spelt_out(emit: Emitter, arguments: NamedArguments) -> Node:
    """Compute attention as two products and a softmax, in float32 or wider."""
    dtype = value_of(arguments["query"]).dtype
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = (emit.cast(arguments[name], wide) for name in ("query", "key", "value"))
    if value_of(query).dim() > 2:
        key, value = (_for_each_head(emit, each, query) for each in (key, value))
    scores = _product(emit, query, emit(aten.transpose.int, key, -2, -1))
    scores = emit(aten.mul.Tensor, scores, _scale(emit, arguments["scale"], query))

    mask = arguments["attn_mask"]
    visible = mask
    if mask is not None and value_of(mask).dtype != torch.bool:
        scores = emit(aten.add.Tensor, scores, emit.cast(mask, wide))
        visible = emit(aten.ne.Scalar, mask, -math.inf)
    if arguments["is_causal"]:
        rows = emit(aten.unsqueeze.default, _positions(emit, query, -2), 1)
        ahead = emit(aten.sub.Tensor, rows, _positions(emit, key, -2))
        # Hide the later keys by arithmetic, since IREE cannot tile a tensor of bools.
        if mask is None:
            scores = emit(aten.tril.default, scores)  # so that a NaN among them stays hidden
            hidden = emit(aten.clamp.default, emit.cast(ahead, wide), -1, 0)
            scores = emit(aten.add.Tensor, scores, emit(aten.mul.Scalar, hidden, _LARGEST_FLOAT))
        else:
            visible = emit(aten.logical_and.default, visible, emit(aten.ge.Scalar, ahead, 0))
    if visible is not None:
        scores = emit.where(visible, scores, -math.inf)
    if mask is not None:  # a row that sees no key is 0, where the softmax would give NaN
        count = emit(aten.sum.dim_IntList, emit.cast(visible, wide), [-1], True)
        sees_any = emit(aten.gt.Scalar, count, 0)
        scores = emit.where(sees_any, scores, 0.0)
    weights = emit(aten._softmax.default, scores, -1, False)
    if mask is not None:
        weights = emit.where(sees_any, weights, 0.0)
    return emit.cast(_product(emit, weights, value), dtype)


def _product(emit: Emitter, left: Node, right: Node) -> Node:
    """Multiply matrices, without the guards by which torch chooses between a view and a copy."""
    return discarding_guards(emit, aten.matmul.default, left, right)


def _for_each_head(emit: Emitter, tensor: Node, query: Node) -> Node:
    """Repeat a key or a value for each of the grouped queries that share it."""
    heads = value_of(tensor).shape[-3] if value_of(tensor).dim() > 2 else 1
    wanted = value_of(query).shape[-3]
    if not (type(heads) is type(wanted) is int and heads < wanted and value_of(tensor).dim() > 2):
        return tensor
    heads_apart = (emit(aten.slice.Tensor, tensor, -3, at, at + 1) for at in range(heads))
    copies = [head for head in heads_apart for _ in range(wanted // heads)]
    return emit(aten.cat.default, copies, value_of(tensor).dim() - 3)


def _positions(emit: Emitter, tensor: Node, axis: int) -> Node:
    return emit(aten.arange.default, emit.size(tensor, axis), device=value_of(tensor).device)


def _scale(emit: Emitter, scale: float | None, query: Node) -> Node | float:
    if scale is not None:
        return scale
    width = emit.size(query, -1)
    if isinstance(width, int):
        return 1 / math.sqrt(width)
    one = emit(aten.new_ones.default, query, [])
    return emit(aten.rsqrt.default, emit(aten.mul.Scalar, one, width))
