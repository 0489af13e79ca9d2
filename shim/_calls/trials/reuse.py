"""Compute a costly product only once, though a model and its program both do, in several trials.

Trials differ in a few sizes, so most of a large encoder gets the same operands each time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ... import _compat

_COSTLY = frozenset(
    {"mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu"}
)
_LEAST_ELEMENTS = 2**16  # of an operand that is no weight
_MOST_BYTES = 2**30


class _Call(NamedTuple):
    activations: list[torch.Tensor]  # the operands that are no weights
    result: Any
    versions: list[int]  # of all those tensors, which the model may since have written to

    def tensors(self) -> list[torch.Tensor]:
        return [each for each in pytree.tree_leaves(self[:2]) if torch.is_tensor(each)]

    def is_for(self, activations: list[torch.Tensor]) -> bool:
        is_intact = [each._version for each in self.tensors()] == self.versions
        return is_intact and all(map(torch.equal, activations, self.activations))


class ReusingProducts(TorchDispatchMode):
    """Remembers each large product, convolution and attention. No weight or buffer may change."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls: dict[object, list[_Call]] = {}
        self._bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _compat.name_of_function(func) not in _COSTLY or func.namespace != "aten":
            return func(*args, **kwargs or {})
        leaves = pytree.tree_leaves((args, kwargs))
        activations = [each for each in leaves if torch.is_tensor(each) and not _is_weight(each)]
        are_plain = all(type(x) is torch.Tensor and x.layout is torch.strided for x in activations)
        if not are_plain or all(each.numel() < _LEAST_ELEMENTS for each in activations):
            return func(*args, **kwargs or {})
        calls = self._calls.setdefault((func, *(kwargs or ()), *map(_key_of, leaves)), [])
        for call in calls:
            if call.is_for(activations):
                return pytree.tree_map_only(torch.Tensor, torch.clone, call.result)
        call = _Call(activations, func(*args, **kwargs or {}), [])
        if self._bytes < _MOST_BYTES and not any(each.is_inference() for each in call.tensors()):
            calls.append(call._replace(versions=[each._version for each in call.tensors()]))
            self._bytes += sum(each.nbytes for each in call.tensors())
        return call.result


def _is_weight(tensor: torch.Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return type(base) is torch.nn.Parameter and not base.is_inference()


def _key_of(operand: object) -> object:
    if not isinstance(operand, torch.Tensor):
        return operand
    place = (operand.data_ptr(), operand._version) if _is_weight(operand) else None
    return operand.dtype, operand.shape, operand.stride(), place
