"""Compare two values exactly."""

from __future__ import annotations

import torch

from .._compat import has_values


def same_values(one: object, other: object) -> bool:
    """Return whether two tensors or constants are known to be equal. NaN equals NaN."""
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return type(one) is type(other) and repr(one) == repr(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype) or not has_values(one, other):
        return False
    other = other.to(one.device)
    if torch.equal(one, other):
        return True
    nans = one.isnan()
    return bool(nans.any() and ((one == other) | (nans & other.isnan())).all())
