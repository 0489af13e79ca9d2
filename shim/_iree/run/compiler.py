"""Run IREE's compiler, in a subprocess so that its crash does not take Python with it."""

from __future__ import annotations

import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool
from torch.export import ExportedProgram

from ..._compat import arguments_of
from ..._errors import StructureError
from ..._graph.programs import calls_in
from ..._patches.iree import HAS_AFFINITY_SOLVER, HAS_LOCAL_DEVICE, TILES_RIGHT
from ..._patching.changes import installed, release_of
from ..lower import doubles
from ..lower.mlir import FAILURE, operations_in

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

_AVX2 = ("x86-64-v3", "haswell", "broadwell", "skylake", "alderlake", "znver1", "znver2", "znver3")
_STRIP_CHECKS = {f"--iree-opt-strip-assertions{value}" for value in ("", "=true", "=1")}
_MOST_NESTED_FILES = 8
_TARGET_FLAGS = ("--iree-llvmcpu-target-", "--iree-hal-target-", "--iree-hal-local-target-")
# The compiler only warns of this, and the code then crashes.
_LARGE_FRAME = re.compile(r"stack frame size.* exceeds")


class CompileError(RuntimeError):
    """The compiler has failed. `errors` has the first lines of what it said."""

    def __init__(self, errors: Sequence[str]) -> None:
        super().__init__("\n  ".join(["IREE cannot compile the program", *errors]))
        self.errors = errors
        # Those of torch that IREE's front end has refused, as it would for any target.
        self.operators = re.findall(r"'torch\.([\w.]+)'", "\n".join(errors))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.errors,)


def require_one_release() -> None:
    """Raise unless IREE's compiler and its runtime are of one release."""
    compiler = installed("iree-base-compiler")
    runtime = installed("iree-base-runtime")
    if compiler and runtime and release_of(compiler) != release_of(runtime):
        raise RuntimeError(
            f"IREE's compiler is {compiler} and its runtime {runtime}, but both must be of one "
            f"release: install iree-base-runtime=={compiler}"
        )


def expanded(flags: Sequence[str], depth: int = 0) -> list[str]:
    """The flags, with each `@file` replaced by those that it holds."""
    if depth > _MOST_NESTED_FILES:
        raise StructureError(f"files of flags name each other more than {depth - 1} deep")
    found = []
    for flag in flags:
        if flag.startswith("@"):
            found += expanded(shlex.split(Path(flag[1:]).read_text("utf-8-sig")), depth + 1)
        else:
            found.append(flag)
    return found


def names_a_target(flags: Sequence[str]) -> bool:
    return any(flag.startswith(_TARGET_FLAGS) for flag in flags)


def is_tiled_for_avx2(flags: Sequence[str]) -> bool:
    """Whether the code is for a CPU whose widest vectors are those of AVX2, and is tiled."""
    cpu = _tiled_cpu(flags)
    return torch.backends.cpu.get_cpu_capability() == "AVX2" if cpu == "host" else cpu in _AVX2


def _tiled_cpu(flags: Sequence[str]) -> str | None:
    """The CPU to tile for. None for a generic one, and if the flags say more of the target."""
    named = [flag for flag in flags if flag.startswith(_TARGET_FLAGS)] or _HOST
    name, _, cpu = named[0].partition("=")
    is_one_cpu = len(named) == 1 and name == "--iree-llvmcpu-target-cpu" and cpu != "generic"
    return cpu if is_one_cpu and TILES_RIGHT.has_installed_iree() else None


class Compiler:
    """Compiles one MLIR module. Each of `flags` replaces one of ours that has its name."""

    def __init__(
        self, mlir: ir.Operation, programs: Sequence[ExportedProgram], flags: Sequence[str]
    ) -> None:
        self.mlir = mlir
        self.flags = list(flags)
        self._programs = programs
        text = mlir.get_asm(large_elements_limit=8)
        self.devices = 1 + max(map(int, re.findall(r"@__device_(\d+)", text)), default=0)
        self._has_doubles = doubles.are_in(mlir, programs)
        if not _STRIP_CHECKS.isdisjoint(flags):
            self.mlir = _without_checks(mlir)

    def targets(self) -> list[Target]:
        """The targets to try, fastest first. The last is the one that is shipped."""
        plain: list[Target] = [PORTABLE] if names_a_target(self.flags) else [_HOST, PORTABLE]
        if _tiled_cpu(self.flags) is None or self.devices > 1:
            return plain
        calls = (node for each in self._programs for node in calls_in(each))
        is_causal = any(arguments_of(node).get("is_causal") for node in calls)
        passes = [] if is_tiled_for_avx2(self.flags) else [_CHANNELS_LAST]
        if not is_causal:
            passes.append(_UNFUSED)
        pipeline = f"--iree-preprocessing-pass-pipeline=builtin.module({','.join(passes)})"
        tuned = pipeline, *_HOST, *_TILED
        return [tuned, *plain]

    def all_flags(self, target: Target) -> list[str]:
        """Our flags for a target, but for those that the user's replace, and then the user's."""
        given = {flag.partition("=")[0] for flag in self.flags}
        ours = [*self._defaults(), *target]
        return [flag for flag in ours if flag.partition("=")[0] not in given] + self.flags

    def compile(self, target: Target, timeout: float | None = None) -> bytes:
        """Compile for one target, or raise a `CompileError`."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "model.mlirbc")
            binary = Path(folder, "model.vmfb")
            with source.open("wb") as file:
                self.mlir.write_bytecode(file)
            done = subprocess.run(
                [find_tool("iree-compile"), source, "-o", binary, *self.all_flags(target)],
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                check=False,
            )
            if done.returncode or _LARGE_FRAME.search(done.stderr):
                errors = _errors_in(done.stderr.replace(str(source), source.name), done.returncode)
                raise CompileError(errors) from RuntimeError(done.stderr[:20_000])
            return binary.read_bytes()

    def _defaults(self) -> Iterator[str]:
        device = "local" if HAS_LOCAL_DEVICE.has_installed_iree() else "llvm-cpu"
        yield from (f"--iree-hal-target-device={device}[{at}]" for at in range(self.devices))
        yield "--mlir-print-op-on-diagnostic=false"
        yield "--iree-opt-strip-assertions=false"  # IREE's own, which `--iree-opt-level` strips
        if device == "local":
            yield "--iree-hal-local-target-device-backends=llvm-cpu"
        if self.devices > 1 and HAS_AFFINITY_SOLVER.has_installed_iree():
            # The default of 32 iterations suffices for only one layer of a transformer.
            yield "--iree-stream-affinity-solver-max-iterations=1024"
        if self._has_doubles:
            yield doubles.FLAG


def _without_checks(mlir: ir.Operation) -> ir.Operation:
    copy = mlir.clone()
    for function in operations_in(copy, "func.func"):
        for check in operations_in(function, FAILURE):
            check.erase()
    return copy


def _errors_in(diagnostics: str, exit_code: int) -> list[str]:
    lines = diagnostics.splitlines()
    errors = [each for each in lines if "error: " in each or _LARGE_FRAME.search(each)]
    if not errors and exit_code != 1:
        assertions = [each for each in lines if "Assertion" in each or "LLVM ERROR" in each]
        errors = ["the compiler crashes", *assertions]
    return [line[:500] for line in errors[:3] or lines[:3]]
