"""Make a callable that `verify` is given, compiled or not, one side of a comparison."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from .._calls.fields import copied_arguments
from .._calls.program.calls import CallCheck
from .._calls.trials import subjects
from .._calls.trials.comparison import Side
from .._calls.trials.kernels import WithSafeKernels
from .._calls.trials.running import Copies, Subject
from .._specs.arguments.call import Arguments, Call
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


def side_of(function: Callable[..., object], call: Call) -> Side:
    """Return a side that calls a function like `call`, and leaves its state as it is."""
    if isinstance(function, CompiledFunction):
        subject = Subject(function, function._state, function._state_preserved)
    else:
        subject = subjects.of_callable(function)

    def state() -> dict[str, torch.Tensor]:
        # A builder's program has the model under the name `root`.
        return {name.removeprefix("root."): each for name, each in subject.state().items()}

    paths = [leaf.path for leaf in call.leaves()]
    return Side(subject._replace(state=state), functools.partial(_arguments, call), paths)


def raise_unless_safe(side: Side, leaves: Sequence[object]) -> None:
    """Raise, as the CPU would, if a call would assert on a GPU. That would end all use of it."""
    if any(torch.is_tensor(each) and each.is_cuda for each in leaves):
        with suppress(NotImplementedError):  # `cond` does not run under a mode
            side.within(WithSafeKernels).run(leaves)


def _arguments(call: Call, leaves: Sequence[Any]) -> Arguments:
    inputs = dict(zip(call.leaves(), leaves, strict=True))
    # What flattening drops from a node, such as a cache's length, suits only its own sizes.
    is_resized = any(inputs[node].shape != node.value.shape for node in call.tensors())
    return call.rebuilt(inputs) if is_resized else call.split(copied_arguments(call, inputs))
