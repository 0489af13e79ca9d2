"""Run a model or a program without leaving a trace, and note what it gave and wrote."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from .._arguments.call import Arguments
from .._arguments.snapshot import Snapshot, contents_of
from .._arguments.tree import TreeNode

State = dict[str, torch.Tensor]  # weights and buffers, by name
Copies = dict[int, torch.Tensor]  # a copy of each tensor, by the id of the original


class Subject(NamedTuple):
    """Something to call, with the ways to read its state and to keep that as it is."""

    function: Callable[..., object]
    state: Callable[[], State]
    state_preserved: Callable[[], AbstractContextManager[Copies]]


class Outcome(NamedTuple):
    """What one call has given and written."""

    results: dict[str, Any]  # the output's leaves and the inputs, which may have been written to
    state: State  # weights and buffers, after the call
    changed: set[str]  # the names in `state` that the call changed

    def compared(self, other: Outcome) -> dict[str, Any]:
        """The results to compare, with the state that both sides have and either has changed."""
        names = (self.changed | other.changed) & self.state.keys() & other.state.keys()
        return self.results | {f"{name} after the call": self.state[name] for name in sorted(names)}


def of_modules(
    function: Callable[..., object],
    roots: Sequence[torch.nn.Module],
    may_change: Iterable[torch.Tensor],
) -> Subject:
    """A function whose state is in these modules, and that writes at most to these tensors."""
    modules = [module for root in roots for module in root.modules()]
    holders = Snapshot([*modules, *plain_objects_in(modules)])
    keep = functools.partial(tensors_preserved, list(may_change), holders)
    return Subject(function, functools.partial(_state_of, roots), keep)


def run(subject: Subject, arguments: Arguments, inputs: Mapping[str, torch.Tensor]) -> Outcome:
    """Make one call, and put back the state and the random generators that it has changed.

    `inputs` are the tensors among the arguments, by their paths.
    """
    args, kwargs = arguments
    with subject.state_preserved() as copies, _generators_preserved(), torch.no_grad():
        before = {name: copies.get(id(each), each) for name, each in subject.state().items()}
        output = TreeNode.of(subject.function(*args, **kwargs), "output")
        results = {leaf.path: _copied(leaf.value) for leaf in output.leaves()}
        after = subject.state()
        changed = {name for name in after if not _is_same(after[name], before.get(name))}
        state = after | {name: _copied(after[name]) for name in changed}
    results |= {f"{path} after the call": tensor for path, tensor in inputs.items()}
    return Outcome(results, state, changed)


@contextmanager
def tensors_preserved(
    tensors: Iterable[torch.Tensor], holders: Snapshot | None = None
) -> Iterator[Copies]:
    """Restore the values of tensors, and the attributes of their holders, after the block."""
    parts = [part for each in tensors for part in _plain_parts(each)]
    saved = [(tensor, tensor.detach(), _copied(tensor)) for tensor in parts]
    try:
        yield {id(tensor): values for tensor, _, values in saved}
    finally:
        if holders:
            holders.restore()
        for tensor, memory, values in saved:
            if not tensor.is_set_to(memory):  # the model has assigned to its `.data`
                tensor.data = memory
            if not torch.equal(memory, values):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)


def tensors_in(model: object) -> Iterator[torch.Tensor]:
    """Yield a model's parameters, buffers and tensor attributes."""
    if not isinstance(model, torch.nn.Module):
        return
    for module in model.modules():
        for holder in (vars(module), module._parameters, module._buffers):
            yield from filter(torch.is_tensor, holder.values())


def plain_objects_in(modules: Sequence[torch.nn.Module]) -> list[object]:
    """The plain objects that modules hold, such as a cache, but not what those hold in turn."""
    others = dict, torch.Tensor, torch.nn.Module, type, ModuleType, FunctionType
    held = {id(each): each for each in contents_of(modules) if not isinstance(each, others)}
    return [each for each in held.values() if type(each).__dictoffset__]


@contextmanager
def _generators_preserved() -> Iterator[None]:
    """Restore the random generators of torch, Python and numpy after the block."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.callback(random.setstate, random.getstate())
        numpys = sys.modules.get("numpy.random")
        if numpys:
            stack.callback(numpys.set_state, numpys.get_state())
        yield


def _state_of(roots: Sequence[torch.nn.Module]) -> State:
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for root in roots
        for prefix, module in root.named_modules()
        for name, tensor in (vars(module) | module._parameters | module._buffers).items()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and _is_plain(tensor)
    }


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _is_same(tensor: torch.Tensor, before: torch.Tensor | None) -> bool:
    if before is None or (before.dtype, before.device) != (tensor.dtype, tensor.device):
        return False
    return tensor is before or torch.equal(tensor, before)


def _copied(value: object) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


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
