"""Run one rank in eager without the others, to compare it with its program.

A real collective would hang a rank that exports alone. So each is faked, and makes a
result of the right shape from this rank's own values. A model and a program that agree under the
fakes compute the same around their collectives.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ... import _compat
from ..._compat import is_dtensor
from ..graph.nodes import COLLECTIVE_NAMESPACES


def alone(
    function: Callable[..., object], traceable: Callable[[], AbstractContextManager[object]]
) -> Callable[..., object]:
    """Wrap a rank's model or program so that it talks to nobody, and returns plain shards.

    `traceable` makes a context in which the model calls the collectives that its program has.
    """

    def run_alone(*args: object, **kwargs: object) -> object:
        with traceable(), _FakeCollectives():  # type: ignore[no-untyped-call]
            return pytree.tree_map(_as_plain, function(*args, **kwargs))

    return run_alone


class _FakeCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # DTensor learns a result's shape from fake tensors.
        if any(each.__name__ not in ("Tensor", "Parameter", "FakeTensor") for each in types):
            return NotImplemented  # a DTensor goes first, and comes back with its shards
        if func.namespace not in COLLECTIVE_NAMESPACES:
            return func(*args, **kwargs or {})
        if func.namespace == "c10d":
            raise NotImplementedError(f"{func} cannot run without the other ranks")
        if _compat.name_of_function(func) in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0]
        on_meta = pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), args)
        results = pytree.tree_map(_made_from, args[0], func(*on_meta, **kwargs or {}))
        if _compat.schema_of(func).is_mutable:
            return pytree.tree_map(torch.Tensor.copy_, args[0], results)
        return results


def _made_from(sent: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Cut or repeat what was sent. It is changed too, so that a missing collective shows."""
    if not sent.numel():
        return sent.new_zeros(like.shape)
    repeated = sent.flatten().repeat(-(-like.numel() // sent.numel()))
    result = repeated[: like.numel()].view(like.shape)
    return result * 1.25 if result.is_floating_point() else result.flip(tuple(range(result.dim())))


def _as_plain(value: Any) -> object:
    value = value.to_local() if is_dtensor(value) else value
    return value.wait() if type(value).__name__ == "AsyncCollectiveTensor" else value
