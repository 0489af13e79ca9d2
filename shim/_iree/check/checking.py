"""Run compiled code in a process of its own, and say what differs from its program and why."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ... import _compat
from ..._calls.program.weights import Weights
from ..._calls.trials.tolerance import outline
from ..._errors import StructureError
from ..._progress import log, phase
from ..._verify.verdict import Right, Unchecked, Verdict, Wrong
from ..run.archives import Archives
from ..run.compiler import Compiler
from ..run.entry import Entry
from ..run.machine import Array, Invocation, Refusal, Setup, run_apart
from ..run.module import Module, State, by_name
from ..targets import Target
from . import blame, varying
from .comparing import CannotCheck, Expectation


class Checker(NamedTuple):
    """Checks the binary that a module has become for one target."""

    module: Module
    archives: Archives
    setup: Setup
    target: Target
    flags: Sequence[str]

    def verdict_on(self, entry: Entry) -> Verdict:
        """Judge an entry point on its example, and if that is right, on further calls."""
        try:
            example = _example_of(entry)
            expected = self._expectation(entry, example, {})
        except CannotCheck as reason:
            return Unchecked(str(reason))
        verdict = self._compare(entry, example, {}, expected, "on the example")
        if isinstance(verdict, Wrong):
            return verdict
        seconds = (self._further(entry, x, expected) for x in varying.second_calls(entry, example))
        verdict = next(filter(None, seconds), verdict)
        for leaves in varying.beyond_boundaries(entry, example):
            if isinstance(verdict, Wrong):
                break
            verdict = self._further(entry, leaves, expected) or verdict
        return verdict

    def _further(self, entry: Entry, leaves: list[Any], first: Expectation) -> Right | Wrong | None:
        """Judge a call that we have made up. None if the program fails on it, or gives NaN."""
        tensors = ", ".join(outline(each) for each in leaves if torch.is_tensor(each))
        try:
            entry.leaves_of(*pytree.tree_unflatten(leaves, entry.program.call_spec.in_spec))
            expected = self._expectation(entry, leaves, {})
            if _has_nan(first.results) or not _has_nan(expected.results):
                return self._compare(entry, leaves, {}, expected, f"on a call with {tensors:.200}")
        except (CannotCheck, StructureError, Refusal) as reason:
            log.info("compile_iree passes over a further call of %s: %s", entry.name, reason)
        return None

    def verdict_at(self, entry: Entry, leaves: Sequence[Any], state: State) -> Verdict:
        """Judge one call, which starts from `state` if there is any."""
        try:
            expected = self._expectation(entry, leaves, state)
        except CannotCheck as reason:
            return Unchecked(str(reason))
        return self._compare(entry, leaves, state, expected, "on this call")

    def _expectation(self, entry: Entry, leaves: Sequence[Any], state: State) -> Expectation:
        """Run the program on the archives' weights, and from `state` if there is any."""
        changed = self.archives.changed_file()
        if changed:
            raise CannotCheck(f"{changed} has changed or is gone")
        own = Weights(entry.given) | Weights(entry.program)
        stored = {} if self.archives.are_copies else self.archives.values()
        return Expectation(entry, leaves, own | by_name(entry, {**stored, **state}))

    def _compare(
        self, entry: Entry, leaves: Sequence[Any], state: State, expected: Expectation, call: str
    ) -> Right | Wrong:
        headline = f"the compiled {entry.name} differs from its program, {call}"
        lost = expected.lost_in_copying()
        if lost:
            return Wrong(headline, _listed(lost), "Torch changes this when it makes it functional.")
        module = self.module
        restore = module.writing_state(state)
        invocations = [*restore, entry.invocation(leaves), *module.reading_state()]
        with phase(f"checking {entry.name}"):
            arrays, *after = run_apart(self.setup, invocations)[len(restore) :]
            is_hidden = not module.accessible and any(each.is_state for each in module.globals)
            stored = None if is_hidden else by_name(entry, module.state_in(after))
            mismatch = expected.compare(*entry.results(arrays), stored)
        if mismatch is None:
            return Right(expected.results)
        with phase("looking for the operator that is wrong"):
            cause = blame.explain(entry.program, mismatch, self._compile_and_run)
        differences = _listed(mismatch.texts)
        if cause is None:
            log.info("compile_iree takes this for rounding or a tie: %s", "; ".join(differences))
            return Right(expected.results)
        return Wrong(headline, differences, *cause)

    def _compile_and_run(self, program: ExportedProgram, invocation: Invocation) -> list[Array]:
        with warnings.catch_warnings():
            # Each warning has been given already, when the whole program was imported.
            warnings.simplefilter("ignore")
            compiler = Compiler(aot.export(program).mlir_module, [program], self.flags)
        binary = compiler.compile(self.target)
        setup = self.setup._replace(binary=binary, devices=compiler.devices, archives={})
        return run_apart(setup, [invocation])[0]


def _listed(texts: Mapping[str, str]) -> list[str]:
    return [f"{path}: {text}" for path, text in texts.items()][:5]


def _example_of(entry: Entry) -> list[Any]:
    example = entry.program.example_inputs
    if not example:
        raise CannotCheck("the program has no example")
    if not _compat.has_values(*pytree.tree_leaves(example)):
        raise CannotCheck("its example has no values")
    try:
        return entry.leaves_of(*example)
    except StructureError as refusal:
        raise CannotCheck(f"its example is refused: {refusal}") from refusal


def _has_nan(results: Mapping[str, Any]) -> bool:
    return any(torch.is_tensor(each) and each.isnan().any() for each in results.values())
