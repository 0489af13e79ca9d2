"""Compute both branches of `cond` and choose between their results. IREE imports no branch."""

from __future__ import annotations

import torch
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch.fx import GraphModule, Node

from ..._calls.graph.editing import Emitter, Replacement
from ..._calls.graph.nodes import NodeInfo, value_of
from ..errors import LoweringError
from .rules import aten, rule
from .value_checks import CHECK, only_if


@rule("iree-branches", cond_op)
def cond(emit: Emitter, node: Node) -> Replacement:
    """Inline both branches, and select. Torch has made sure that they write to nothing."""
    predicate, *branches, operands = node.args
    assert isinstance(operands, tuple | list)
    if isinstance(predicate, Node) and torch.is_tensor(value_of(predicate)):
        flag = emit(aten.view.default, predicate, [])
    else:
        flag = emit(aten.scalar_tensor.default, predicate, dtype=torch.int64)
    flag = emit.cast(flag, torch.bool)

    def inline(branch: object, is_taken: Node) -> list[Node]:
        earlier = set(node.graph.nodes)
        results = emit.inline(_module_of(branch), operands)
        for check in [x for x in node.graph.nodes if x.target is CHECK and x not in earlier]:
            only_if(check, is_taken)
        return results

    if_true, if_false = map(inline, branches, (flag, emit(aten.logical_not.default, flag)))
    if list(map(_shape_of, if_true)) != list(map(_shape_of, if_false)):
        raise LoweringError.of(f"the branches of {NodeInfo(node)} give different shapes")
    return [emit(aten.where.self, flag, *pair) for pair in zip(if_true, if_false, strict=True)]


@rule("iree-branches", while_loop_op)
def while_loop(emit: Emitter, node: Node) -> None:
    """Refuse a loop, with its line."""
    raise LoweringError.of(f"it cannot take {NodeInfo(node)}. Loop in the caller")


def erase_unused(module: GraphModule) -> None:
    """Remove the branches that have been inlined, since the importer would import them."""
    for node in list(module.graph.nodes):
        if node.op == "get_attr" and not node.users:
            module.graph.erase_node(node)
    read = {node.target for node in module.graph.nodes if node.op == "get_attr"}
    for name, child in list(module.named_children()):
        if isinstance(child, GraphModule) and name not in read:
            delattr(module, name)


def _module_of(branch: object) -> GraphModule:
    assert isinstance(branch, Node)
    module: GraphModule = getattr(branch.graph.owning_module, str(branch.target))
    return module


def _shape_of(result: Node) -> str:
    """Return the shape as text, which can be compared without a guard."""
    return str(getattr(value_of(result), "shape", None))
