"""What `aot.export` returned, on its way to a binary that has been checked."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from iree.turbine import aot
from torch.export import ExportedProgram

from .. import _compat
from .._errors import CompileWarning, SizeWarning, StructureError
from .check import blame, checking
from .check.checking import CannotCheck
from .lower import lowering
from .run import weights
from .run.compiler import CompileError, Source, Target
from .run.entry import Entry, as_array, as_tensor
from .run.machine import Array, Call, Crash, Setup, run_apart
from .run.progress import log, phase


class Build:
    def __init__(
        self, output: aot.ExportOutput, flags: Sequence[str], parameters: weights.Parameters
    ) -> None:
        module, self._flags = output.compiled_module, list(flags)
        info, programs, self.entries = aot.CompiledModule.get_info(module), [], []
        for _, each in info.class_info.exported_programs:
            programs.append(lowering.decomposed(module, each.exported_program))
            if each.public:
                name = each.export_name or "main"
                self.entries.append(Entry(name, programs[-1], each.arg_device or {}))
        found = weights.globals_of(info.module_builder, programs)
        self._archives = weights.Archives(parameters, found)
        written = [each for each in found if each.is_written and each.tensor is not None]
        self._state: list[Any] = [each.tensor for each in written]
        self._source = Source(weights.with_accessors(output.mlir_module, written), programs)

    def fastest(self, check: bool, targets: Sequence[Target] = ()) -> tuple[Target, Setup]:
        """The first that compiles and is right. If none is right, the first that runs."""
        wrong, failure = [], None
        for target in targets or self._source.targets(self._flags):
            try:
                setup = self._compile(target)
                faults = dict(self._faults(setup, target)) if check else {}
            except (CompileError, Crash) as error:
                failure = error
                if getattr(error, "lacks_an_operator", False):
                    break
                log.info("compile_iree cannot use %s: %s", target[-1], error)
                continue
            if not faults:
                return target, setup
            wrong.append((target, setup, faults))
            log.info("compile_iree finds a fault with %s", target[-1])
        if failure and not wrong:
            raise failure
        target, setup, faults = wrong[0]
        for name, fault in faults.items():
            headline = f"the compiled {name} differs from its program, on the example"
            message = "\n  ".join([headline, *fault])
            warnings.warn(message, CompileWarning, stacklevel=_compat.frames_to_caller())
        return target, setup

    def _compile(self, target: Target) -> Setup:
        with phase("compiling"):
            binary = self._source.compile(target, self._flags)
        return Setup(binary, self._source.devices, torch.get_num_threads(), self._archives.files)

    def _faults(self, setup: Setup, target: Target) -> Iterator[tuple[str, list[str]]]:
        for entry in self.entries:
            try:
                if fault := self._check_on_example(entry, setup, target):
                    yield entry.name, fault
            except CannotCheck as reason:
                log.warning("compile_iree has not checked %s: %s", entry.name, reason)

    def fault_in(
        self,
        entry: Entry,
        setup: Setup,
        target: Sequence[str],
        leaves: Sequence[Any],
        state: Sequence[Array] = (),
    ) -> list[str]:
        """What differs in one call, and last the reason. It starts from `state`, if given."""
        restore, read = self.write_state(state), self.read_state()
        with phase(f"checking {entry.name}"):
            answers = run_apart(setup, [*restore, *read, entry.call(leaves), *read])[len(restore) :]
            before, arrays, after = answers if read else ([], *answers, [])
            tensors, archived = _compat.tensors_of(entry.program), self._archives.values()
            values = {name: archived.get(id(each), each) for name, each in tensors.items()}
            values |= self.named_state(entry, before)
            results = entry.results(arrays)
            finding = checking.compare(
                entry, leaves, values, results, self.named_state(entry, after)
            )
        if finding is None:
            return []

        def run(program: ExportedProgram, call: Call) -> list[Array]:
            source = Source(aot.export(program).mlir_module, [program])
            binary = source.compile(target, self._flags)
            return run_apart(Setup(binary, source.devices, setup.threads, {}), [call])[0]

        with phase("looking for the operator that is wrong"):
            reason = blame.explain(entry.program, finding, run)
        differences = [f"{path}: {text}" for path, text in finding.texts.items()][:5]
        if reason is None:
            log.info("compile_iree takes this for rounding or a tie: %s", "; ".join(differences))
            return []
        return [*differences, reason]

    def read_state(self) -> list[Call]:
        return [Call(weights.GET_STATE)] if self._state else []

    def write_state(self, state: Sequence[Array]) -> list[Call]:
        pairs = zip(state, self._state, strict=False)
        inputs = [as_array(as_tensor(array, like.dtype)) for array, like in pairs]
        return [Call(weights.SET_STATE, inputs)] if inputs else []

    def named_state(self, entry: Entry, state: Sequence[Array]) -> dict[str, torch.Tensor]:
        arrays = dict(zip(map(id, self._state), state, strict=True))
        return {
            name: as_tensor(arrays[id(each)], each.dtype)
            for name, each in _compat.tensors_of(entry.program).items()
            if id(each) in arrays
        }

    def _check_on_example(self, entry: Entry, setup: Setup, target: Sequence[str]) -> list[str]:
        if not entry.program.example_inputs:
            raise CannotCheck("the program has no example")
        if gone := [x for each in setup.archives.values() for x in each if not os.path.exists(x)]:
            raise CannotCheck(f"{gone[0]} is gone")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", SizeWarning)
                leaves = entry.leaves_of(*entry.program.example_inputs)
        except StructureError as refusal:
            raise CannotCheck(f"its example has changed: {refusal}") from refusal
        if any(torch.is_tensor(x) and (x.is_meta or _compat.is_fake(x)) for x in leaves):
            raise CannotCheck("its example has no values")
        return self.fault_in(entry, setup, target, leaves)
