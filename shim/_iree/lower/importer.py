"""Respell the arithmetic on sizes, the assertions and the constants that turbine cannot import."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from iree.compiler.extras import fx_importer
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._calls.graph import arithmetic
from ..._calls.graph.editing import Emitter, restrided
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.graph.programs import Graphs
from ..._patches.steps import step
from ..._specs.programs.symbols import static_size
from ..releases import IMPORTS_CONSTANTS
from .operators import is_known
from .rules import aten, rule

# Only the overloads that IREE lacks, each with the one that takes two tensors.
_BITWISE: dict[object, Callable[..., Any]] = {
    aten.__and__.Tensor: aten.bitwise_and.Tensor,
    aten.__or__.Scalar: aten.bitwise_or.Tensor,
    aten.__xor__.Scalar: aten.bitwise_xor.Tensor,
    aten.__xor__.Tensor: aten.bitwise_xor.Tensor,
    aten.__lshift__.Tensor: aten.bitwise_left_shift.Tensor,
    aten.__rshift__.Tensor: aten.bitwise_right_shift.Tensor,
    aten.bitwise_or.Scalar: aten.bitwise_or.Tensor,
    aten.bitwise_xor.Scalar: aten.bitwise_xor.Tensor,
}
_ON_SIZES: dict[object, Callable[..., Any]] = {
    torch.sym_max: torch.ops.prim.max.int,
    torch.sym_min: torch.ops.prim.min.int,
}
_VERSION_1_CHECK = "Guard failed: "


@step("iree-spellings")
def settle_sizes(program: ExportedProgram) -> None:
    """Make a number of each symbolic size that can only be that number, if an input has one.

    The importer leaves such an axis open, and IREE then finds that its types disagree.
    """
    inputs = (value_of(node) for node in program.graph.nodes if node.op == "placeholder")
    if not any(map(_has_a_settled_size, inputs)):
        return
    for node in Graphs(program).nodes():
        if any(map(_has_a_settled_size, pytree.tree_leaves(value_of(node)))):
            node.meta["val"] = pytree.tree_map_only(torch.Tensor, _settled, value_of(node))
            node.meta.pop("tensor_meta", None)


def _has_a_settled_size(value: object) -> bool:
    shape = value.shape if isinstance(value, torch.Tensor) else ()
    return any(isinstance(x, torch.SymInt) and static_size(x) is not None for x in shape)


def _settled(tensor: torch.Tensor) -> torch.Tensor:
    def settled(size: int) -> int:
        number = static_size(size)
        return size if number is None else number

    return restrided(tensor, list(map(settled, tensor.shape)), list(map(settled, tensor.stride())))


@step("compiled-checks")
def drop_size_assertions(program: ExportedProgram) -> None:
    """Erase the graph's assertions on sizes, unless all of them can be imported."""
    spare: set[Node] = set()
    for node in reversed(list(Graphs(program).nodes())):
        is_assertion = node.target is aten._assert_scalar.default
        if is_assertion or (NodeInfo(node).is_arithmetic and spare.issuperset(node.users)):
            spare.add(node)
    if not all(map(_imports_cleanly, spare)):
        for node in reversed(list(Graphs(program).nodes())):
            if node in spare:
                node.graph.erase_node(node)


def _imports_cleanly(node: Node) -> bool:
    if node.target is aten._assert_scalar.default:
        return is_known(node) and not str(node.args[1]).startswith(_VERSION_1_CHECK)
    if NodeInfo(node).is_operator:
        return True
    is_whole = not any(isinstance(value_of(each), float | torch.SymFloat) for each in node.args)
    is_imported = NodeInfo(node).name in fx_importer.PY_BUILTIN_TO_TORCH_OP
    is_symbolic = not isinstance(value_of(node), bool)
    return is_whole and is_imported and is_symbolic and node.target is not operator.mod


@rule("iree-spellings", *_BITWISE)
def bitwise(emit: Emitter, node: Node) -> Node | None:
    """Use the bitwise operator that takes two tensors."""
    tensor, other = node.args
    if not torch.is_tensor(value_of(other)):
        if value_of(tensor).dtype != value_of(node).dtype:  # the number needs a wider dtype
            return None
        other = emit(aten.full_like.default, tensor, other)
    return emit(_BITWISE[node.target], tensor, other)


@step("iree-spellings")
def respell_sizes(program: ExportedProgram) -> None:
    """Rewrite how sizes are computed and passed, into what the importer knows."""
    for node in Graphs(program).nodes():
        if NodeInfo(node).is_operator:
            _take_size_as_scalar(node)
            _return_a_list(node)
        elif node.target is torch.sym_float:
            Emitter(node).become(operator.truediv, node.args[0], 1)
        elif node.op == "call_function":
            arithmetic.use_whole_numbers(node)
            if isinstance(value_of(node), torch.SymInt):
                _use_known_operation(node)
    Graphs(program).erase_unused_arithmetic()


def _use_known_operation(node: Node) -> None:
    if node.target is operator.mod:
        size, divisor = node.args
        compute = Emitter(node).compute
        whole = compute(operator.floordiv, size, divisor)
        Emitter(node).become(operator.sub, size, compute(operator.mul, whole, divisor))
    node.target = _ON_SIZES.get(node.target, node.target)


def _take_size_as_scalar(node: Node) -> None:
    """Use `add.Scalar` for `tensor + size`. In MLIR, `add.Tensor` takes only tensors."""
    schema = NodeInfo(node).schema
    second = value_of(node.args[1]) if len(node.args) > 1 else None
    is_size = isinstance(second, torch.SymInt | torch.SymFloat)
    if is_size and isinstance(schema.arguments[1].type, torch.TensorType):
        scalar = schema.overload_name.replace("Tensor", "Scalar") or "Scalar"
        node.target = getattr(NodeInfo(node).target.overloadpacket, scalar, node.target)


def _return_a_list(node: Node) -> None:
    """Give a loaded `split` a list as its value. Turbine takes a tuple for several results."""
    if isinstance(value_of(node), tuple) and len(NodeInfo(node).schema.returns) == 1:
        node.meta["val"] = list(value_of(node))


@step("iree-spellings")
def drop_constants(program: ExportedProgram) -> None:
    """Drop the constants among the results, and for an early turbine those among the inputs."""
    signature = program.graph_signature
    nodes = list(program.graph.nodes)
    if not IMPORTS_CONSTANTS.has_installed_iree():
        for node, spec in zip(nodes, list(signature.input_specs), strict=False):
            if isinstance(spec.arg, ConstantArgument) and not node.users:
                program.graph.erase_node(node)
                signature.input_specs.remove(spec)
    pairs = zip(nodes[-1].args[0], signature.output_specs, strict=True)
    kept = [(result, spec) for result, spec in pairs if not isinstance(spec.arg, ConstantArgument)]
    nodes[-1].args = (tuple(result for result, _ in kept),)
    signature.output_specs = [spec for _, spec in kept]
