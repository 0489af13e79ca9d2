"""Spell a program as is quickest on one target. This comes before lowering, which knows none."""

from __future__ import annotations

from collections.abc import Sequence

from torch.export import ExportedProgram

from .._export.decomposing import with_further_guards
from .._graph.programs import editable, spans_devices
from .lower import attention, lowering
from .lower.functional import functional
from .lower.spellings import windows
from .run.compiler import is_tiled_for_avx2

# With AVX2, IREE's own causal attention and convolution are far slower than its tiled products.
_FOR_AVX2 = attention.if_causal, windows.convolution_as_a_product


def tuned(program: ExportedProgram, flags: Sequence[str]) -> ExportedProgram:
    """A copy for the target that the flags name, or the program itself if that suits it."""
    if spans_devices(program) or not is_tiled_for_avx2(flags):
        return program
    copy = editable(functional(program))
    with with_further_guards(copy):
        lowering.apply_rules(copy, _FOR_AVX2)
    copy.graph_module.recompile()
    return copy
