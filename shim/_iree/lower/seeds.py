"""Let a host seed the random operators of a module. They draw from one private global."""

from __future__ import annotations

import torch
from iree.compiler import ir
from torch.export import ExportedProgram
from torch.fx import Node

from ..._calls.graph.nodes import NodeInfo
from ..._calls.graph.programs import Graphs
from ..._patches.steps import step
from ..errors import LoweringError

FUNCTION = "manual_seed"
# IREE uses a global of this name, and makes one only if the module has none.
_SEEDING = f"""
ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
func.func @{FUNCTION}(%seed: tensor<i64>) {{
  ml_program.global_store @global_seed = %seed : tensor<i64>
  return
}}
"""


@step("random-seeds", otherwise=lambda _: False)
def is_random(program: ExportedProgram) -> bool:
    return any(map(_draws, Graphs(program).calls()))


def add_function(module: ir.Operation) -> None:
    """Give the module its function for seeding, unless it has it."""
    symbols = ir.SymbolTable(module)
    if "global_seed" in symbols:
        return
    if FUNCTION in symbols:
        raise LoweringError.of(f"it draws random numbers, and so needs the name {FUNCTION!r}")
    parsed = ir.Module.parse(_SEEDING, module.context)
    first = module.regions[0].blocks[0].operations[0]
    for operation in list(parsed.body.operations):
        operation.move_before(first)  # IREE needs a global to stand ahead of its uses


def _draws(node: Node) -> bool:
    """Return whether a call draws numbers. Attention and dropout have the tag even at rate 0."""
    if not NodeInfo(node).has_tag(torch.Tag.nondeterministic_seeded):
        return False
    arguments = NodeInfo(node).arguments
    switches = (arguments.get(name) for name in ("dropout_p", "dropout", "train", "training"))
    return all(each is None or each for each in switches)
