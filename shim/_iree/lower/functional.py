"""Make a graph functional, if it has a write or a block that turbine cannot import."""

from __future__ import annotations

from iree.turbine import aot
from torch.export import ExportedProgram
from torch.fx import Node

from ..._calls.graph.nodes import NodeInfo
from ..._calls.graph.programs import Graphs, editable
from .in_place import without_writes
from .rules import aten


def functional(program: ExportedProgram) -> ExportedProgram:
    """Decompose a program as far as it takes to rid it of such writes and blocks.

    The operators that it has stay. Turbine's table applies only to those that this brings in.
    """
    calls = Graphs(program).calls()
    if not (Graphs(program).has_blocks() or any(map(_is_refused_write, calls))):
        return program
    simple = without_writes(program)
    if simple is not None:
        return simple
    kept = {node.target for node in calls}
    table = {op: each for op, each in aot.current_aot_decompositions().items() if op not in kept}
    result: ExportedProgram = editable(program).run_decompositions(table)
    return result


def _is_refused_write(node: Node) -> bool:
    """Return whether it is an in-place operator of aten, or writes to an input, a buffer or a view.

    A custom operator that writes to a fresh tensor does import, and turbine may expand it.
    """
    if not node.all_input_nodes:
        return False
    if node.target in (aten.batch_norm.default, aten.instance_norm.default):
        # In training they write to their statistics, though their schemas do not say so.
        return bool(node.args[3] is not None and node.args[5])
    schema = NodeInfo(node).schema
    written = node.all_input_nodes[0]
    is_in_place = schema.name.startswith("aten::") and schema.name.endswith("_")
    is_fresh = NodeInfo(written).is_operator and not NodeInfo(written).is_view
    return bool(schema.is_mutable) and (is_in_place or not is_fresh or len(written.users) > 1)
