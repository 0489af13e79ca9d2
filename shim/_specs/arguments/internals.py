"""The private names of torch that only this folder needs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..._compat import is_fake


def is_opaque_type(cls: type) -> bool:
    """Return whether the user has told torch to pass instances of a class through unread."""
    registry = sys.modules.get("torch._library.opaque_object")
    return bool(getattr(registry, "is_opaque_type", lambda _: False)(cls))


@contextmanager
def mode_for(tensor: torch.Tensor) -> Iterator[None]:
    """Let a real tensor be computed with, although the caller is under a fake mode."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    if is_fake(tensor):
        yield
    else:
        with unset_fake_temporarily():
            yield
