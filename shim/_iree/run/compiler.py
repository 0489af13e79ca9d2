"""Run IREE's compiler, in a subprocess so that its crash does not take Python with it."""

from __future__ import annotations

import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool
from torch.export import ExportedProgram

from ..._errors import StructureError
from ..._patching.changes import installed, release_of
from ..lower import doubles, failures
from ..lower.mlir import operations_in
from ..releases import HAS_AFFINITY_SOLVER
from ..targets import Target
from ..tune.tuning import Tuning

_STRIP_CHECKS = {f"--iree-opt-strip-assertions{value}" for value in ("", "=true", "=1")}
_MOST_NESTED_FILES = 8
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
    """Return the flags, with each `@file` replaced by those that it holds."""
    if depth > _MOST_NESTED_FILES:
        raise StructureError(f"files of flags name each other more than {depth - 1} deep")
    found = []
    for flag in flags:
        if flag.startswith("@"):
            found += expanded(shlex.split(Path(flag[1:]).read_text("utf-8-sig")), depth + 1)
        else:
            found.append(flag)
    return found


class Compiler:
    """Compiles one MLIR module. Each of `flags` replaces one of ours that has its name."""

    def __init__(
        self, mlir: ir.Operation, programs: Sequence[ExportedProgram], flags: Sequence[str]
    ) -> None:
        self.mlir = mlir
        self.flags = list(flags)
        text = mlir.get_asm(large_elements_limit=8)
        self.devices = 1 + max(map(int, re.findall(r"@__device_(\d+)", text)), default=0)
        self._has_doubles = doubles.are_in(mlir, programs)
        if not _STRIP_CHECKS.isdisjoint(flags):
            self.mlir = _without_checks(mlir)

    def attempts(self, target: Target) -> list[Target]:
        """Return what to try in turn: the tuned code for a target, and then the plain."""
        both = [target, target._replace(is_tuned=False)]
        tuned, plain = map(Tuning.of, both)
        differ = tuned != plain and (tuned.affects(self.mlir) or plain.affects(self.mlir))
        return both if differ else [target]

    def all_flags(self, target: Target) -> list[str]:
        """Our flags for a target, but for those that the user's replace, and then the user's."""
        given = {flag.partition("=")[0] for flag in self.flags}
        ours = [*self._defaults(), *target.flags_for(self.devices), *Tuning.of(target).flags]
        return [flag for flag in ours if flag.partition("=")[0] not in given] + self.flags

    def compile(self, target: Target, timeout: float | None = None) -> bytes:
        """Compile for one target, or raise a `CompileError`."""
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "model.mlirbc")
            binary = Path(folder, "model.vmfb")
            with source.open("wb") as file:
                Tuning.of(target).applied_to(self.mlir).write_bytecode(file)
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
        yield "--mlir-print-op-on-diagnostic=false"
        yield "--iree-opt-strip-assertions=false"  # IREE's own, which `--iree-opt-level` strips
        if self.devices > 1:  # evaluating a transfer of a weight crashes the compiler
            yield "--iree-opt-const-eval=false"
        if self.devices > 1 and HAS_AFFINITY_SOLVER.has_installed_iree():
            # The default of 32 iterations suffices for only one layer of a transformer.
            yield "--iree-stream-affinity-solver-max-iterations=1024"
        if self._has_doubles:
            yield doubles.FLAG


def _without_checks(mlir: ir.Operation) -> ir.Operation:
    copy = mlir.clone()
    for function in operations_in(copy, "func.func"):
        failures.strip(function)
    return copy


def _errors_in(diagnostics: str, exit_code: int) -> list[str]:
    lines = diagnostics.splitlines()
    errors = [each for each in lines if "error: " in each or _LARGE_FRAME.search(each)]
    if not errors and exit_code != 1:
        assertions = [each for each in lines if "Assertion" in each or "LLVM ERROR" in each]
        errors = ["the compiler crashes", *assertions]
    return [line[:500] for line in errors[:3] or lines[:3]]
