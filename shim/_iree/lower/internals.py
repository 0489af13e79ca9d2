"""The private names of torch that only this folder needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._decomp import decomposition_table

from ..._compat import Operator

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
aten = torch.ops.aten

# IREE's dialect lacks these, and its importer or its first pass turns them into others.
RENAMED_BY_IREE = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten.lift_fresh_copy.default,
    aten.empty.memory_format,
)


def composite_kernel(operator: Operator) -> Callable[..., Any] | None:
    """Return the function that computes an operator from other operators, if it is a composite."""
    if not operator.has_kernel_for_dispatch_key(_COMPOSITE):
        return None
    return operator.py_kernels.get(_COMPOSITE) or functools.partial(operator._op_dk, _COMPOSITE)


def registered_decomposition(operator: Operator) -> Callable[..., Any] | None:
    """Return torch's decomposition of an operator of aten, or aten's spelling of one of prims."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    return decomposition_table.get(operator)


@contextmanager
def without_onednn() -> Iterator[None]:
    """Keep a decomposition from choosing a kernel of oneDNN, as that of an LSTM would."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def is_torchs(function: Callable[..., Any]) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch.")
