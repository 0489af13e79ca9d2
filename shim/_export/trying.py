"""Run the model of an export in eager, for what its trace cannot tell."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from .._parallel.alone import alone
from .._sizes.contract import Contract
from .._trials import small_sizes, subjects
from .._trials.comparison import Comparison, Side
from .._trials.running import Outcome, Subject
from .changes import Changes
from .state import Export, Traced

_CHANGE_A_CONTAINER = (
    *("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "+="),
    *("append", "extend", "insert", "pop", "popitem", "remove", "update", "setdefault", "clear"),
)


class Eager:
    """The model and the program of an export, ready to be run. Nothing is made until it is used."""

    def __init__(self, export: Export, traced: Traced, contract: Contract, has_peers: bool) -> None:
        self.export = export
        self.traced = traced
        self.example = [leaf.value for leaf in export.call.leaves()]
        self._contract = contract
        self._has_peers = has_peers
        self._changes = Changes()
        self._module = export.users_model

    @functools.cached_property
    def can_run(self) -> bool:
        is_module = isinstance(self._module, torch.nn.Module)
        return is_module and small_sizes.can_run(self.traced.program, self.example)

    @functools.cached_property
    def model(self) -> Side:
        return self._side(subjects.of_model(self._module, self.traced.program))

    @functools.cached_property
    def small_run(self) -> tuple[list[Any], Outcome | None]:
        """Inputs at the least sizes that take the way of the trace, and what the model gives."""
        shapes = small_sizes.samples_of(self._contract, self.traced.program).smallest()
        watched = self.model._replace(subject=self.model.subject._replace(function=self._watched))
        for seed in (1, 0):  # random values, unless the model needs the example's own
            leaves = subjects.inputs_at(self.example, shapes, seed)
            with contextlib.suppress(Exception):
                return leaves, watched.run(leaves)
        return leaves, None

    def comparison(self) -> Comparison:
        return Comparison(self._side(subjects.of_program(self.traced.program)), self.model)

    def note_changes(self) -> None:
        """Find what the model assigns to, where the trace has not called its hooks."""
        export = self.export
        is_changeable = any(node.type not in (None, tuple) for node in export.call.nodes())
        may_change = is_changeable and export.code.mentions(*_CHANGE_A_CONTAINER)
        specs = self.traced.program.graph_signature.input_specs
        stores = [f".{spec.target.rpartition('.')[2]} =" for spec in specs if spec.target]
        may_assign = bool(stores) and export.code.mentions("setattr", "register_buffer", *stores)
        if (may_change or may_assign) and self.can_run:
            with subjects.as_when_traced():
                _, outcome = self.small_run
            export.changes = self._changes if outcome else export.changes

    def _watched(self, *args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as stack:
            # A TorchScript module takes no forward hooks.
            if not isinstance(self._module, torch.jit.ScriptModule):
                stack.enter_context(self._changes.noted(self._module, self.export.call))
            return self.model.subject.function(*args, **kwargs)

    def _side(self, subject: Subject) -> Side:
        if self._has_peers:
            subject = subject._replace(function=alone(subject.function))
        return Side(subject, self.export.call.holding)
