"""Run compiled code in a process of its own, and say what differs from its program and why."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ... import _compat
from ..._compat import Leaf
from ..._errors import StructureError
from ..._trials.tolerance import outline
from ..run.archives import Archives
from ..run.compiler import Compiler, Target
from ..run.entry import Entry
from ..run.machine import Array, Invocation, Setup, run_apart
from ..run.module import Module, State, by_name
from ..run.progress import log, phase
from . import blame, varying
from .comparing import CannotCheck, Expectation


class Fault(NamedTuple):
    """A call in which compiled code differs from its program."""

    headline: str
    differences: Sequence[str]
    reason: str

    def __str__(self) -> str:
        return "\n  ".join([self.headline, *self.differences, self.reason])


class Checker(NamedTuple):
    """Checks the binary that a module has become for one target."""

    module: Module
    archives: Archives
    setup: Setup
    target: Target
    flags: Sequence[str]

    def faults(self) -> Iterator[Fault]:
        """The first fault of each entry point: on its example, or else on a second call."""
        for entry in self.module.entries:
            try:
                fault = self._check(entry)
            except CannotCheck as reason:
                log.warning("compile_iree has not checked %s: %s", entry.name, reason)
                continue
            if fault:
                yield fault

    def expectation(self, entry: Entry, leaves: Sequence[Leaf], state: State) -> Expectation:
        """What the program gives, on the archives' weights and from `state` if there is any."""
        changed = self.archives.changed_file()
        if changed:
            raise CannotCheck(f"{changed} has changed or is gone")
        own = _compat.tensors_of(entry.program)
        return Expectation(entry, leaves, own | by_name(entry, {**self.archives.values(), **state}))

    def fault_in(
        self, entry: Entry, leaves: Sequence[Leaf], state: State, expected: Expectation, call: str
    ) -> Fault | None:
        """Check one call, which `call` describes. It starts from `state`, if there is any."""
        module = self.module
        restore = module.writing_state(state)
        invocations = [*restore, entry.invocation(leaves), *module.reading_state()]
        with phase(f"checking {entry.name}"):
            arrays, *after = run_apart(self.setup, invocations)[len(restore) :]
            is_hidden = not module.accessible and any(each.is_state for each in module.globals)
            stored = None if is_hidden else by_name(entry, module.state_in(after))
            finding = expected.compare(*entry.results(arrays), stored)
        if finding is None:
            return None
        with phase("looking for the operator that is wrong"):
            reason = blame.explain(entry.program, finding, self._compile_and_run)
        differences = [f"{path}: {text}" for path, text in finding.texts.items()][:5]
        if reason is None:
            log.info("compile_iree takes this for rounding or a tie: %s", "; ".join(differences))
            return None
        headline = f"the compiled {entry.name} differs from its program, {call}"
        return Fault(headline, differences, reason)

    def _check(self, entry: Entry) -> Fault | None:
        example = _example_of(entry)
        expected = self.expectation(entry, example, {})
        fault = self.fault_in(entry, example, {}, expected, "on the example")
        if fault:
            return fault
        for leaves in varying.second_calls(entry, example):
            try:
                entry.leaves_of(*pytree.tree_unflatten(leaves, entry.program.call_spec.in_spec))
                second = self.expectation(entry, leaves, {})
            except (CannotCheck, StructureError) as reason:
                log.info("compile_iree passes over a second call of %s: %s", entry.name, reason)
                continue
            if _has_nan(expected.results) or not _has_nan(second.results):
                tensors = ", ".join(outline(each) for each in leaves if torch.is_tensor(each))
                return self.fault_in(entry, leaves, {}, second, f"on a call with {tensors:.200}")
        return None

    def _compile_and_run(self, program: ExportedProgram, invocation: Invocation) -> list[Array]:
        with warnings.catch_warnings():
            # Each warning has been given already, when the whole program was imported.
            warnings.simplefilter("ignore")
            compiler = Compiler(aot.export(program).mlir_module, [program], self.flags)
        setup = Setup(compiler.compile(self.target), compiler.devices, self.setup.threads, {})
        return run_apart(setup, [invocation])[0]


def _example_of(entry: Entry) -> list[Leaf]:
    example = entry.program.example_inputs
    if not example:
        raise CannotCheck("the program has no example")
    tensors = filter(torch.is_tensor, pytree.tree_leaves(example))
    if any(each.is_meta or _compat.is_fake(each) for each in tensors):
        raise CannotCheck("its example has no values")
    try:
        return entry.leaves_of(*example)
    except StructureError as refusal:
        raise CannotCheck(f"its example is refused: {refusal}") from refusal


def _has_nan(results: Mapping[str, Leaf]) -> bool:
    return any(torch.is_tensor(each) and each.isnan().any() for each in results.values())
