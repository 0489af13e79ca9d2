"""Where this layer joins the pipeline of an export."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from inspect import Signature

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..._errors import StructureError
from ..._patches import patcher
from ..._specs.arguments.call import Arguments, Call, bind
from ..._specs.export.state import ExampleAxis, Export, Traced
from ..program import meta_weights
from ..program.calls import CallCheck
from ..program.modules import check_of
from ..program.record import Record
from ..sizes.internals import HOOK_FILES
from . import internals, recording, single_hits, small_examples
from .state import WatchedExport


class RecordedExport(WatchedExport):
    """An export that leaves a record with its program."""

    wrapper_files = HOOK_FILES

    @staticmethod
    def bind(model: torch.nn.Module, args: object, kwargs: object, is_strict: bool) -> Call:
        call = bind(model, args, kwargs)
        check = check_of(model)
        if check and isinstance(model, torch.fx.GraphModule):
            if is_strict:
                internals.show_graph_to_dynamo(model)
            # Torch traces a program's module by its graph, which skips our repair of the call.
            with suppress(StructureError):
                call = bind(model, *check.check(*call.values(), sizes=False))
        return call

    def attempts(self) -> Iterator[Export]:
        for sizes in self.sizes_to_trace():
            attempt = type(self)(self.model, self.call, self.spec, self.specs, self.options, sizes)
            attempt.capture.runs_the_model = self.runs_the_model
            attempt.python_state.add("", self.users_model)
            yield attempt

    def sizes_to_trace(self) -> list[dict[ExampleAxis, int]]:
        return small_examples.candidates(self)

    def prepared(self, call: Arguments) -> AbstractContextManager[object]:
        return meta_weights.traced_on(self.meta_device)

    def watch(self, stack: ExitStack) -> None:
        stack.enter_context(self.capture.active())
        super().watch(stack)
        stack.enter_context(patcher.hooked("undeclared-views"))
        if self.runs_its_hooks():
            watched = self.model, self.call, self.python_state
            stack.enter_context(self.changes.noted(*watched, knows_numbers=True))

    def line_that_fixed(self, size: int | torch.SymInt, value: int) -> str | None:
        is_by_model = any(each == value for _, each in self.capture.fixed)
        return self.capture.line_that_fixed(size, value) or ("" if is_by_model else None)

    def finish(self, traced: Traced) -> None:
        single_hits.assert_several(traced.program, self.capture)
        small_examples.restore_example(self, traced)
        recording.record(self, traced)

    def try_calls(self, program: ExportedProgram, calls: Iterable[Arguments]) -> None:
        check = CallCheck(program)
        for call in calls if check.sizes else ():
            check.check_leaves(pytree.tree_leaves(call))

    def notes_on(self, error: Exception) -> Iterator[str]:
        is_torchs = not isinstance(error, StructureError)
        if is_torchs and isinstance(error, internals.constraint_errors()):
            for (name, size), line in self.capture.fixed.items():
                yield f"The model fixes {name} at {size}" + (f", at {line}" if line else "")

    def may_pass_next_time(self, error: Exception) -> bool:
        return small_examples.may_cause(error)

    @staticmethod
    def signature_of(program: ExportedProgram) -> Signature | None:
        return Record.of(program).signature
