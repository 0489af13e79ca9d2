"""A model and a program as subjects of a trial, and the inputs to try them on."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ... import _compat
from ..._specs.arguments.snapshot import contents_of
from ..._specs.arguments.tensors import resized, tensors_in
from ..._specs.programs.inputs import traced_inputs
from ..graph.running import graph_inputs, run_graph
from ..program.weights import Weights
from ..python_state import PythonState
from ..sizes.expressions import Shapes
from ..sizes.internals import is_users
from ..sizes.shape_env import Symbols
from . import running
from .running import SavedState, Subject

_SMALL_WEIGHT = 2**14  # elements


def of_model(
    model: torch.nn.Module,
    program: ExportedProgram,
    python: Sequence[PythonState],
    is_apart: bool,
) -> Subject:
    """Make a subject of a model and its Python state. `is_apart` is true in a forked child."""
    weights = Weights(program)
    written = weights.written()
    own = [*model.named_parameters(), *model.named_buffers()]
    certain = [*written.values(), *(tensor for name, tensor in own if name in written)]
    kept = [tensor for each in python for tensor in each.tensors.values()]
    held = [*tensors_in(model), *weights.values(), *kept]
    return running.of_modules(model, [model], _saved(certain, held, is_apart, python))


def of_program(program: ExportedProgram, is_apart: bool) -> Subject:
    """Return the graph of a program, which checks no call."""
    state = Weights(program)
    # Only the statistics of a norm are written with no schema to say so, and those are buffers.
    buffers = [each for each in state.values() if not isinstance(each, torch.nn.Parameter)]
    saved = _saved(state.written().values(), buffers, is_apart)
    plain = {name: x for name, x in state.items() if type(x) in (torch.Tensor, torch.nn.Parameter)}
    return Subject(functools.partial(_call_graph, program), plain.copy, saved.preserved)


def of_callable(function: Callable[..., object]) -> Subject:
    """Return any function, whose state is in the modules that it is, holds or names."""
    roots = _modules_behind(function)
    python = PythonState({str(number): each for number, each in enumerate(roots)})
    tensors = [each for root in roots for each in tensors_in(root)]
    saved = SavedState([*tensors, *python.tensors.values()], (), [python])
    return running.of_modules(function, roots, saved)


def example_of(program: ExportedProgram) -> list[Any]:
    """Return the leaves of a program's example. For a file that holds none, they are zeros."""
    if program.example_inputs:
        return pytree.tree_leaves(program.example_inputs)
    inputs = traced_inputs(program)
    leaves: list[Any] = []
    for value, shape in zip(inputs, Symbols(inputs).example, strict=True):
        if isinstance(value, torch.Tensor):
            leaves.append(torch.zeros(shape, dtype=value.dtype, device=value.device))
        else:
            leaves.append(shape[0] if shape else value)
    return leaves


def resized_to(example: Sequence[Any], shapes: Shapes) -> list[Any]:
    """New leaves with the example's values, in which a dynamic int counts as one axis."""
    leaves = zip(inputs_at(example, shapes), shapes, strict=True)
    return [shape[0] if shape and type(leaf) is int else leaf for leaf, shape in leaves]


def inputs_at(example: Sequence[Any], shapes: Shapes, seed: int = 0) -> list[Any]:
    """New leaves of these shapes. They have the example's values, or with a seed random ones."""
    leaves = []
    for number, (leaf, shape) in enumerate(zip(example, shapes, strict=True)):
        if isinstance(leaf, torch.Tensor):
            # Each leaf has its own numbers, which stay the same while another's size changes.
            generator = torch.Generator().manual_seed(seed * len(example) + number)
            fresh = resized(leaf, dict(enumerate(shape))).detach()
            leaves.append(fresh.copy_(_random_like(leaf, shape, generator)) if seed else fresh)
        else:
            leaves.append(leaf)
    return leaves


@contextmanager
def as_when_traced() -> Iterator[None]:
    """Run in eager, quietly, and let a library that asks take the way that it took in the trace."""
    with _compat.without_tracers(), _compat.flagged_as_exporting(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _random_like(
    example: torch.Tensor, shape: Sequence[int], generator: torch.Generator
) -> torch.Tensor:
    """Random values. Integers may be indices, so they stay within the example's range."""
    if example.is_floating_point() or example.is_complex():
        return torch.randn(shape, generator=generator, device="cpu")
    values = example.long()
    least = int(values.min()) if values.numel() else 0
    most = int(values.max()) if values.numel() else 0
    if least == most:
        least = min(least, 0)
        most = max(most, 1)
    return torch.randint(least, min(most, 2**62) + 1, shape, generator=generator, device="cpu")


def _saved(
    written: Iterable[torch.Tensor],
    held: Sequence[torch.Tensor],
    is_apart: bool,
    python: Sequence[PythonState] = (),
) -> SavedState:
    """Copy the tensors that are known to be written, and those that are small, and watch the rest.

    A write that reaches the caller's own memory has to be undone, so such buffers are copied too.
    """

    def is_copied(tensor: torch.Tensor) -> bool:
        is_callers = not is_apart or (_compat.address_of(tensor) and tensor.is_shared())
        is_buffer = not isinstance(tensor, torch.nn.Parameter)
        return tensor.numel() <= _SMALL_WEIGHT or bool(is_callers and is_buffer)

    written = list(written)
    # A view shares the count of writes with its base.
    places = {_storage_of(each) for each in written}
    copied = [each for each in held if is_copied(each) or _storage_of(each) in places]
    return SavedState([*written, *copied], held, python)


def _storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _compat.address_of(tensor) else id(tensor)


def _call_graph(program: ExportedProgram, /, *args: object, **kwargs: object) -> object:
    """Run a program's graph, and store what it returns for its state and its inputs."""
    leaves = pytree.tree_leaves((args, kwargs))
    inputs = graph_inputs(program, leaves, program.state_dict | program.constants)
    return pytree.tree_unflatten(run_graph(program, inputs), program.call_spec.out_spec)


def _modules_behind(function: object) -> list[torch.nn.Module]:
    """Find the modules that a callable is, holds or names, also through functions it names."""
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
