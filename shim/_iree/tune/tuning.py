"""All that makes code quick on one target. It depends on that target and on nothing else."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from iree.compiler import ir

from ..lower import mlir
from ..releases import FUSES_MASKS, TILES_RIGHT
from ..targets import Target
from . import attention, convolutions, products

# Adds operations ahead of the given one, and returns what takes its place. None leaves it as it is.
Rewrite = Callable[[ir.Operation], ir.Value | None]

_TILING = (
    "--iree-opt-data-tiling",
    "--iree-opt-experimental-early-data-tiling",  # the later kind fails on dynamic attention
    "--iree-llvmcpu-enable-ukernels=all",
)
_LANES = {"avx512f": 16}  # the columns in a tile of IREE's microkernel, by a feature of the CPU
_USUAL_LANES = 8


class Tuning(NamedTuple):
    """Flags for the compiler, and a rewrite for each operation of torch's dialect that has one."""

    flags: tuple[str, ...] = ()
    rewrites: Mapping[str, Rewrite] = {}

    @classmethod
    def of(cls, target: Target) -> Tuning:
        """The tuning for a target. A GPU has none, and keeps attention fused."""
        if not (target.is_cpu and target.is_tuned and FUSES_MASKS.has_installed_iree()):
            return cls()
        rewrites: dict[str, Rewrite] = dict.fromkeys(attention.OPERATIONS, attention.as_products)
        if target.name == "generic" or not TILES_RIGHT.has_installed_iree():
            return cls((), rewrites)
        lanes = next((_LANES[x] for x in _LANES if x in target.features()), _USUAL_LANES)
        as_a_product = functools.partial(convolutions.as_a_product, lanes=lanes)
        rewrites |= dict.fromkeys(convolutions.OPERATIONS, as_a_product)
        rewrites |= dict.fromkeys(products.OPERATIONS, products.at_its_own_size)
        return cls(_TILING, rewrites)

    def affects(self, module: ir.Operation) -> bool:
        return bool(self.flags or self._operations_in(module))

    def applied_to(self, module: ir.Operation) -> ir.Operation:
        """A rewritten copy of a module, which shares its weights, or else the module itself."""
        if not self._operations_in(module):
            return module
        copy = module.clone()
        for operation in self._operations_in(copy):
            _replace(operation, self.rewrites[operation.name])
        return copy

    def _operations_in(self, module: ir.Operation) -> list[ir.Operation]:
        return [
            operation
            for function in mlir.operations_in(module, "func.func")
            if function.regions[0].blocks
            for name in self.rewrites
            for operation in mlir.operations_in(function, name)
        ]


def _replace(operation: ir.Operation, rewrite: Rewrite) -> None:
    with operation.context, operation.location, ir.InsertionPoint(operation):
        new = rewrite(operation)
        if new is None:
            return
        old = operation.results[0]
        if new.type != old.type:  # one of them knows a size that is dynamic in the other
            new = mlir.create("torch.tensor_static_info_cast", old.type, new)
    old.replace_all_uses_with(new)
    operation.erase()
