"""The state of a `load` in progress, through which the hooks of this folder find their work."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..._errors import StructureError
from ..._patches import TABLE, patcher

TRUST = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"


class Unsafe(StructureError):
    """Something in a file that could run code. It is no `RuntimeError`, which torch would catch."""


@dataclass
class Loading:
    """One call of `load` on a file that is not trusted."""

    # Whether each program has our size contract, so that torch's guards need not be compiled.
    has_contracts: bool = False
    # The classes that the file's registered pytree nodes are made of.
    classes: set[type] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)  # the models that AOTInductor has compiled
    hides_libraries: bool = True


current: ContextVar[Loading | None] = ContextVar("loading", default=None)


def is_trusted() -> bool:
    """Return whether the user has switched the checks off, by the variable of `torch.load`."""
    return os.environ.get(TRUST, "").lower() in ("1", "y", "yes", "true")


@contextmanager
def vetted(loading: Loading) -> Iterator[None]:
    """Check what torch reads within the block, in this thread."""
    is_off = is_trusted() or patcher.is_left_out(TABLE.patches["inert-files"])
    token = current.set(None if is_off else loading)
    try:
        with patcher.hooked("inert-files"):
            reason = patcher.why_skipped("inert-files")
            if reason and not is_off:
                raise Unsafe(f"the shim cannot check files on this torch ({reason})")
            yield
    finally:
        current.reset(token)
