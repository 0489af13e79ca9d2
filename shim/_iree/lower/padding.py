"""Keep IREE's tiling from changing the size of a product that is one row or one column."""

from __future__ import annotations

from iree.compiler import ir

from ..._patches.steps import step
from . import mlir

PRODUCTS = tuple(
    f"torch.aten.{name}" for name in ("matmul", "mm", "mv", "bmm", "addmm", "baddbmm", "linear")
)


@step("padded-products")
def hide(function: ir.Operation) -> None:
    """Rewrite each such product, for the releases that tile for any CPU without being asked."""
    for name in PRODUCTS:
        for product in mlir.operations_in(function, name):
            mlir.replace(product, at_its_own_size)


def at_its_own_size(product: ir.Operation) -> ir.Value | None:
    """Put a vector of dynamic length behind a barrier. IREE would pass it on with its padding."""
    sizes = [each for each in mlir.shape_of(product.results[0]) if each != 1]
    return mlir.awaited(product.clone().results[0]) if sizes == [None] else None
