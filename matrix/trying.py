"""Compile cases for IREE, several in one module, and compare what each gives with eager."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from shim._calls.graph.programs import Graphs
from shim._calls.trials.tolerance import outline
from shim._iree import programs
from shim._iree.check import blame, varying
from shim._iree.check.comparing import CannotCheck, Expectation
from shim._iree.lower import measured
from shim._iree.lower.measured import FAILS, RIGHT, WRONG
from shim._iree.run.compiler import Compiler
from shim._iree.run.entry import Entry
from shim._iree.run.machine import Array, Invocation, Machine, Refusal, Setup
from shim._iree.targets import GENERIC

from . import awkward
from .samples import Case

SECONDS = 15  # on a few cases the compiler never ends

Verdict = tuple[str, str]  # right, wrong, fails or nothing, and the detail


class Outcome(NamedTuple):
    verdict: str
    sizes: str  # static or dynamic
    use: str
    detail: str = ""


def outcomes(cases: Sequence[Case], operator: str | None = None) -> list[Outcome]:
    """Try the cases that export and whose graph has `operator`. A crash ends only a fork."""
    exported = [x for x in map(_exported, cases) if x and (not operator or _call_of(x, operator))]
    found = []
    for program, (verdict, detail) in zip(exported, _verdicts(exported, operator), strict=True):
        node = _call_of(program, operator) if operator else None
        sizes = "dynamic" if program.range_constraints else "static"
        if verdict and node:
            found.append(Outcome(verdict, measured.sizes_of(node), measured.use_of(node), detail))
        elif verdict:
            found.append(Outcome(verdict, sizes, "", detail))
    return found


def _exported(case: Case) -> ExportedProgram | None:
    with contextlib.suppress(Exception):
        return torch.export.export(case.model, case.args, dynamic_shapes=case.dynamic_shapes)
    return None


def _call_of(program: ExportedProgram, operator: str) -> torch.fx.Node | None:
    return next((node for node in Graphs(program).calls() if str(node.target) == operator), None)


def _verdicts(batch: Sequence[ExportedProgram], operator: str | None) -> list[Verdict]:
    """Put those that the front end takes into one module. If that fails, try each alone."""
    refusals = in_a_fork(lambda: list(map(_front_end, batch))) or [("", "")] * len(batch)
    taken = [each for each, (verdict, _) in zip(batch, refusals, strict=True) if not verdict]
    found = in_a_fork(lambda: _try_together(taken, operator)) if taken else []
    if len(found) < len(taken):
        attempts = (functools.partial(_try_together, [each], operator) for each in taken)
        found = [(in_a_fork(each) or [(WRONG, "it crashes")])[0] for each in attempts]
    rest = iter(found)
    return [each if each[0] else next(rest) for each in refusals]


def _front_end(program: ExportedProgram) -> Verdict:
    try:
        compiler = Compiler(aot.export(program).mlir_module, [], ["--compile-to=input"])
        compiler.compile(GENERIC, timeout=SECONDS / 5)
    except Exception as error:
        return failure(error)
    return "", ""


def failure(error: Exception) -> Verdict:
    return FAILS, " ".join(str(error).split())[:400]


def in_a_fork(work: Callable[[], list[Verdict]]) -> list[Verdict]:
    """Return what `work` returns, or nothing if it crashes or hangs."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: writer.send(work()))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(3 * SECONDS) else []
    except EOFError:
        return []
    finally:
        process.kill()
        process.join()


def _try_together(batch: Sequence[ExportedProgram], operator: str | None) -> list[Verdict]:
    try:
        module = programs.imported({f"case{at}": x for at, x in enumerate(batch)})
        compiler = Compiler(module.mlir, module.programs, ["--mlir-disable-threading"])
        binary = compiler.compile(GENERIC, timeout=SECONDS)
        machine = Machine(Setup(binary, 1, 1, {}))
    except Exception as error:
        return [failure(error)]
    is_undefined = "empty" in (operator or "")
    return [_verdict(entry, machine, is_undefined) for entry in module.entries]


def _verdict(entry: Entry, machine: Machine, is_undefined: bool) -> Verdict:
    verdict = ""
    for leaves in _calls(entry):
        try:
            expected = Expectation(
                entry, leaves, entry.program.state_dict | entry.program.constants
            )
        except CannotCheck:
            continue
        try:
            returned, written = entry.results(machine.run(entry.invocation(leaves)))
        except Refusal:
            continue
        except Exception as error:
            return failure(error)
        outlines = [list(map(outline, x)) for x in (returned, expected.results.values())]
        if outlines[0] != outlines[1][: len(returned)]:
            return WRONG, f"it gives {outlines[0]} for {outlines[1]}"
        if awkward.is_beyond_the_limits(leaves, expected.results.values()):
            continue
        is_settled = is_undefined or all(map(_is_near, returned, expected.results.values()))
        mismatch = None if is_settled and not written else expected.compare(returned, written, None)
        if mismatch and blame.explain(
            entry.program, mismatch, _compile_and_run
        ):  # no tie or rounding
            return WRONG, f"{list(map(outline, leaves))}: {mismatch.texts}"
        verdict = RIGHT
    return verdict, ""


def _is_near(actual: object, expected: object) -> bool:
    """Compare with an absolute tolerance too, since some results should be all zeros."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return False
    return torch.allclose(actual, expected, rtol=0, atol=1e-6)


def _compile_and_run(program: ExportedProgram, invocation: Invocation) -> list[Array]:
    compiler = Compiler(aot.export(program).mlir_module, [program], [])
    return Machine(Setup(compiler.compile(GENERIC, SECONDS), 1, 1, {})).run(invocation)


def _calls(entry: Entry) -> Iterator[list[torch.Tensor]]:
    """Yield the example, one call at other sizes, and then awkward values and sizes."""
    example = pytree.tree_leaves(entry.program.example_inputs)
    yield example
    if entry.program.range_constraints:
        with contextlib.suppress(Exception):
            yield from list(varying.second_calls(entry, example))[-1:]
    yield from awkward.calls(entry, example)
