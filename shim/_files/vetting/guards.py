"""Keep the strings and the keys of a call out of the code that `module()` writes for its guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..._errors import made_by
from . import expressions
from .loading import Unsafe


def without_code(
    write_guards: Callable[..., Any],
    placeholders: Sequence[torch.fx.Node],
    range_constraints: object,
    paths_for_placeholders: Sequence[pytree.KeyPath],
) -> object:
    """Leave out each string that would end its quotes. The shim's own check compares strings."""
    kept = []
    for node, path in zip(placeholders, paths_for_placeholders, strict=False):
        value = node.meta.get("val")
        if not expressions.is_guard(f"L{pytree.keystr(path)}"):
            reason = f"torch cannot write a guard for the input {pytree.keystr(path)!r:.200}"
            raise Unsafe(f"{reason}\n{made_by('quoted-guards')}")
        if not isinstance(value, str) or (expressions.is_quotable(value) and "'" not in value):
            kept.append((node, path))
    return write_guards([x for x, _ in kept], range_constraints, [x for _, x in kept])
