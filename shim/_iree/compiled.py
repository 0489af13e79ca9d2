"""`compile_iree`, and its result, which is called like the model."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from iree.turbine import aot
from torch.utils import _pytree as pytree

from .._calls.program.weights import Weights
from .._calls.trials.running import Copies
from .._errors import SizeError
from .._verify.sides import CompiledFunction
from .._verify.verdict import Verdict
from .check.checking import Checker
from .programs import Program
from .run.archives import File, Parameters
from .run.entry import Entry
from .run.machine import Array, CannotRun, Invocation, Machine, Refusal, Setup
from .run.module import State, by_name
from .shipping import Shipment


def compile_iree(
    output: aot.ExportOutput | Program | Mapping[str, Program],
    *,
    target: str | None = None,
    flags: Sequence[str] = (),
    parameters: Parameters = (),
    checkpoint: File | None = None,
    check: bool = True,
    cache: File | None = None,
) -> Compiled:
    """Compile the result of `aot.export`, a program or a file, for as many devices as it uses.

    A mapping gives each of its programs or files an entry point of that name, and they share the
    weights and buffers that have one name.

    Args:
        target: the machine, such as "x86-64-v3" or "hip:gfx942". Without it, calls run code for
            this CPU, and `binary` is for the default target.
        flags: for the compiler. Each replaces a default of the same name.
        parameters: archives for the scope "model", or by scope.
        checkpoint: the whole model's safetensors file or folder, which gives the weights.
        check: whether each entry point has to give what its program does, on two calls.
        cache: a folder that keeps what has been compiled and checked.

    Raises:
        RuntimeError: IREE cannot compile it, or the compiled code is wrong or crashes in the check.
        StructureError: the weights or the flags do not fit, or programs differ in a weight.
    """
    shipment = Shipment(
        output,
        target=target,
        flags=flags,
        parameters=parameters,
        checkpoint=checkpoint,
        check=check,
        cache=cache,
    )
    return Compiled(shipment)


class Compiled:
    """A compiled module. It has each exported function as an attribute."""

    def __init__(self, shipment: Shipment) -> None:
        self._shipment = shipment
        job, built = shipment.for_calls()
        target = shipment.target_of_calls
        machine = _LateMachine(job.setup(built.binary, target), built.cannot_run)
        if not job.archives.folder:  # the archives are the user's, who may change them from now on
            machine.loaded()
        checker = job.checker(built, target)
        for entry in job.module.entries:
            setattr(self, entry.name, Function(entry, machine, checker))

    @property
    def binary(self) -> bytes:
        """The code for the named target, or else for the default. It is built when first read."""
        return self._shipment.binary

    def save(self, binary: File, weights: File | None = None) -> None:
        """Write `self.binary` to a file. With `weights`, write those to an archive of their own."""
        self._shipment.save(binary, weights)

    def __getattr__(self, name: str) -> Function:
        known = [key for key, each in vars(self).items() if isinstance(each, Function)]
        raise AttributeError(f"no exported program is called {name!r}, only {', '.join(known)}")


class _LateMachine:
    """Loads a binary and its weights when they are first needed."""

    def __init__(self, setup: Setup, cannot_run: str) -> None:
        self._setup = setup
        self._machine: Machine | str = cannot_run
        self._lock = threading.Lock()

    def loaded(self) -> Machine | str:
        """Return the machine, or the reason why the code cannot run here."""
        with self._lock:
            try:
                self._machine = self._machine or Machine(self._setup)
            except CannotRun as reason:
                self._machine = str(reason)
            return self._machine


class Function(CompiledFunction):
    """One entry point of a compiled module, which is called like the model."""

    def __init__(self, entry: Entry, machine: _LateMachine, checker: Checker) -> None:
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
        result = pytree.tree_unflatten(outputs, entry.program.call_spec.out_spec)
        if entry.check.reads.refills:
            entry.check.refill(args, kwargs, result)
        return result

    def _state(self) -> dict[str, torch.Tensor]:
        unwritten = Weights(self._entry.program)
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
        machine = self._machine.loaded()
        if isinstance(machine, str):
            raise RuntimeError(f"cannot call {self._entry.name}: {machine}")
        return machine.run(invocation)
