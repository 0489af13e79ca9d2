"""Keep the padding of IREE's tiles inside each product, and out of the operators around it."""

from __future__ import annotations

from iree.compiler import ir

from ..._patches.steps import step
from . import mlir

PRODUCTS = tuple(
    f"torch.aten.{name}" for name in ("matmul", "mm", "mv", "bmm", "addmm", "baddbmm", "linear")
)


@step("padded-products")
def hide(function: ir.Operation) -> None:
    """Put each product between barriers, for the releases that tile without being asked."""
    for product in mlir.operations_in(function, *PRODUCTS):
        mlir.replace(product, _between_barriers)


def _between_barriers(product: ir.Operation) -> ir.Value:
    """Keep IREE from fusing the packing of tiles with a slice before it, or with what follows."""
    operands = [mlir.awaited(x) if mlir.is_tensor(x) else x for x in product.operands]
    return mlir.awaited(mlir.create(product.name, product.results[0].type, *operands))
