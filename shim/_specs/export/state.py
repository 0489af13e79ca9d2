"""An export in progress. The mends inside the tracer find it through `current`."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import Signature
from typing import Any, ClassVar

import torch
from torch.export import ExportedProgram

from ... import _compat
from ..._patches import LAYERS, patcher
from ..._patches.steps import no_context, step
from ..._patching import swap
from ..arguments.call import Arguments, Call, bind
from ..arguments.tree import Kind, TreeNode
from ..dynamic_shapes.dims import Specs, axes_of
from ..programs.inputs import input_numbers, traced_inputs
from . import leaks


@dataclass(frozen=True)
class ExampleAxis:
    """An axis of an example tensor, with what the spec says about it."""

    node: TreeNode
    index: int
    dim: object = field(compare=False)

    @property
    def example(self) -> int:
        size: int = self.node.value.shape[self.index]
        return size


@dataclass
class Export:
    """One attempt at an export, with what the steps of the pipeline have found so far.

    A higher layer joins the pipeline through a subclass, which the table of layers names.
    """

    model: torch.nn.Module
    call: Call
    spec: Any  # `dynamic_shapes`, as the user wrote it
    specs: Specs  # what the spec says about each leaf of the call
    options: dict[str, Any]  # the further keywords for torch's entry
    # The sizes that are traced in place of the example's.
    enlarged: dict[ExampleAxis, int] = field(default_factory=dict)
    # The tensors that are traced in place of the caller's.
    examples: dict[TreeNode, torch.Tensor] = field(default_factory=dict)
    # What torch is given for each dim that it cannot read.
    torch_dims: dict[ExampleAxis, object] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)  # what the model returned, if it got so far

    # The frames in these files only pass a call on, so a traceback is clearer without them.
    wrapper_files: ClassVar[tuple[str, ...]] = (swap.__file__,)

    @property
    def is_strict(self) -> bool:
        return bool(self.options.get("strict", True))

    @functools.cached_property
    def axes(self) -> list[ExampleAxis]:
        return [
            ExampleAxis(node, index, dim)
            for node, spec in self.specs.items()
            if node.kind is Kind.TENSOR and not node.value.is_nested
            for index, dim in axes_of(spec).items()
            if dim is not None
        ]

    def runs_its_hooks(self) -> bool:
        """Return whether the trace runs the model's forward hooks without dynamo."""
        is_module = isinstance(self.model, torch.nn.Module)
        is_scripted = isinstance(self.model, torch.jit.ScriptModule)
        return is_module and not (is_scripted or self.is_strict)

    def specs_for_torch(self) -> Specs:
        specs = dict(self.specs)
        for axis, dim in self.torch_dims.items():
            specs[axis.node] = axes_of(specs[axis.node]) | {axis.index: dim}
        return specs

    # The points at which a higher layer joins, in the order in which the pipeline reaches them.

    @staticmethod
    def bind(model: torch.nn.Module, args: object, kwargs: object, is_strict: bool) -> Call:
        """Bind the example to the model's parameters."""
        return bind(model, args, kwargs)

    def attempts(self) -> Iterator[Export]:
        """Yield the attempts to make, until one succeeds."""
        yield self

    def prepared(self, call: Arguments) -> AbstractContextManager[object]:
        """Return a context in which torch can trace this call."""
        return nullcontext()

    def watch(self, stack: ExitStack) -> None:
        """Enter into the stack whatever observes the trace, or tidies up after it."""
        stack.enter_context(leaks.undone(self.model))

    def line_that_fixed(self, size: int | torch.SymInt, value: int) -> str | None:
        """Return the model's line that made a size static: "" if unknown, None if there is none."""
        return None

    def finish(self, traced: Traced) -> None:
        """Add to a traced program what this layer keeps with it, or refuse the program."""
        # The earliest releases keep no names of arguments, which `arg_device` needs.
        if not _compat.stored_argument_names(traced.program):
            names = [argument.path for argument in self.call.arguments]
            traced.program.graph_module.meta["forward_arg_names"] = names

    def try_calls(self, program: ExportedProgram, calls: Iterable[Arguments]) -> None:
        """Raise if this layer would refuse one of these calls of the program."""

    def notes_on(self, error: Exception) -> Iterator[str]:
        """Yield sentences to add to the error of a failed attempt."""
        yield from ()

    def may_pass_next_time(self, error: Exception) -> bool:
        """Return whether a further attempt could cure this error."""
        return False

    @staticmethod
    def signature_of(program: ExportedProgram) -> Signature | None:
        """Return the signature of a program's model, if this layer has kept it."""
        return None


def export_class() -> type[Export]:
    """Return the class of exports of the highest layer that is in force."""
    names = [x.export for x in LAYERS if x.export and patcher.has_layer(x.name)]
    return patcher.resolve(names[-1]) if names else Export


class Traced:
    """A program fresh from torch, and its inputs by the leaves of the call."""

    def __init__(self, program: ExportedProgram, call: Call) -> None:
        self.program = program
        self.inputs = traced_inputs(program)
        self.numbers = input_numbers(program, call)

    def input_for(self, leaf: TreeNode) -> Any:
        return self.inputs[self.numbers[leaf]] if leaf in self.numbers else None

    def size_of(self, axis: ExampleAxis) -> int | torch.SymInt:
        size: int | torch.SymInt = self.input_for(axis.node).shape[axis.index]
        return size


current: ContextVar[Export | None] = ContextVar("export", default=None)
_tracing = threading.RLock()
# A forked child lacks the thread that may hold the lock, so it gets a new lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tracing._at_fork_reinit)  # type: ignore[attr-defined]


@step("threads", otherwise=no_context)
def one_at_a_time() -> AbstractContextManager[Any]:
    """Return the lock that keeps two threads from tracing at once."""
    return _tracing
