"""Carry the record through `run_decompositions`, which traces the program again."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram

from .._program.inputs import traced_inputs
from .._program.record import record_of, store
from .._program.rewriting import nodes_of
from .._sizes.collect import collect, extended
from .._sizes.watch import Watch, watching
from .._torch import Original
from .state import one_at_a_time


def decompose(run: Original, self: ExportedProgram, /, *args: Any, **options: Any) -> Any:
    with one_at_a_time():
        record = record_of(self)
        if not (record.contract and record.contract.axes):
            return run(self, *args, **options)
        watch = Watch(is_decomposing=True)
        with watching(watch):
            program = run(self, *args, **options)
        watch.called.clear()  # only the program itself
        watch.note_unused(nodes_of(program))
        again = collect(traced_inputs(program), {}, watch)
        store(program, record._replace(contract=extended(record.contract, again)))
        return program
