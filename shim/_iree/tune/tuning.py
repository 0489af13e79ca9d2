"""All that makes code quick on one target. It depends on that target and on nothing else."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from iree.compiler import ir

from ..lower import mlir, padding
from ..lower.mlir import Rewrite
from ..releases import FUSES_MASKS, TILES_RIGHT
from ..targets import Target
from . import attention, convolutions, products, quantized

_TILING = (
    "--iree-opt-data-tiling",
    "--iree-opt-experimental-early-data-tiling",  # the later kind fails on dynamic attention
    "--iree-llvmcpu-enable-ukernels=all",
)
_LANES = {"avx512f": 16}  # the columns in a tile of IREE's microkernel, by a feature of the CPU
_USUAL_LANES = 8


class Tuning(NamedTuple):
    """Flags for the compiler, and passes, each with a rewrite for some of torch's operations."""

    flags: tuple[str, ...] = ()
    passes: Sequence[Mapping[str, Rewrite]] = ()

    @classmethod
    def of(cls, target: Target) -> Tuning:
        """Return the tuning for a target, or what its plain code needs in order to compile."""
        rewrites: dict[str, Rewrite] = dict.fromkeys(attention.OPERATIONS, attention.as_products)
        if target.device in ("vulkan", "metal"):
            return cls((), [rewrites, dict.fromkeys(padding.PRODUCTS, products.in_float32)])
        if not target.is_cpu:
            return cls() if target.is_tuned else cls((), [rewrites])
        if not (target.is_tuned and FUSES_MASKS.has_installed_iree()):
            return cls()
        if target.name == "generic" or not TILES_RIGHT.has_installed_iree():
            return cls((), [rewrites])
        lanes = next((_LANES[x] for x in _LANES if x in target.features()), _USUAL_LANES)
        as_a_product = functools.partial(convolutions.as_a_product, lanes=lanes)
        rewrites |= dict.fromkeys(convolutions.OPERATIONS, as_a_product)
        converted_inside = functools.partial(quantized.converted_inside, lanes=lanes)
        rewrites |= dict.fromkeys(quantized.OPERATIONS, converted_inside)
        barriers = dict.fromkeys(padding.PRODUCTS, products.between_barriers)
        return cls(_TILING, [rewrites, {"torch.aten.linear": products.of_rows}, barriers])

    def affects(self, module: ir.Operation) -> bool:
        return bool(self.flags) or self._rewrites_any(module)

    def applied_to(self, module: ir.Operation) -> ir.Operation:
        """Return a rewritten copy that shares the weights, or the module if nothing applies."""
        if not self._rewrites_any(module):
            return module
        copy = module.clone()
        for rewrites in self.passes:
            for operation in _operations_in(copy, rewrites):
                mlir.replace(operation, rewrites[operation.name])
        return copy

    def _rewrites_any(self, module: ir.Operation) -> bool:
        return bool(_operations_in(module, {name for each in self.passes for name in each}))


def _operations_in(module: ir.Operation, names: Collection[str]) -> list[ir.Operation]:
    functions = (x for x in mlir.operations_in(module, "func.func") if x.regions[0].blocks)
    return [each for function in functions for each in mlir.operations_in(function, *names)]
