"""All that makes code quick on one target. It depends on that target and on nothing else."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from iree.compiler import ir

from ..lower import mlir, padding
from ..lower.mlir import Rewrite
from ..releases import FUSES_MASKS, TILES_RIGHT
from ..targets import Target
from . import attention, convolutions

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
        rewrites |= dict.fromkeys(padding.PRODUCTS, padding.at_its_own_size)
        return cls(_TILING, rewrites)

    def affects(self, module: ir.Operation) -> bool:
        return bool(self.flags or self._operations_in(module))

    def applied_to(self, module: ir.Operation) -> ir.Operation:
        """A rewritten copy of a module, which shares its weights, or else the module itself."""
        if not self._operations_in(module):
            return module
        copy = module.clone()
        for operation in self._operations_in(copy):
            mlir.replace(operation, self.rewrites[operation.name])
        return copy

    def _operations_in(self, module: ir.Operation) -> list[ir.Operation]:
        return [
            operation
            for function in mlir.operations_in(module, "func.func")
            if function.regions[0].blocks
            for name in self.rewrites
            for operation in mlir.operations_in(function, name)
        ]
