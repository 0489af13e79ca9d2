"""Keep the example inputs apart from each other, and as the caller left them."""

from __future__ import annotations

import itertools
import logging
from typing import Any

import torch

from .._structure.call import bind
from .._structure.snapshot import preserved
from ._types import Original

_log = logging.getLogger("shim")


def separate(
    export: Original, mod: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    """The tracers tell tensors apart by identity, the model's own weights among them."""
    call = bind(mod, args, kwargs)
    seen = set(map(id, _tensors_of(mod)))
    copies = {}
    for node in call.tensors():
        if id(node.value) in seen:
            _log.debug("%s: %s: copied, because the tensor is used twice", call.title, node.path)
            copies[node] = _copy(node.value)
        seen.add(id(node.value))
    if copies:
        args, kwargs = call.values(copies)
    return export(mod, args, kwargs, *rest, **options)


def keep_marks(
    export: Original, mod: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    with preserved(node.value for node in bind(mod, args, kwargs).tensors()):
        return export(mod, args, kwargs, *rest, **options)


def keep_containers(
    trace: Original, f: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    """Restore them right after dynamo, because the rest of export flattens them again."""
    with preserved(node.value for node in bind(f, args, kwargs).nodes() if node.type is not None):
        return trace(f, args, kwargs, *rest, **options)


def _tensors_of(model: Any) -> list[Any]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else []
    holders = (part for each in modules for part in (vars(each), each._parameters, each._buffers))
    values = itertools.chain.from_iterable(holder.values() for holder in holders)
    return [value for value in values if isinstance(value, torch.Tensor)]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    # With the marks of `torch._dynamo.mark_dynamic`, and sets of its own for export to write to.
    for name, value in vars(tensor).items():
        if name.startswith("_dynamo_"):
            setattr(copy, name, set(value) if isinstance(value, set) else value)
    return copy
