"""Let a program be called when one of its sizes depends on several others, as `past + new` does.

Torch compares such a size with the symbolic expression itself, which refuses a valid call or
fixes the sum at its example value. Later releases leave that axis to the operators, as this does.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from ._types import Original


def skip_compound_sizes(check: Original, placeholders: Any, inputs: Any, ranges: Any) -> None:
    if any(map(_is_compound, ranges)) and len(placeholders) == len(inputs):
        placeholders = [
            _as_given(node, value) for node, (_, value) in zip(placeholders, inputs, strict=True)
        ]
    check(placeholders, inputs, ranges)


def _is_compound(expr: Any) -> bool:
    return bool(expr.args) and len(expr.free_symbols) > 1


def _as_given(node: Any, value: Any) -> Any:
    traced = node.meta.get("val")
    if not (torch.is_tensor(traced) and torch.is_tensor(value) and traced.dim() == value.dim()):
        return node
    shape = [
        given if isinstance(size, torch.SymInt) and _is_compound(size.node.expr) else size
        for size, given in zip(traced.shape, value.shape, strict=True)
    ]
    return SimpleNamespace(
        name=node.name, meta={"val": traced.new_empty_strided(shape, [0] * len(shape))}
    )
