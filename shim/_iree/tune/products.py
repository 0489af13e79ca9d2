"""Keep tiling from changing the size of a product that is one row or one column."""

from __future__ import annotations

from iree.compiler import ir

from ..lower.mlir import awaited
from .tensors import shape_of

OPERATIONS = tuple(f"torch.aten.{name}" for name in ("matmul", "mm", "mv", "addmm", "linear"))


def at_its_own_size(product: ir.Operation) -> ir.Value | None:
    """Put a vector of dynamic length behind a barrier. IREE would pass it on with its padding."""
    sizes = [each for each in shape_of(product.results[0]) if each != 1]
    return awaited(product.clone().results[0]) if sizes == [None] else None
