"""Take out of the model, and out of torch, what a trace has left there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _torch
from .._arguments.snapshot import preserved
from .._patches import mends


@contextmanager
def undone(model: object) -> Iterator[None]:
    """If a fake value has leaked, all that the run stored goes: a cache, and the flag beside it."""
    if not mends("leaked-tracing"):
        yield
        return
    hooks = _torch.buffer_registration_hooks()
    before = set(hooks)
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    try:
        with preserved(modules, only_if=_is_fake):
            yield
    finally:
        for key in hooks.keys() - before:
            if getattr(hooks[key], "__module__", "").startswith("torch."):
                del hooks[key]


def _is_fake(value: Any) -> bool:
    leaves = [each for leaf in pytree.tree_leaves(value) for each in _with_attributes(leaf)]
    return any(map(_torch.is_traced, leaves))


def _with_attributes(value: Any) -> list[Any]:
    return [value, *pytree.tree_leaves(list(getattr(value, "__dict__", {}).values()))]
