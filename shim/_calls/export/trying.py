"""Set the model of an export beside its program, to try in eager what its trace cannot tell."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from ..._specs.export.state import Traced
from ..python_state import PythonState
from ..sizes.contract import Contract
from ..sizes.expressions import Shapes
from ..trials import random_weights, subjects
from ..trials.alone import alone
from ..trials.comparison import Pair, Side
from ..trials.running import Subject
from ..trials.trials import Trials
from .changes import Changes
from .state import WatchedExport

_CHANGE_A_CONTAINER = (
    *("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "+="),
    *("append", "extend", "insert", "pop", "popitem", "remove", "update", "setdefault", "clear"),
)


class ModelPair(Pair):
    """The program of an export, with its model for the reference."""

    def __init__(
        self, export: WatchedExport, traced: Traced, has_peers: bool, is_apart: bool
    ) -> None:
        def side(subject: Subject) -> Side:
            function = subject.function
            if has_peers:
                function = alone(function, export.traceable_collectives)
            return Side(subject._replace(function=function), export.call.holding)

        self.export = export
        self.traced = traced
        self.model = export.users_model
        self.state = PythonState({"": self.model})
        states = self.state, export.code.variables
        super().__init__(
            side(subjects.of_program(traced.program, is_apart)),
            side(subjects.of_model(self.model, traced.program, states, is_apart)),
            [leaf.value for leaf in export.call.leaves()],
        )


def trials_of(
    export: WatchedExport, traced: Traced, contract: Contract, *, has_peers: bool
) -> contextlib.closing[Trials[ModelPair]]:
    """Return the trials of an export, for a `with` block. Nothing is made until one runs."""
    example = [leaf.value for leaf in export.call.leaves()]
    make_pair = functools.partial(_model_pair, export, traced, has_peers)
    trials = Trials(traced.program, contract, example, make_pair, runs_python=True)
    trials.can_run &= isinstance(export.users_model, torch.nn.Module)
    return contextlib.closing(trials)


@contextlib.contextmanager
def _model_pair(
    export: WatchedExport, traced: Traced, has_peers: bool, is_apart: bool
) -> Iterator[ModelPair]:
    """Put the model back as it was before the trace, which is the state that the program has."""
    with contextlib.ExitStack() as stack:
        if not is_apart:
            stack.callback(PythonState({"": export.users_model}).restore)
            stack.callback(export.code.variables.as_now().restore)
        export.python_state.restore()
        export.code.variables.restore()
        programs = [traced.program]
        stack.enter_context(
            random_weights.for_meta_weights(export.meta_device, programs, export.users_model)
        )
        yield ModelPair(export, traced, has_peers, is_apart)


def note_changes(export: WatchedExport, traced: Traced, trials: Trials[ModelPair]) -> None:
    """Find what the model assigns to, where the trace has not called its hooks."""
    is_changeable = any(node.type not in (None, tuple) for node in export.call.nodes())
    may_change = is_changeable and export.code.mentions(*_CHANGE_A_CONTAINER)
    specs = traced.program.graph_signature.input_specs
    stores = [f".{spec.target.rpartition('.')[2]} =" for spec in specs if spec.target]
    may_assign = bool(stores) and export.code.mentions("setattr", "register_buffer", *stores)
    # A TorchScript module takes no forward hooks.
    takes_hooks = not isinstance(export.users_model, torch.jit.ScriptModule)
    if (may_change or may_assign) and takes_hooks and trials.can_run and trials.usual_call:
        shapes, seed, _ = trials.usual_call
        is_static = not trials.contract.axes
        export.changes = trials.run(_changes_at, shapes, seed, is_static) or export.changes


def _changes_at(pair: ModelPair, shapes: Shapes, seed: int, is_static: bool) -> Changes:
    changes = Changes()
    noted = changes.noted(pair.model, pair.export.call, pair.state, knows_numbers=is_static)
    pair.reference.within(lambda: noted).run(subjects.inputs_at(pair.example, shapes, seed))
    return changes
