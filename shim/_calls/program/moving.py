"""Move a program to the CPU, without a GPU. Under IREE, the target alone decides the device."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from ... import _compat
from ..graph.editing import Emitter, aten
from ..graph.nodes import NodeInfo, value_of
from ..graph.programs import Graphs, edited
from .weights import Weights

_CPU = torch.device("cpu")
# What attention becomes on a GPU, in the graph of a rank or of a decomposed program.
_GPU_ATTENTIONS = {f"_scaled_dot_product_{x}_attention" for x in ("flash", "efficient", "cudnn")}


def moved_to_cpu(program: ExportedProgram) -> ExportedProgram:
    """Return a copy whose graph, weights and example are on the CPU, unless they already are.

    Weights on the meta device stay there.
    """
    if not any(map(_is_elsewhere, Graphs(program).nodes())):
        return program
    with edited(Weights(program).program_with(_moved_weight)) as copy:
        for node in Graphs(copy).nodes():
            _move(node)
        for node in list(filter(_is_gpu_attention, Graphs(copy).nodes())):
            _use_any_attention(node)
    example = pytree.tree_map_only(torch.Tensor, _moved_weight, program.example_inputs)
    _compat.set_example_inputs(copy, example)
    return copy


def _move(node: Node) -> None:
    node.args = torch.fx.node.map_aggregate(node.args, _moved_argument)
    node.kwargs = torch.fx.node.map_aggregate(node.kwargs, _moved_argument)
    if "val" in node.meta:
        node.meta["val"] = pytree.tree_map_only(torch.Tensor, _moved_value, node.meta["val"])


def _is_elsewhere(node: Node) -> bool:
    values = pytree.tree_leaves(value_of(node))
    return _is_gpu_attention(node) or any(torch.is_tensor(x) and x.device != _CPU for x in values)


def _is_gpu_attention(node: Node) -> bool:
    is_it = NodeInfo(node).name in _GPU_ATTENTIONS
    return is_it and not any(item.args[1] and item.users for item in node.users)


def _moved_argument(argument: Any) -> Any:
    return _CPU if isinstance(argument, torch.device) else argument


def _moved_value(value: Any) -> torch.Tensor:
    if not hasattr(value, "fake_device"):
        return _moved_weight(value)
    with value.fake_mode:
        moved: Any = value.detach()
    moved.fake_device = _CPU
    return moved  # type: ignore[no-any-return]


def _moved_weight(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device == _CPU or (tensor.is_meta and not _compat.is_fake(tensor)):
        return tensor
    moved = _moved_value(tensor) if hasattr(tensor, "fake_device") else tensor.detach().cpu()
    if isinstance(tensor, torch.nn.Parameter):
        moved = torch.nn.Parameter(moved, tensor.requires_grad)
    vars(moved).update({x: mark for x, mark in vars(tensor).items() if x.startswith("_turbine")})
    return moved


def _use_any_attention(node: Node) -> None:
    """Call attention by its public operator, in place of a GPU's kernel."""
    given = NodeInfo(node).arguments
    query, key, value = (given[name] for name in ("query", "key", "value"))
    options = {"scale": given["scale"]}
    if str(value_of(query).shape[-3]) != str(value_of(key).shape[-3]):
        options["enable_gqa"] = True
    rest = given.get("attn_bias"), given["dropout_p"], given["is_causal"]
    emit = Emitter(node)
    result = emit(aten.scaled_dot_product_attention.default, query, key, value, *rest, **options)
    # The graph goes on to view the result, whose heads lie innermost but one on a GPU.
    by_token = emit(aten.transpose.int, result, 1, 2)
    dense = emit(aten.clone.default, by_token, memory_format=torch.contiguous_format)
    emit.replace([emit(aten.transpose.int, dense, 1, 2)])
