"""An export in progress. The mends inside the tracer find it through `current`."""

from __future__ import annotations

import functools
import os
import threading
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from .._arguments.call import Call
from .._arguments.python_state import PythonState
from .._arguments.tree import Kind, TreeNode
from .._parallel.local import Local
from .._patches.steps import no_context, step
from .._program import meta_weights
from .._program.inputs import input_numbers, traced_inputs
from .._sizes.capture import Capture
from .._sizes.code import CodeThatRan
from .._spec.dims import Specs, axes_of
from .._trials.running import python_generators, tensors_in
from .changes import Changes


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
    """One call of export, with what the steps of the pipeline have found so far."""

    model: torch.nn.Module
    call: Call
    # `dynamic_shapes`, as the user wrote it
    spec: Any
    specs: Specs  # what the spec says about each leaf of the call
    options: dict[str, Any]  # the further keywords for torch's entry
    # These belong to one attempt at tracing; a small example may take several.
    widened: dict[ExampleAxis, int] = field(default_factory=dict)
    # The resized tensors that are traced in place of the caller's.
    examples: dict[TreeNode, torch.Tensor] = field(default_factory=dict)
    # What torch is given for the dims that it cannot read.
    stand_ins: dict[ExampleAxis, object] = field(default_factory=dict)
    capture: Capture = field(default_factory=Capture)
    results: list[Any] = field(default_factory=list)  # what the model returned, if it got so far
    changes: Changes = field(default_factory=Changes)
    # What the model keeps in Python, and Python's generators, as they were before the trace.
    python_state: PythonState = field(default_factory=PythonState)
    generators: PythonState = field(default_factory=python_generators)
    # For each storage that an operator may have shared without declaring so, that operator's name.
    undeclared_views: dict[object, str] = field(default_factory=dict)
    # The names of those operators whose storage was then written to.
    written_views: set[str] = field(default_factory=set)

    @property
    def is_strict(self) -> bool:
        return bool(self.options.get("strict", True))

    def attempt(self, widened: dict[ExampleAxis, int]) -> Export:
        """A fresh attempt at this export, with these sizes in place of the example's."""
        attempt = Export(self.model, self.call, self.spec, self.specs, self.options, widened)
        attempt.capture.runs_the_model = not (self.is_strict or isinstance(self.model, Local))
        attempt.python_state.add("", self.users_model)
        return attempt

    @functools.cached_property
    def users_model(self) -> torch.nn.Module:
        """The model as it was given, where torch gets a rank's module of plain tensors."""
        return self.model.original() if isinstance(self.model, Local) else self.model

    @functools.cached_property
    def meta_device(self) -> torch.device | None:
        """The device that the model's weights stand for, if they are on the meta device."""
        inputs = (leaf.value for leaf in self.call.leaves())
        return meta_weights.device_of_inputs(tensors_in(self.model), inputs)

    @functools.cached_property
    def axes(self) -> list[ExampleAxis]:
        return [
            ExampleAxis(node, index, dim)
            for node, spec in self.specs.items()
            if node.kind is Kind.TENSOR and not node.value.is_nested
            for index, dim in axes_of(spec).items()
            if dim is not None
        ]

    @property
    def code(self) -> CodeThatRan:
        """The model's functions that have run. A rank's model runs in its first trace."""
        return self.model.code() if isinstance(self.model, Local) else self.capture.code

    def runs_its_hooks(self) -> bool:
        """Whether the trace calls the model's forward hooks as Python, and not through dynamo."""
        is_module = isinstance(self.model, torch.nn.Module)
        is_scripted = isinstance(self.model, torch.jit.ScriptModule)
        return is_module and not (is_scripted or self.is_strict)

    def specs_for_torch(self) -> Specs:
        specs = dict(self.specs)
        for axis, dim in self.stand_ins.items():
            specs[axis.node] = axes_of(specs[axis.node]) | {axis.index: dim}
        return specs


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
    """The lock that keeps two threads from tracing at once."""
    return _tracing
