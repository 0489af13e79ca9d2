"""What this layer observes during an export, and the hooks inside the tracer write to."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch

from ..._specs.arguments.tensors import tensors_in
from ..._specs.export.state import Export, Traced, current
from ..program import meta_weights
from ..program.reads import Reads
from ..program.record import Record
from ..python_state import PythonState
from ..sizes.capture import Capture
from ..sizes.code import CodeThatRan
from ..trials.running import python_generators
from .changes import Changes


@dataclass
class WatchedExport(Export):
    """An export whose trace is observed."""

    capture: Capture = field(default_factory=Capture)
    changes: Changes = field(default_factory=Changes)
    # What the model keeps in Python, and Python's generators, as they were before the trace.
    python_state: PythonState = field(default_factory=PythonState)
    generators: PythonState = field(default_factory=python_generators)
    # For each storage that an operator may have shared without declaring so, that operator's name.
    undeclared_views: dict[object, str] = field(default_factory=dict)
    # The names of those operators whose storage was then written to.
    written_views: set[str] = field(default_factory=set)

    @staticmethod
    def in_progress() -> WatchedExport | None:
        export = current.get()
        return export if isinstance(export, WatchedExport) else None

    @functools.cached_property
    def meta_device(self) -> torch.device | None:
        """The device that the model's weights stand for, if they are on the meta device."""
        inputs = (leaf.value for leaf in self.call.leaves())
        return meta_weights.device_of_inputs(tensors_in(self.model), inputs)

    # A subclass that gives torch another module than the user's overrides the rest.

    @property
    def users_model(self) -> torch.nn.Module:
        return self.model

    @property
    def runs_the_model(self) -> bool:
        """Whether torch's trace runs the user's `forward` as Python."""
        return not self.is_strict

    @property
    def code(self) -> CodeThatRan:
        """The model's functions that have run."""
        return self.capture.code

    def earlier_reads(self) -> Reads | None:
        """Return what the model has read of its inputs in a trace before torch's."""
        return None

    def before_trials(self, record: Record, traced: Traced) -> Record:
        """Return the record with what the trials need to know."""
        return record

    def after_trials(self, record: Record) -> Record:
        """Return the record as it is to be stored."""
        return record

    @staticmethod
    def traceable_collectives() -> AbstractContextManager[object]:
        """Return a context in which eager code calls the collectives that a graph would hold."""
        return nullcontext()
