"""Find the operator that the compiler fails on, and the model's line."""

from __future__ import annotations

import bisect
import operator
import subprocess
import time
import warnings
from collections.abc import Sequence

from iree.turbine import aot
from torch.export import ExportedProgram
from torch.fx import Node

from ..._calls.graph.nodes import NodeInfo
from ..._calls.graph.programs import Graphs
from ..run.compiler import CompileError, Compiler
from ..targets import Target
from . import exposing

# How long the search may take.
_SECONDS = 60


def named_in(error: CompileError, programs: Sequence[ExportedProgram]) -> Node | None:
    """Return the call that IREE's front end names in its error. No other target would take it."""
    text = "\n".join(error.errors)
    calls = [node for each in programs for node in Graphs(each).calls()]
    named = [node for node in calls if str(node.target).removesuffix(".default") in error.operators]
    at_the_line = [x for x in named if f"{NodeInfo(x).line}:" in text]
    return next(iter(at_the_line or named), None)


def explained(
    error: CompileError, programs: Sequence[ExportedProgram], target: Target, flags: Sequence[str]
) -> CompileError:
    """Return the error, with the first operator that cannot be compiled."""
    if any("iree-compile: " in line for line in error.errors):  # it is about a flag
        return error
    node = named_in(error, programs)
    try:
        for program in programs:
            node = node or _first_that_fails(program, target, flags)
    except subprocess.TimeoutExpired:
        return CompileError([*error.errors, f"the operator was not found within {_SECONDS} s"])
    if node is None:
        reason = "each operator compiles, so the fault lies in a write, a weight or a device"
        return CompileError([*error.errors, reason])
    if node.target is operator.getitem:  # one of several results
        node = node.all_input_nodes[0]
    return CompileError([*error.errors, f"it cannot take {NodeInfo(node)}"])


def _first_that_fails(
    program: ExportedProgram, target: Target, flags: Sequence[str]
) -> Node | None:
    """Compile ever longer beginnings of the graph, and then bisect."""
    nodes = exposing.tensor_nodes(program)
    deadline = time.monotonic() + _SECONDS

    def fails(count: int) -> bool:
        kept = set(nodes[:count])
        still_needed = [node for node in nodes[:count] if not kept.issuperset(node.users)]
        beginning = exposing.giving(program, still_needed)
        try:
            with warnings.catch_warnings():
                # Each warning has been given already, when the whole program was imported.
                warnings.simplefilter("ignore")
                compiler = Compiler(aot.export(beginning).mlir_module, [beginning], flags)
            compiler.compile(target, timeout=deadline - time.monotonic())
        except CompileError:
            return True
        return False

    passed = 0
    while passed < len(nodes):
        count = min(4 * passed + 4, len(nodes))
        if fails(count):
            return nodes[bisect.bisect_left(range(count), True, passed + 1, key=fails) - 1]
        passed = count
    return None
