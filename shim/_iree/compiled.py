"""`compile_iree`, and its result, which is called like the model."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from iree.turbine import aot
from torch.utils import _pytree as pytree

from .. import _compat
from .._errors import SizeError
from .._trials.running import Copies
from .._verify.comparing import CompiledFunction
from .._verify.verdict import Verdict
from . import pipeline, programs
from .check.checking import Checker
from .pipeline import Job
from .programs import Program
from .run.archives import Archives, File, Parameters
from .run.compiler import PORTABLE, Compiler, expanded, names_a_target, require_one_release
from .run.entry import Entry
from .run.machine import Array, CannotRun, Invocation, Machine, Refusal
from .run.module import Module, State, by_name


def compile_iree(
    output: aot.ExportOutput | Program | Mapping[str, Program],
    *,
    flags: Sequence[str] = (),
    parameters: Parameters = (),
    check: bool = True,
    cache: File | None = None,
) -> Compiled:
    """Compile the result of `aot.export`, a program or a file, for as many CPU devices as it uses.

    A mapping gives each of its programs or files an entry point of that name, and they share the
    weights and buffers that have one name. `flags` go to the compiler, and replace a default of the
    same name. `parameters` are archives for the scope "model", or by scope. With `check`, each
    entry point runs on its example and on a second call, and must give what its program
    does. `cache` is a folder that keeps what has been compiled and checked.

    Raises:
        RuntimeError: IREE cannot compile it, or the compiled code is wrong or crashes in the check.
        StructureError: the archives do not fit the program, or programs differ in a weight.
    """
    require_one_release()
    flags = expanded(flags)
    if isinstance(output, aot.ExportOutput):
        module = Module.of(output).with_accessors()
    else:
        module = programs.imported(programs.loaded(output), flags).with_accessors()
    archives = Archives(parameters, module.globals)
    compiler = Compiler(module.mlir, module.programs, flags)
    return Compiled(Job(module, compiler, archives, check, cache))


class Compiled:
    """A compiled module. It has each exported function as an attribute."""

    def __init__(self, job: Job) -> None:
        self._job = job
        built = pipeline.build(job, job.compiler.targets())
        self._built = built
        try:
            machine = built.cannot_run or Machine(job.setup(built.binary))
        except CannotRun as reason:
            machine = str(reason)
        for entry in job.module.entries:
            setattr(self, entry.name, Function(entry, machine, job.checker(built)))

    @functools.cached_property
    def binary(self) -> bytes:
        """The code for a generic CPU, or for the target in `flags`. It is built when first read."""
        if self._built.target == PORTABLE or names_a_target(self._job.compiler.flags):
            return self._built.binary
        return pipeline.build(self._job, [PORTABLE]).binary

    def __getattr__(self, name: str) -> Function:
        known = [key for key, each in vars(self).items() if isinstance(each, Function)]
        raise AttributeError(f"no exported program is called {name!r}, only {', '.join(known)}")


class Function(CompiledFunction):
    """One entry point of a compiled module, which is called like the model."""

    def __init__(self, entry: Entry, machine: Machine | str, checker: Checker) -> None:
        """Bind an entry point to a machine, or to the reason why the code cannot run here."""
        self._entry = entry
        self._check = entry.check
        self._machine = machine
        self._checker = checker
        self._module = checker.module

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        entry = self._entry
        leaves = entry.leaves_of(args, kwargs, is_trial=False)
        try:
            *_, arrays = map(self._run, [*entry.seeding(), entry.invocation(leaves)])
        except Refusal as refusal:
            raise SizeError(f"{entry.name} refuses the call: {refusal}") from refusal
        outputs, written = entry.results(arrays)
        with torch.no_grad():
            for number, value in written.items():
                leaves[number].copy_(value)
        return pytree.tree_unflatten(outputs, entry.program.call_spec.out_spec)

    def _state(self) -> dict[str, torch.Tensor]:
        unwritten = _compat.tensors_of(self._entry.program)
        return unwritten | by_name(self._entry, self._globals())

    @contextmanager
    def _state_preserved(self) -> Iterator[Copies]:
        before = self._globals()
        try:
            yield {}
        finally:
            for each in self._module.writing_state(before):
                self._run(each)

    def _judge(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Verdict:
        leaves = self._entry.leaves_of(args, kwargs)
        return self._checker.verdict_at(self._entry, leaves, self._globals())

    def _globals(self) -> State:
        return self._module.state_in(list(map(self._run, self._module.reading_state())))

    def _run(self, invocation: Invocation) -> list[Array]:
        if isinstance(self._machine, str):
            raise RuntimeError(f"cannot call {self._entry.name}: {self._machine}")
        return self._machine.run(invocation)
