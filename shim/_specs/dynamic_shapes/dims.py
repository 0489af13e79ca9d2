"""What a spec may say about one axis, whichever release's classes it is written in."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ... import _compat
from ..arguments.tree import TreeNode

Specs = dict[TreeNode, object]  # what a spec says about each leaf of a call


class HintType(enum.Enum):
    """The kinds of hint, named as torch names them."""

    AUTO = enum.auto()
    DYNAMIC = enum.auto()
    STATIC = enum.auto()


@dataclass(frozen=True, repr=False)
class DimHint:
    """`Dim.AUTO`, `Dim.DYNAMIC` or `Dim.STATIC`, where torch lacks it or its bounds."""

    type: HintType
    min: int | None = None
    max: int | None = None

    def __call__(self, min: int | None = None, max: int | None = None) -> DimHint:
        if (min or 0) < 0 or (max is not None and max < (min or 0)):
            raise ValueError(f"{self!r} needs 0 <= min <= max, not min={min}, max={max}")
        return DimHint(self.type, min, max)

    def __repr__(self) -> str:
        bounds = {"min": self.min, "max": self.max}
        given = ", ".join(f"{name}={bound}" for name, bound in bounds.items() if bound is not None)
        return f"Dim.{self.type.name}" + (f"({given})" if given else "")


def as_hint(dim: Any) -> DimHint | None:
    """Return torch's hint, or that of any copy of the shim, in one form, or None for other dims."""
    if type(dim).__name__ not in ("_DimHint", "DimHint"):
        return None
    name = getattr(dim, "type", dim).name  # torch's first hints were members of an enum
    return DimHint(HintType[name], getattr(dim, "min", None), getattr(dim, "max", None))


def is_torch_hint(dim: object) -> bool:
    return isinstance(dim, _compat.HINT_CLASSES)


def is_named(dim: object) -> bool:
    """Return whether it is a `Dim("batch")`, or a dim derived from one."""
    return isinstance(dim, _compat.NamedDim)


def is_dim(dim: object) -> bool:
    return isinstance(dim, (_compat.NamedDim, str)) or type(dim) is int or as_hint(dim) is not None


def is_dynamic(dim: object) -> bool:
    hint = as_hint(dim)
    if hint:
        return hint.type is not HintType.STATIC
    return dim is not None and type(dim) is not int


def must_be_dynamic(dim: object) -> bool:
    """Return whether the dim demands a dynamic axis. `Dim.AUTO` leaves that to the model."""
    hint = as_hint(dim)
    return hint.type is HintType.DYNAMIC if hint else isinstance(dim, (_compat.NamedDim, str))


def name_of(dim: Any) -> str | None:
    """Return the name of a string or of a named dim, or None for a hint or a number."""
    if isinstance(dim, str):
        return dim
    return dim.__name__ if is_named(dim) else None


def root_of(dim: object) -> Any:
    """Return the `half` of `2 * half + 1`. Any other dim is its own root."""
    return getattr(dim, "root", dim)


def derivation(dim: Any) -> tuple[int, int]:
    """Return the factor and the offset that give a dim from its root."""
    return (1, 0) if root_of(dim) is dim else (int(dim.fn(1) - dim.fn(0)), int(dim.fn(0)))


def bounds_of(dim: object) -> tuple[int, int | None]:
    """Return the sizes that a dim declares. As in torch, a minimum up to 2 admits 0 and 1."""
    root = root_of(dim)
    factor, offset = derivation(dim)
    lower = getattr(root, "min", None) or 0
    upper = getattr(root, "max", None)
    return (
        max(0, factor * (int(lower) if lower > 2 else 0) + offset),
        None if upper is None or upper >= sys.maxsize - 1 else factor * int(upper) + offset,
    )


def admits(dim: object, size: int) -> bool:
    lower, upper = bounds_of(dim)
    return lower <= size and (upper is None or size <= upper)


def axes_of(spec: object) -> dict[int, object]:
    """Return an aligned tensor spec as `{axis: dim}`."""
    if isinstance(spec, Mapping):
        return dict(spec)
    return dict(enumerate(spec)) if isinstance(spec, list | tuple) else {}
