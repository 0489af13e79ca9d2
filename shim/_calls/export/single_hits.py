"""Make a program fail where a `squeeze` removes an axis that the trace took to stay."""

from __future__ import annotations

import operator

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ... import _compat
from ..._errors import StructureError
from ..._patches.steps import step
from ..graph.editing import Emitter, aten
from ..graph.nodes import NodeInfo
from ..graph.programs import Graphs
from ..sizes.capture import Capture
from ..sizes.operations import TracedCall, traced_value
from ..sizes.shape_env import example_of

_ADVICE = "Name the axis to squeeze, as in squeeze(1)."


@step("single-hits")
def assert_several(program: ExportedProgram, capture: Capture) -> None:
    """Assert that each squeezed size which depends on data, as after `nonzero`, is not 1."""
    kept = [node for node in Graphs(program).nodes() if _undecided_axes(TracedCall.of(node))]
    if not kept and any(map(_undecided_axes, capture.erased.values())):
        raise StructureError(
            "the model reads only the shape of a squeezed tensor, whose rank depends on how many "
            f"hits an operator such as nonzero has. {_ADVICE}"
        )
    for node in kept:
        for axis in _undecided_axes(TracedCall.of(node)):
            _assert_not_one(node, axis)


def _undecided_axes(call: TracedCall) -> list[int]:
    if _compat.name_of_function(call.target) != "squeeze" or not call.args:
        return []
    tensor = traced_value(call.args[0])
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested or not tensor.dim():
        return []
    given = call.args[1] if call.args[1:] else call.kwargs.get("dim", range(tensor.dim()))
    (hints,) = example_of([tensor.shape])
    axes = [given] if isinstance(given, int) else given
    return [axis % tensor.dim() for axis in axes if hints[axis] is None]


def _assert_not_one(squeeze: Node, axis: int) -> None:
    emit = Emitter(squeeze)
    is_kept = emit.compute(operator.ne, emit.size(squeeze.all_input_nodes[0], axis), 1)
    message = f"{NodeInfo(squeeze)}: has one hit, and was traced for several. {_ADVICE}"
    emit.effect(aten._assert_scalar.default, is_kept, message)
    assert isinstance(squeeze.graph.owning_module, torch.fx.GraphModule)
    squeeze.graph.owning_module.recompile()
