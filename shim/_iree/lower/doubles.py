"""Keep doubles, which IREE by default computes as floats."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from iree.compiler import ir
from iree.turbine import aot
from torch.export import ExportedProgram

from ..._calls.graph.nodes import value_of
from ..._calls.graph.programs import Graphs

FLAG = "--iree-input-demote-f64-to-f32=false"
_DOUBLES = (torch.float64, torch.complex128)


def are_in(mlir: ir.Operation, programs: Sequence[ExportedProgram]) -> bool:
    """Return whether a module has tensors of doubles."""
    values = (value_of(node) for each in programs for node in Graphs(each).nodes())
    takes_doubles = re.search(r"func\.func .*f64", mlir.get_asm(large_elements_limit=8))
    return bool(takes_doubles) or any(getattr(x, "dtype", None) in _DOUBLES for x in values)


def compile_output(
    compile_it: Callable[..., Any], self: aot.ExportOutput, /, *args: object, **options: object
) -> object:
    """Compile as turbine does, with the flag if the module needs it."""
    info = aot.CompiledModule.get_info(self.compiled_module)
    programs = [each.exported_program for _, each in info.class_info.exported_programs]
    if are_in(self.mlir_module, programs):
        self.session.set_flags(FLAG)
    return compile_it(self, *args, **options)
