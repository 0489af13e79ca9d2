"""Run a model or a program, note what it gave and wrote, and put its state back."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from ..._specs.arguments.call import Arguments
from ..._specs.arguments.tree import TreeNode
from ..python_state import PythonState

State = dict[str, torch.Tensor]  # weights and buffers, by name
Copies = dict[int, torch.Tensor]  # a copy of each tensor, by the id of the original
_PLAIN_CLASSES = frozenset({torch.Tensor, torch.nn.Parameter})


class Subject(NamedTuple):
    """Something to call, with the ways to read its state and to keep that as it is."""

    function: Callable[..., object]
    state: Callable[[], State]
    state_preserved: Callable[[], AbstractContextManager[Copies]]
    is_alone: bool = True  # whether the random generators are put back after each call

    def unrestored(self) -> Subject:
        """Return the function for calls in a row, of which only the results are noted."""
        return self._replace(state=dict, state_preserved=lambda: nullcontext({}), is_alone=False)


class Outcome(NamedTuple):
    """What one call has given and written."""

    results: dict[str, Any]  # the output's leaves and the inputs, which may have been written to
    state: Mapping[str, torch.Tensor] = {}  # weights and buffers, after the call
    changed: Set[str] = frozenset()  # the names in `state` that the call changed
    is_random: bool = False  # whether it has drawn from one of torch's generators

    def compared(self, other: Outcome) -> dict[str, Any]:
        """Return the results to compare, and the shared state that either side has changed."""
        names = (self.changed | other.changed) & self.state.keys() & other.state.keys()
        return self.results | {f"{name} after the call": self.state[name] for name in sorted(names)}


class StateLost(BaseException):
    """A call has written to a tensor of which there is no copy. No later call can be trusted."""


class SavedState:
    """The values of some tensors, and some state in Python, to return to after each call."""

    def __init__(
        self,
        copied: Iterable[torch.Tensor],
        watched: Iterable[torch.Tensor] = (),
        python: Iterable[PythonState] = (),
    ) -> None:
        """Take a snapshot. The `watched` tensors are too large to copy, and must not change."""
        self._python = list(python)
        self._copies = {x: _copied(x) for each in copied for x in _plain_parts(each)}
        others = [x for each in watched for x in _plain_parts(each) if x not in self._copies]
        self._versions = {each: each._version for each in others if not each.is_inference()}
        self._memory = {each: each.detach() for each in (*self._copies, *others)}

    @contextmanager
    def preserved(self) -> Iterator[Copies]:
        try:
            yield {id(tensor): values for tensor, values in self._copies.items()}
        finally:
            self._restore()

    def _restore(self) -> None:
        for each in self._python:
            each.restore()
        for tensor, memory in self._memory.items():
            if not tensor.is_set_to(memory):  # the model has assigned to its `.data`
                tensor.data = memory
        for tensor, values in self._copies.items():
            if not torch.equal(tensor, values):
                # Through `.data`, a backward pass that is pending sees no write.
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(values)
        if any(tensor._version != version for tensor, version in self._versions.items()):
            raise StateLost


def of_modules(
    function: Callable[..., object], roots: Sequence[torch.nn.Module], saved: SavedState
) -> Subject:
    """Return a function whose state is in these modules."""
    named = [each for root in roots for each in root.named_modules()]
    return Subject(function, functools.partial(_state_of, named), saved.preserved)


def run(subject: Subject, arguments: Arguments, inputs: Mapping[str, torch.Tensor]) -> Outcome:
    """Make one call, and put back the state and the random generators that it has changed.

    `inputs` are the tensors among the arguments, by their paths.
    """
    args, kwargs = arguments
    generators = generators_preserved() if subject.is_alone else nullcontext()
    with subject.state_preserved() as copies, generators, torch.no_grad():
        before = {name: copies.get(id(each), each) for name, each in subject.state().items()}
        chance = generator_states()
        output = TreeNode.of(subject.function(*args, **kwargs), "output")
        is_random = chance != generator_states()
        results = {leaf.path: _copied(leaf.value) for leaf in output.leaves()}
        after = subject.state()
        changed = {name for name in after if not _is_same(after[name], before.get(name))}
        state = after | {name: _copied(after[name]) for name in changed}
    results |= {f"{path} after the call": tensor for path, tensor in inputs.items()}
    return Outcome(results, state, changed, is_random)


def torch_generators() -> list[torch.Generator]:
    """Return the default generator of the CPU, and of each GPU once CUDA is in use."""
    of_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *of_gpus]


def generator_states() -> list[list[int]]:
    return [each.get_state().tolist() for each in torch_generators()]


def python_generators() -> PythonState:
    """Return the state of the generators behind the functions of `random` and `numpy.random`."""
    functions = {"random": random.random, "numpy.random": sys.modules.get("numpy.random")}
    functions["numpy.random"] = getattr(functions["numpy.random"], "get_state", None)
    return PythonState({name: getattr(each, "__self__", None) for name, each in functions.items()})


@contextmanager
def generators_preserved() -> Iterator[None]:
    """Restore the random generators of torch, Python and numpy after the block."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    pythons = python_generators()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        pythons.restore()


def _state_of(modules: Sequence[tuple[str, torch.nn.Module]]) -> State:
    holders: list[tuple[str, dict[str, Any]]] = [
        (prefix, holder)
        for prefix, module in modules
        for holder in (vars(module), module._parameters, module._buffers)
    ]
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, holder in holders
        for name, tensor in holder.items()
        if type(tensor) in _PLAIN_CLASSES and _is_plain(tensor)
    }


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)


def _is_same(tensor: torch.Tensor, before: torch.Tensor | None) -> bool:
    if tensor is before:
        return True
    if before is None or (before.dtype, before.device) != (tensor.dtype, tensor.device):
        return False
    return torch.equal(tensor, before)


def _copied(value: object) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the plain tensors inside a subclass, which may be unable to copy or compare itself."""
    if type(tensor) in _PLAIN_CLASSES:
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
