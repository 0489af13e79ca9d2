"""The error for a program that cannot be brought to IREE."""

from __future__ import annotations

from .._errors import StructureError


class LoweringError(StructureError, RuntimeError):
    """A program that cannot be brought to IREE. The compiler's failures are `RuntimeError` too."""

    @classmethod
    def of(cls, reason: str) -> LoweringError:
        return cls(f"IREE cannot compile the program\n  {reason}")
