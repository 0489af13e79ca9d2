"""Run a callable that `verify` is given, compiled or not, without changing its state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._calls.fields import copied_arguments
from .._calls.program.calls import CallCheck
from .._calls.trials import running, subjects
from .._calls.trials.running import Copies, Outcome, Subject
from .._specs.arguments.call import Call
from .._specs.arguments.tree import TreeNode
from .verdict import Verdict


class CompiledFunction(ABC):
    """What `verify` asks of compiled code, which keeps its state outside torch."""

    _check: CallCheck

    @abstractmethod
    def _state(self) -> dict[str, torch.Tensor]: ...

    @abstractmethod
    def _state_preserved(self) -> AbstractContextManager[Copies]: ...

    @abstractmethod
    def _judge(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Verdict:
        """Compare this call with the program, as the check of `compile_iree` does."""


def run(function: Callable[..., object], call: Call, inputs: dict[TreeNode, Any]) -> Outcome:
    """Make one call with these inputs, and put back the state that it has changed."""
    return _run(_subject_of(function), call, inputs)


def run_in_a_row(
    function: Callable[..., object], call: Call, calls: Iterable[dict[TreeNode, Any]]
) -> list[Outcome | Exception]:
    """Make calls until one fails, each from the state that the last has left. Then restore that."""
    subject = _subject_of(function)
    outcomes: list[Outcome | Exception] = []
    with subject.state_preserved(), running.generators_preserved():
        try:
            for inputs in calls:
                outcomes.append(_run(subject.unrestored(), call, inputs))
        except Exception as error:
            outcomes.append(error)
    return outcomes


def _subject_of(function: Callable[..., object]) -> Subject:
    if isinstance(function, CompiledFunction):
        return Subject(function, function._state, function._state_preserved)
    return subjects.of_callable(function)


def _run(subject: Subject, call: Call, inputs: dict[TreeNode, Any]) -> Outcome:
    by_path = {node.path: inputs[node] for node in call.tensors()}
    # What flattening drops from a node, such as a cache's length, suits only its own sizes.
    is_resized = any(inputs[node].shape != node.value.shape for node in call.tensors())
    arguments = call.rebuilt(inputs) if is_resized else call.split(copied_arguments(call, inputs))
    outcome = running.run(subject, arguments, by_path)
    # A builder's program has the model under the name `root`.
    state = {name.removeprefix("root."): each for name, each in outcome.state.items()}
    return outcome._replace(state=state, changed={x.removeprefix("root.") for x in outcome.changed})
