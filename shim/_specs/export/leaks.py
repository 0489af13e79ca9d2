"""Take out of the model, and out of torch, what a trace has left there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ... import _compat
from ..._patches.steps import no_context, step
from ..arguments.snapshot import contents_of, preserved
from . import internals


@step("leaked-tracing", otherwise=no_context)
@contextmanager
def undone(model: object) -> Iterator[None]:
    """Undo what a trace within the block leaves in the model and in torch's hooks.

    If a fake value has leaked, all that the run stored goes: a cache, and the flag beside it.
    """
    hooks = internals.buffer_registration_hooks()
    before = set(hooks)
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    leaks: list[Any] = []

    def is_leak(value: object) -> bool:
        is_fake = _is_fake(value)
        if is_fake:
            leaks.append(value)
        return is_fake

    try:
        with ExitStack() as stack:
            stack.enter_context(preserved(modules, only_if=lambda x: bool(leaks) or is_leak(x)))
            # Other code may share such an object, so it is restored only if it holds a fake.
            for each in _plain_objects_in(modules):
                stack.enter_context(preserved([each], only_if=is_leak))
            yield
    finally:
        for key in hooks.keys() - before:
            if getattr(hooks[key], "__module__", "").startswith("torch."):
                del hooks[key]


def _plain_objects_in(modules: list[torch.nn.Module]) -> list[object]:
    """Find the plain objects that modules hold directly, such as a cache."""
    others = dict, torch.Tensor, torch.nn.Module, type, ModuleType, FunctionType
    held = {id(each): each for each in contents_of(modules) if not isinstance(each, others)}
    return [each for each in held.values() if type(each).__dictoffset__]


def _is_fake(value: object) -> bool:
    leaves = [each for leaf in pytree.tree_leaves(value) for each in _with_attributes(leaf)]
    return any(map(_compat.is_traced, leaves))


def _with_attributes(value: object) -> list[Any]:
    return [value, *pytree.tree_leaves(list(getattr(value, "__dict__", {}).values()))]
