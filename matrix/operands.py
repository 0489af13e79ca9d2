"""Give each operator a size in place of each of its numbers, and call it at awkward values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from shim._calls.graph.programs import Graphs
from shim._iree import programs
from shim._iree.lower.measured import RIGHT, WRONG
from shim._iree.run.compiler import Compiler
from shim._iree.run.machine import Machine, Refusal, Setup
from shim._iree.targets import GENERIC

from .samples import Call
from .trying import SECONDS, Outcome, Verdict, failure, in_a_fork

# The operand is the length of a further input less this, so that it can be negative too.
_OFFSET = 2**17
_BEYOND_A_DTYPE = (130, 260, 70_000)
_MOST_ELEMENTS = 2**21
_MOST_NUMBERS = 6  # of one operator


class _WithASize(torch.nn.Module):
    """Makes one call, in which one number is computed from the length of its last input."""

    def __init__(self, call: Call, position: int) -> None:
        super().__init__()
        self.function = call.function()
        leaves, self.spec = pytree.tree_flatten((call.args, call.kwargs))
        self.position = position
        self.constants = [... if torch.is_tensor(each) else each for each in leaves]

    def forward(self, *tensors: torch.Tensor) -> object:
        given = iter(tensors)
        leaves = [next(given) if each is ... else each for each in self.constants]
        leaves[self.position] = next(given).shape[0] - _OFFSET
        args, kwargs = self.spec.unflatten(leaves)
        return self.function(*args, **kwargs)


def outcomes(calls: Sequence[Call]) -> list[Outcome]:
    """Try each number that stays dynamic, in float32, and a pointwise operator in float16 too."""
    found = []
    for name, model, tensors, traced in _cases(calls):
        program = _exported(model, [*tensors, _carrying(traced)])
        if program:
            attempt = functools.partial(_verdict, program, model, tensors)
            ((verdict, detail),) = in_a_fork(attempt) or [(WRONG, "it crashes")]
            found += [Outcome(verdict, "dynamic", name, detail)] if verdict else []
    return found


def _cases(calls: Sequence[Call]) -> Iterator[tuple[str, _WithASize, list[torch.Tensor], int]]:
    seen: set[str] = set()
    for call in calls:
        paths = pytree.tree_leaves_with_path(call.named())
        tensors = [each for _, each in paths if torch.is_tensor(each)]
        for position, (path, value) in enumerate(paths):
            name = pytree.keystr(path)
            if type(value) not in (int, float) or name in seen or len(seen) >= _MOST_NUMBERS:
                continue
            seen.add(name)
            traced = value if type(value) is int and abs(value) < 99 else 2
            model = _WithASize(call, position)
            yield name, model, tensors, traced
            if torch.Tag.pointwise in call.function().tags and tensors[0].is_floating_point():
                halves = [each.half() if each.is_floating_point() else each for each in tensors]
                yield f"{name} in float16", model, halves, traced


def _carrying(number: int) -> torch.Tensor:
    return torch.zeros(number + _OFFSET, dtype=torch.int8)


def _exported(model: _WithASize, example: list[torch.Tensor]) -> ExportedProgram | None:
    """Return the program, unless tracing fails or fixes the number."""
    shapes = ((*[None] * (len(example) - 1), {0: Dim.AUTO}),)
    with contextlib.suppress(Exception):
        program = torch.export.export(model, tuple(example), dynamic_shapes=shapes)
        (node,) = (each for each in Graphs(program).calls() if each.target is model.function)
        numbers = (each.meta["val"] for each in node.all_input_nodes)
        if any(isinstance(x, torch.SymInt) and x.node.expr.free_symbols for x in numbers):
            return program
    return None


def _verdict(
    program: ExportedProgram, model: _WithASize, tensors: list[torch.Tensor]
) -> list[Verdict]:
    """Call the binary as any host would, past the checks that Python makes."""
    try:
        module = programs.imported({"main": program})
        compiler = Compiler(module.mlir, module.programs, ["--mlir-disable-threading"])
        machine = Machine(Setup(compiler.compile(GENERIC, timeout=SECONDS), 1, 1, {}))
    except Exception as error:
        return [failure(error)]
    (entry,) = module.entries
    lengths = {0, 1, *(length for each in tensors for length in each.shape)}
    near = {length + step for length in lengths for step in (-1, 0, 1, length + 1)}
    verdict = ""
    for number in sorted({sign * x for x in (*near, *_BEYOND_A_DTYPE) for sign in (1, -1)}):
        leaves = [*tensors, _carrying(number)]
        expected = _in_eager(model, leaves)
        if expected is None:
            continue
        with contextlib.suppress(Refusal):
            actual, _ = entry.results(machine.run(entry.invocation(leaves)))
            if not all(map(functools.partial(_is_close, model), actual, expected)):
                return [(WRONG, f"at {number}")]
            verdict = RIGHT
    return [(verdict, "")]


def _in_eager(model: _WithASize, leaves: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """Return the model's results, or None if it fails or they would be large."""
    with contextlib.suppress(Exception):
        outlines = pytree.tree_leaves(model(*(each.to("meta") for each in leaves)))
        if sum(each.numel() for each in outlines) <= _MOST_ELEMENTS:
            return pytree.tree_leaves(model(*(each.clone() for each in leaves)))
    return None


def _is_close(model: _WithASize, actual: Any, expected: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    function = model.function
    if torch.Tag.nondeterministic_seeded in function.tags or "empty" in str(function):
        return True
    return torch.allclose(actual, expected, rtol=1e-2, atol=1e-3, equal_nan=True)
