"""Run IREE's compiler, in a subprocess so that its crash does not take Python with it."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from iree.compiler.tools.binaries import find_tool
from torch.export import ExportedProgram

from ..._compat import arguments_of
from ..._graph.rewriting import nodes_of
from ..._patching.changes import Releases, installed, iree_release, release_of
from ..._sizes.lines import line_of
from ..lower.operators import calls_in

Target = tuple[str, ...]  # flags

PORTABLE = ("--iree-llvmcpu-target-cpu=generic",)
_HOST = ("--iree-llvmcpu-target-cpu=host",)
# The later kind of data tiling fails on BERT.
_TILED = ("--iree-opt-data-tiling", "--iree-opt-experimental-early-data-tiling")
_CHANNELS_LAST = "iree-preprocessing-convert-conv-to-channels-last"
# Four times as quick as IREE's fused attention, unless that is causal.
_UNFUSED = (
    "util.func(iree-linalg-ext-decompose-aggregated-ops{filter-ops=iree_linalg_ext.attention})"
)
_TILES_RIGHT = Releases("3.14")  # on 3.9, tiling gets Qwen2 and Gemma2 wrong

_DOUBLES = (torch.float64, torch.complex128)
_TARGETS = ("--iree-llvmcpu-target-", "--iree-hal-target-", "--iree-hal-local-target-")
_LARGE_FRAME = re.compile(r"stack frame size.* exceeds")  # a warning, and the code then crashes


class CompileError(RuntimeError):
    def __init__(self, message: str, lacks_an_operator: bool = False) -> None:
        super().__init__(message)
        self.lacks_an_operator = lacks_an_operator


def require_one_release() -> None:
    compiler, runtime = installed("iree-base-compiler"), installed("iree-base-runtime")
    if compiler and runtime and release_of(compiler) != release_of(runtime):
        raise RuntimeError(
            f"IREE's compiler is {compiler} and its runtime {runtime}, but both must be of one "
            f"release: install iree-base-runtime=={compiler}"
        )


class Source:
    """An MLIR module, and the programs in it."""

    def __init__(self, module: Any, programs: Sequence[ExportedProgram]) -> None:
        self._module, self._programs = module, programs
        self._text = module.get_asm(large_elements_limit=8)
        self.devices = 1 + max(map(int, re.findall(r"@__device_(\d+)", self._text)), default=0)

    def targets(self, flags: Sequence[str]) -> list[Target]:
        """Fastest first. The last is the one that is shipped, which `flags` may change."""
        if any(flag.startswith(_TARGETS) for flag in flags):
            return [PORTABLE]
        if (iree_release() or ()) not in _TILES_RIGHT or self.devices > 1:
            return [_HOST, PORTABLE]
        calls = (node for each in self._programs for node in calls_in(each))
        is_causal = any(arguments_of(node).get("is_causal") for node in calls)
        passes = ",".join([_CHANNELS_LAST, *[_UNFUSED] * (not is_causal)])
        tuned = f"--iree-preprocessing-pass-pipeline=builtin.module({passes})", *_HOST, *_TILED
        return [tuned, _HOST, PORTABLE]

    def compile(self, target: Sequence[str], flags: Sequence[str]) -> bytes:
        """Each of `flags` replaces a default or a flag of `target` that has its name."""
        given = {flag.partition("=")[0] for flag in flags}
        ours = [
            flag for flag in (*self._defaults(), *target) if flag.partition("=")[0] not in given
        ]
        with tempfile.TemporaryDirectory() as folder:
            source, binary = Path(folder, "model.mlirbc"), Path(folder, "model.vmfb")
            with source.open("wb") as file:
                self._module.write_bytecode(file)
            command = [find_tool("iree-compile"), source, "-o", binary, *ours, *flags]
            done = subprocess.run(
                command, capture_output=True, encoding="utf-8", errors="replace", check=False
            )
            if done.returncode or _LARGE_FRAME.search(done.stderr):
                raise self._error(done.stderr) from RuntimeError(done.stderr[:20_000])
            return binary.read_bytes()

    def _defaults(self) -> Iterator[str]:
        release = iree_release() or (3, 14)
        target = "llvm-cpu" if release < (3, 2) else "local"
        yield from (f"--iree-hal-target-device={target}[{at}]" for at in range(self.devices))
        yield "--mlir-print-op-on-diagnostic=false"
        if target == "local":
            yield "--iree-hal-local-target-device-backends=llvm-cpu"
        if self.devices > 1 and release >= (3, 5):
            yield "--iree-stream-affinity-solver-max-iterations=1024"  # 32 is one layer
        values = (node.meta.get("val") for each in self._programs for node in nodes_of(each))
        has_doubles = any(getattr(each, "dtype", None) in _DOUBLES for each in values)
        if has_doubles or re.search(r"func\.func .*f64", self._text):
            yield "--iree-input-demote-f64-to-f32=false"

    def _error(self, diagnostics: str) -> CompileError:
        lines = diagnostics.splitlines()
        errors = [each for each in lines if "error: " in each or _LARGE_FRAME.search(each)]
        shown = [line[:500] for line in errors[:3] or lines[:3]]
        lacking = re.findall(r"operation 'torch\.([\w.]+)'", "\n".join(shown))
        if "operator" in lacking:  # which stands for any that IREE has never heard of
            lacking += re.findall(r'torch\.operator "torch\.([\w.]+)"', self._text)
        lines_of = {
            str(node.target).removesuffix(".default"): line_of(node)
            for program in self._programs
            for node in reversed(list(nodes_of(program)))
        }
        for name in dict.fromkeys(lacking):
            if name != "operator":
                at = f", at {lines_of[name]}" if lines_of.get(name) else ""
                shown.append(f"it cannot take {name}{at}")
        return CompileError("\n  ".join(["IREE cannot compile the program", *shown]), bool(lacking))
