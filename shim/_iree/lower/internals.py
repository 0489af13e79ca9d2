"""The private names of torch that only this folder needs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    pass

from ..._compat import Original

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def composite_kernel(operator: Any) -> Original | None:
    """The function that computes an operator from other operators, if it is a composite."""
    if not operator.has_kernel_for_dispatch_key(COMPOSITE):
        return None
    kernel: Original | None = operator.py_kernels.get(COMPOSITE)
    return kernel or (lambda *args, **kwargs: operator._op_dk(COMPOSITE, *args, **kwargs))


def always_decomposes(operator: Any) -> bool:
    """Whether `run_decompositions` breaks the operator up, whatever table it is given."""
    return bool(operator._schema.is_mutable or torch._C.DispatchKey.Autograd in operator.py_kernels)
