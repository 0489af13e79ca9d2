"""What a spec may say about one axis, whichever release's classes it is written in."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.export import dynamic_shapes as torch_dims

_NAMED_DIM = torch_dims.Dim if isinstance(torch_dims.Dim, type) else torch_dims._Dim


class HintType(enum.Enum):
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
    """Torch's hint, or that of any copy of the shim, in one form. None for other dims."""
    if type(dim).__name__ not in ("_DimHint", "DimHint"):
        return None
    name = getattr(dim, "type", dim).name  # torch's first hints were members of an enum
    return DimHint(HintType[name], getattr(dim, "min", None), getattr(dim, "max", None))


def is_torch_hint(dim: Any) -> bool:
    return isinstance(dim, getattr(torch_dims, "_DimHint", ()))


def is_named(dim: Any) -> bool:
    """A `Dim("batch")`, or a dim derived from one."""
    return isinstance(dim, _NAMED_DIM)


def is_dim(dim: Any) -> bool:
    return isinstance(dim, (_NAMED_DIM, str)) or type(dim) is int or as_hint(dim) is not None


def is_dynamic(dim: Any) -> bool:
    if hint := as_hint(dim):
        return hint.type is not HintType.STATIC
    return dim is not None and type(dim) is not int


def axes_of(spec: Any) -> dict[int, Any]:
    """An aligned tensor spec as `{axis: dim}`."""
    if isinstance(spec, Mapping):
        return dict(spec)
    return dict(enumerate(spec)) if isinstance(spec, list | tuple) else {}
