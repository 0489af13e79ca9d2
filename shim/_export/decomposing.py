"""Carry the record through `run_decompositions`, which traces the program again."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram

from .._compat import Original
from .._patches import mends
from .._program.inputs import traced_inputs
from .._program.record import record_of, store
from .._sizes.capture import Capture
from . import internals, leaks
from .state import one_at_a_time


def decompose(run: Original, self: ExportedProgram, /, *args: Any, **options: Any) -> Any:
    with one_at_a_time(), leaks.undone(None):
        record = record_of(self)
        if not (record.contract and record.contract.axes):
            return run(self, *args, **options)
        capture = Capture()
        with capture.active():
            program = run(self, *args, **options)
        capture.called.clear()  # only the program itself
        again = capture.contract(program.graph_module, traced_inputs(program), {})
        again = again._replace(
            needs_torch_guards=again.needs_torch_guards or not mends("size-contract")
        )
        store(program, record._replace(contract=record.contract.traced_again(again)))
        internals.keep_guards(program, self)
        return program
