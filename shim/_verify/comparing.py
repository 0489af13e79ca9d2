"""Run a callable that `verify` is given, compiled or not, without changing its state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._arguments.call import Call
from .._arguments.tree import TreeNode
from .._program.calls import CallCheck
from .._trials import running, subjects
from .._trials.running import Copies, Outcome, Subject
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
    if isinstance(function, CompiledFunction):
        subject = Subject(function, function._state, function._state_preserved)
    else:
        subject = subjects.of_callable(function)
    by_path = {node.path: inputs[node] for node in call.tensors()}
    results, state, changed = running.run(subject, call.rebuilt(inputs), by_path)
    # A builder's program has the model under the name `root`.
    state = {name.removeprefix("root."): each for name, each in state.items()}
    return Outcome(results, state, {name.removeprefix("root.") for name in changed})
