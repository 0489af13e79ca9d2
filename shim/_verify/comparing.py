"""Find the state behind a callable that `verify` is given, and run it without changing that."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch

from .._arguments.call import Call
from .._arguments.snapshot import contents_of
from .._arguments.tree import TreeNode
from .._program.calls import CallCheck
from .._sizes.internals import is_users
from .._trials import running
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
        roots = _modules_behind(function)
        tensors = [each for root in roots for each in running.tensors_in(root)]
        subject = running.of_modules(function, roots, tensors)
    by_path = {node.path: inputs[node] for node in call.tensors()}
    results, state, changed = running.run(subject, call.rebuilt(inputs), by_path)
    # A builder's program has the model under the name `root`.
    state = {name.removeprefix("root."): each for name, each in state.items()}
    return Outcome(results, state, {name.removeprefix("root.") for name in changed})


def _modules_behind(function: object) -> list[torch.nn.Module]:
    """The modules that a callable is, holds or names, also through the functions beside it."""
    seen = {id(function): function}
    pending = [function]
    while pending:
        new = {id(each): each for each in _held_by(pending.pop()) if id(each) not in seen}
        seen |= new
        pending += new.values()
    return [each for each in seen.values() if isinstance(each, torch.nn.Module)]


def _held_by(value: object) -> list[object]:
    if isinstance(value, torch.nn.Module | torch.Tensor | type | ModuleType):
        return []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    if not inspect.isfunction(value):
        return [each for each in contents_of([value]) if isinstance(each, torch.nn.Module)]
    if not is_users(value.__code__.co_filename):
        return [getattr(value, "__wrapped__", None)]
    variables = inspect.getclosurevars(value)
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    return [*variables.nonlocals.values(), *variables.globals.values(), *defaults]
