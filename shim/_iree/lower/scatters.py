"""Give each scatter a tensor to write into that has been computed during the call.

Up to 3.11, IREE moves a constant or a fill into the scatter's own kernel, and then never stores its
values. Later releases let two scatters into equal tensors of that kind write to one buffer.
"""

from __future__ import annotations

import re

from iree.compiler import ir

from ..._patches.steps import step
from .mlir import awaited, constant, create, dtype_of, opaque_true

_SCATTERS = re.compile(
    r"torch\.aten\.(scatter|index_put|_unsafe_index_put|slice_scatter|select_scatter).*"
)
# These give values that do not come from their first operand.
OVERWRITES = re.compile(r"torch\.aten\.(copy|fill\..*|zero|new_.*|.*_like)")


@step("constant-scatters")
def write_into_computed(function: ir.Operation) -> None:
    """Compute the first operand of each scatter, unless it stems from an input or from state."""
    for each in list(function.regions[0].blocks[0].operations):
        scatter = each.operation
        if _SCATTERS.fullmatch(scatter.name) and not _is_variable(scatter.operands[0], function):
            with ir.InsertionPoint(scatter), scatter.location:
                scatter.operands[0] = _computed(scatter.operands[0])


def _computed(tensor: ir.Value) -> ir.Value:
    """Choose the tensor by a condition that IREE cannot see through."""
    # The other choice is never taken. With a constant in its place, IREE may fold it all away.
    zero = constant("torch.vtensor.literal", "!torch.vtensor<[],f32>", "dense<0.0> : tensor<f32>")
    scalar = f"!torch.vtensor<[],{dtype_of(tensor)}>"
    other = create("torch.aten.type_as", scalar, awaited(zero), tensor)
    return create("torch.aten.where.self", tensor.type, opaque_true(), tensor, other)


def _is_variable(tensor: ir.Value, function: ir.Operation) -> bool:
    """Return whether a chain of first operands ends at an argument, a global or a scatter."""
    while not isinstance(tensor.owner, ir.Block):
        source = tensor.owner.operation
        if source.name == "util.global.load":
            name = ir.FlatSymbolRefAttr(source.attributes["global"]).value
            return "is_mutable" in ir.SymbolTable(function.parent)[name].attributes
        if _SCATTERS.fullmatch(source.name):
            break
        tensors = [each for each in source.operands if "tensor" in str(each.type)]
        if OVERWRITES.fullmatch(source.name) or not tensors:
            return False
        tensor = tensors[0]
    return True
