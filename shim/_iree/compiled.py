"""Compile what turbine exported, and call it like the model. For tests and trials, on CPUs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .. import _compat
from .._errors import SizeWarning
from .._verify.comparing import CompiledFunction
from .build import Build
from .check.checking import CannotCheck
from .run import compiler, weights
from .run.entry import Entry
from .run.machine import Array, Machine


def compile_iree(
    output: aot.ExportOutput | ExportedProgram,
    *,
    flags: Sequence[str] = (),
    parameters: weights.Parameters = (),
    check: bool = True,
) -> Compiled:
    """Compile the result of `aot.export` or a program, for as many CPU devices as it uses.

    `flags` go to the compiler, and replace a default of the same name. `parameters` are archives
    for the scope "model", or by scope. With `check`, each entry point runs on its example, and
    issues a `CompileWarning` if it differs from its program.

    Raises:
        RuntimeError: IREE cannot compile it, or the compiled code crashes in the check.
        StructureError: the archives do not fit the program.
    """
    compiler.require_one_release()
    if isinstance(output, ExportedProgram):
        output = aot.export(output)
    return Compiled(Build(output, flags, parameters), check)


class Compiled:
    """Has each exported function as an attribute, and portable code as `binary`."""

    def __init__(self, build: Build, check: bool) -> None:
        self._build, self._checks = build, check
        self._target, self._setup = build.fastest(check)
        self._machine = Machine(self._setup)
        for entry in build.entries:
            setattr(self, entry.name, Function(self, entry))

    @functools.cached_property
    def binary(self) -> bytes:
        """For a generic CPU, or the target in `flags`. Compiled and checked when first read."""
        if self._target is compiler.PORTABLE:
            return self._setup.binary
        return self._build.fastest(self._checks, [compiler.PORTABLE])[1].binary

    def __getattr__(self, name: str) -> Function:
        known = [key for key, each in vars(self).items() if isinstance(each, Function)]
        raise AttributeError(f"no exported program is called {name!r}, only {', '.join(known)}")


class Function(CompiledFunction):
    def __init__(self, compiled: Compiled, entry: Entry) -> None:
        self._build, self._machine = compiled._build, compiled._machine
        self._entry, self._check = entry, entry.check
        self._fault_in = functools.partial(
            self._build.fault_in, entry, compiled._setup, compiled._target
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entry = self._entry
        leaves = entry.leaves_of(args, kwargs)
        outputs, written = entry.results(self._machine.run(entry.call(leaves)))
        with torch.no_grad():
            for number, value in written.items():
                leaves[number].copy_(value)
        return pytree.tree_unflatten(outputs, entry.program.call_spec.out_spec)

    def _state(self) -> dict[str, torch.Tensor]:
        unwritten = _compat.tensors_of(self._entry.program)
        return unwritten | self._build.named_state(self._entry, self._globals())

    @contextmanager
    def _state_preserved(self) -> Iterator[None]:
        before = self._globals()
        try:
            yield
        finally:
            for call in self._build.write_state(before):
                self._machine.run(call)

    def _blame(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        with suppress(CannotCheck), warnings.catch_warnings():
            warnings.simplefilter("ignore", SizeWarning)
            fault = self._fault_in(self._entry.leaves_of(args, kwargs), self._globals())
            return fault[-1] if fault else None
        return None

    def _globals(self) -> list[Array]:
        return [each for call in self._build.read_state() for each in self._machine.run(call)]
