"""Check the dtypes, the layouts and the identities of a call's tensors, and repair a layout."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..._compat import nodes_in
from ..._errors import Problems
from ..._specs.arguments.tensors import dim_order, has_order, in_order
from ..._specs.arguments.tree import TreeNode
from ..._specs.programs.inputs import user_inputs
from ..graph.aliasing import written_placeholders
from ..graph.nodes import NodeInfo
from ..sizes import capture
from ..sizes.functions import GIVE_CONTIGUOUS
from ..sizes.provenance import Read
from ..sizes.shape_env import example_of
from .reads import Reads

# The first kind fails on other strides than it was traced for, and the second is wrong on them.
_FAIL_ON_STRIDES = frozenset({"view", "_unsafe_view", "view_as", "view_as_complex"})
_HOLD_STRIDES = frozenset({"as_strided", "as_strided_scatter", "as_strided_copy"})


class TensorCheck:
    """Holds the tensors of a call to what the model has read of the example's."""

    def __init__(self, program: ExportedProgram, leaves: Sequence[TreeNode], reads: Reads) -> None:
        self._leaves = leaves
        self._reads = reads
        inputs = user_inputs(program)
        strided = [at for at, leaf in enumerate(leaves) if _is_strided(leaf.value)]
        self._layouts = {at: line for at, line in reads.layouts if at in strided}
        # A copy with the traced layout serves, unless the program writes to the input.
        self._repaired = []
        viewed = _feeding(program, _FAIL_ON_STRIDES | _HOLD_STRIDES)
        written = written_placeholders(program) if viewed else set()
        for at in sorted(set(strided) - self._layouts.keys()):
            if inputs[at] in viewed and inputs[at] not in written:
                self._repaired.append(at)
            elif inputs[at] in written and inputs[at] in _feeding(program, _HOLD_STRIDES):
                self._layouts[at] = ""
        self._traced_layout = functools.cache(self._layout_at)
        self.is_needed = bool(reads.dtypes or reads.identities or self._layouts)

    def add_problems(self, leaves: Sequence[Any], problems: Problems) -> None:
        outer = capture.of_this_thread()
        for at, is_exact, line in self._reads.dtypes:
            if outer:  # the model that is being traced has called this program
                outer.dtypes.note_read(leaves[at], Read(is_exact, line))
            traced = self._leaves[at].value.dtype
            given = getattr(leaves[at], "dtype", traced)
            if given != traced and (is_exact or _kind(given) != _kind(traced)):
                text = f"is {given}, but was traced as {traced}, which decided{_what(line)}"
                problems.add(self._leaves[at].path, f"{text}; cast it, or export with that dtype")
        for at, line in self._layouts.items():
            if torch.is_tensor(leaves[at]) and not self._has_traced_layout(at, leaves[at]):
                text = f"has other strides than the example, whose layout decided{_what(line)}"
                problems.add(self._leaves[at].path, f"{text}; pass it in the example's layout")
        for group in self._reads.identities:
            first: dict[int, int] = {}
            for at in group:
                other = self._leaves[first.setdefault(id(leaves[at]), at)]
                if other is not self._leaves[at]:
                    text = f"is the same tensor as {other.path}, and the model tests for that"
                    problems.add(self._leaves[at].path, f"{text}; the program is for two tensors")

    def repairs(self, leaves: Sequence[Any]) -> dict[int, torch.Tensor]:
        """Copy each tensor whose layout a view would refuse into the layout that was traced."""
        found = {}
        for at in self._repaired:
            leaf = leaves[at]
            if type(leaf) in (torch.Tensor, torch.nn.Parameter) and leaf.layout is torch.strided:
                order, _ = self._traced_layout(at)
                if leaf.dim() == len(order) and not has_order(leaf, order):
                    found[at] = in_order(leaf, order)
        return found

    def _has_traced_layout(self, at: int, tensor: torch.Tensor) -> bool:
        order, strides = self._traced_layout(at)
        if tensor.layout is not torch.strided or tensor.dim() != len(order):
            return False
        return has_order(tensor, order) if strides is None else tensor.stride() == strides

    def _layout_at(self, at: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """Return the order of a traced input's axes in memory, and its strides if it had gaps."""
        traced = self._leaves[at].value
        with torch._C.DisableTorchFunction():
            shape, strides = example_of([traced.shape, traced.stride()])
        if None in shape or None in strides:
            return tuple(range(len(shape))), None
        order, is_dense = dim_order(shape, strides)
        return order, None if is_dense else strides


def _feeding(program: ExportedProgram, operators: frozenset[str]) -> set[Node]:
    """Return the nodes whose layout may reach one of these operators, even within a branch."""
    found: set[Node] = set()
    for node in reversed(program.graph.nodes):
        name = NodeInfo(node).name if node.op == "call_function" else ""
        is_needy = name in operators or _has_inside(node, operators)
        if is_needy or (node in found and name not in GIVE_CONTIGUOUS and name != "contiguous"):
            found.update(x for x in node.all_input_nodes if not _is_number(x))
    return found


def _has_inside(node: Node, operators: frozenset[str]) -> bool:
    if not NodeInfo(node).is_higher_order:
        return False
    owner = node.graph.owning_module
    held = [getattr(owner, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr"]
    inner = [x for each in held if isinstance(each, torch.fx.GraphModule) for x in nodes_in(each)]
    return any(NodeInfo(each).name in operators for each in inner)


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def _is_strided(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _what(line: str) -> str:
    return f" the code at {line}" if line else " its operators"
