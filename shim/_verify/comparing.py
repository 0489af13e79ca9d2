"""Run a model or a program without leaving a trace, and note what it gave and wrote."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .._arguments.call import Arguments, Call
from .._arguments.snapshot import contents_of, preserved
from .._arguments.tree import TreeNode, build
from .._compat import Leaf
from .._export.examples import tensors_of
from .._program.calls import CallCheck
from .._sizes.internals import is_users


class Outcome(NamedTuple):
    """What one call has given and written."""

    results: dict[str, Leaf]  # the output's leaves and the inputs, which may have been written to
    state: dict[str, torch.Tensor]  # after the call, by name
    changed: set[str]  # those of the state that the call changed

    def compared(self, other: Outcome) -> dict[str, Leaf]:
        """The results to compare, with the state that both sides have and either has changed."""
        names = (self.changed | other.changed) & self.state.keys() & other.state.keys()
        return self.results | {f"{name} after the call": self.state[name] for name in sorted(names)}


class Judgement(NamedTuple):
    """Why compiled code differs from its program in one call."""

    fault: str | None  # the first operator that is wrong
    results: dict[str, Leaf]  # the program's in eager, if compiled code only rounds them otherwise


class CompiledFunction(ABC):
    """What `verify` asks of compiled code, which keeps its state outside torch."""

    _check: CallCheck

    @abstractmethod
    def _state(self) -> dict[str, torch.Tensor]: ...

    @abstractmethod
    def _state_preserved(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _judge(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Judgement:
        """Compare this call with the program, as the check of `compile_iree` does."""


def run(function: Callable[..., object], call: Call, inputs: dict[TreeNode, Leaf]) -> Outcome:
    """Make one call, and put back the state and the random seed that it has changed."""
    args, kwargs = arguments(call, inputs)
    with _state_preserved(function) as kept, torch.random.fork_rng(devices=[]), torch.no_grad():
        before = {name: kept.get(id(each), each) for name, each in _state_of(function).items()}
        output = build(function(*args, **kwargs), "output")
        results = {leaf.path: _copied(leaf.value) for leaf in output.leaves()}
        after = _state_of(function)
        changed = {name for name in after if not _is_same(after[name], before.get(name))}
        state = after | {name: _copied(after[name]) for name in changed}
    results |= {f"{node.path} after the call": inputs[node] for node in call.tensors()}
    return Outcome(results, state, changed)


def arguments(call: Call, inputs: dict[TreeNode, Leaf]) -> Arguments:
    """The call as `(args, kwargs)` in new containers, with these inputs."""
    return call.split([node.rebuild(inputs) for node in call.arguments])


def _state_of(function: object) -> dict[str, torch.Tensor]:
    """The weights and buffers by name, without the `root` that a builder's program adds."""
    if isinstance(function, CompiledFunction):
        state = function._state()
    else:
        state = {
            f"{prefix}.{name}".lstrip("."): tensor
            for root in _modules_behind(function)
            for prefix, module in root.named_modules()
            for name, tensor in (vars(module) | module._parameters | module._buffers).items()
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and _is_plain(tensor)
        }
    return {name.removeprefix("root."): each for name, each in state.items()}


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta


def _is_same(tensor: torch.Tensor, before: torch.Tensor | None) -> bool:
    if before is None or (before.dtype, before.device) != (tensor.dtype, tensor.device):
        return False
    return tensor is before or torch.equal(tensor, before)


def _copied(value: object) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextmanager
def _state_preserved(function: object) -> Iterator[dict[int, torch.Tensor]]:
    """Restore the state after the block. Yields a copy of each tensor, by its id."""
    if isinstance(function, CompiledFunction):
        with function._state_preserved():
            yield {}
        return
    roots = _modules_behind(function)
    tensors = [part for root in roots for each in tensors_of(root) for part in _plain_parts(each)]
    saved = [(tensor, _copied(tensor)) for tensor in tensors]
    try:
        with preserved(module for root in roots for module in root.modules()):
            yield {id(tensor): before for tensor, before in saved}
    finally:
        for tensor, before in saved:
            if not torch.equal(tensor, before):
                tensor.detach().copy_(before)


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


def _plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain tensors inside a subclass, which may be unable to copy or compare itself."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        if _is_plain(tensor):
            yield tensor
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            part = getattr(tensor, name)
            if torch.is_tensor(part):
                yield from _plain_parts(part)
    elif _is_plain(tensor) and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            plain = tensor.as_subclass(torch.Tensor)
        yield plain
