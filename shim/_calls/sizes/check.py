"""Decide whether a contract takes the sizes of a call, and say why not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch.export import ExportedProgram

from ..._errors import Problems, SizeError, plural, with_patch
from ..._specs.programs.symbols import sizes_of
from . import capture
from .contract import Contract, Guard
from .expressions import Expr, Place, Shapes, evaluator, holds_at, passes, places
from .operations import operations_in
from .replay import Difference, Replay
from .shape_env import Symbols, example_of, torch_bounds
from .wording import Wording

_REMEMBERED = 1024
_Test = Callable[[Shapes], object]
_Item = TypeVar("_Item")


class SizeCheck:
    """Call it with a shape for each leaf. It raises unless the program is right there."""

    def __init__(
        self,
        contract: Contract,
        paths: Sequence[str],
        inputs: Sequence[object] = (),
        graph_module: torch.fx.GraphModule | None = None,
    ) -> None:
        """Take a contract. Without a graph it must hold all operators, as `standalone` does."""
        self.contract = contract
        self._paths = paths
        self._inputs = inputs
        self._graph_module = graph_module
        ints = {leaf for leaf, value in enumerate(inputs) if isinstance(value, torch.SymInt)}
        self.wording = Wording(contract, paths, ints)
        self._places = [axis.place for axis in contract.axes]
        self._ranks = list(map(len, contract.example))
        self.refusal = functools.lru_cache(_REMEMBERED)(self._refusal)

    @staticmethod
    def declared_by_torch(program: ExportedProgram, inputs: Sequence[object]) -> Contract:
        """Make a contract for a program without a record, from its ranges and its operators."""
        return capture.Capture().contract(
            program.graph_module, inputs, torch_bounds(program, inputs)
        )

    @staticmethod
    def describes(contract: Contract, inputs: Sequence[object]) -> bool:
        """Return whether a contract is for inputs of these ranks and static sizes."""
        shapes = list(map(sizes_of, inputs))
        dynamic = {axis.place for axis in contract.axes}
        if list(map(len, shapes)) != list(map(len, contract.example)):
            return False
        return all(
            isinstance(size, torch.SymInt) or (size == traced and (leaf, axis) not in dynamic)
            for leaf, shape in enumerate(shapes)
            for axis, (size, traced) in enumerate(zip(shape, contract.example[leaf], strict=True))
        )

    def __call__(self, shapes: Shapes) -> None:
        try:
            refusal = self.refusal(shapes)
        except TypeError:  # a symbolic size cannot be hashed
            refusal = self._refusal_while_tracing(shapes)
        if refusal:
            raise with_patch(SizeError(refusal), "size-contract")

    def has_traced_shapes(self, shapes: Shapes) -> bool:
        """Return whether each operator gives its traced shape, as compiled code needs."""
        problems = Problems()
        self._check_operators(shapes, problems, is_excused=False)
        return not problems

    def standalone(self) -> Contract:
        """Return the contract with every operator in it, which needs no graph to be checked."""
        return self.contract._replace(dropped=tuple(self._replay.operations))

    def _refusal_while_tracing(self, shapes: Shapes) -> str | None:
        """Judge symbolic sizes by their example, and pass the contract on to the tracer."""
        outer = capture.current.get()
        if outer:
            outer.called.append((self.standalone, shapes))
        example = example_of(shapes)
        if any(None in shape for shape in example):
            return None
        return self.refusal(example if outer else self._guard(shapes))

    def _guard(self, shapes: Shapes) -> tuple[tuple[int, ...], ...]:
        """Have a tracer guard on what decides the verdict, and return its example's sizes."""
        try:
            for _, test in self._conditions:
                bool(test(shapes))
            if all(test(shapes) for _, test in self._torch_guards):
                return example_of(shapes)
        except (TypeError, IndexError):  # not all arithmetic can be symbolic
            pass
        return tuple(tuple(map(int, shape)) for shape in shapes)

    def _refusal(self, shapes: Shapes) -> str | None:
        """Return why the program does not take these sizes, or None if it does."""
        problems = Problems()
        advice: list[str] = []
        if list(map(len, shapes)) != self._ranks:
            for path, shape, rank in zip(self._paths, shapes, self._ranks, strict=True):
                if len(shape) != rank:
                    taken = plural(rank, "axis")
                    problems.add(path, f"the program takes {taken}, the call has {len(shape)}")
        else:
            broken = _broken(self._conditions, shapes)
            unexcused = [x for x in broken if not any(holds_at(at, shapes) for at in x.excuses())]
            for guard in unexcused:
                problems.add(*self.wording.broken(guard, shapes))
            if not unexcused:
                advice = self._check_operators(shapes, problems, is_excused=bool(broken))
            elif all(guard.is_excusable for guard in unexcused):
                guard = unexcused[0]
                found = next((x for at, x in guard.findings if holds_at(at, shapes)), None)
                advice = [self.wording.advice(found, list(places(guard.holds)), shapes)]
        if not problems:
            return None
        return problems.message("the exported program refuses these sizes", *advice)

    def _check_operators(self, shapes: Shapes, problems: Problems, is_excused: bool) -> list[str]:
        """Replay the operators if torch's guards fail or a size is below 2, and return advice.

        With `is_excused`, the call's small sizes have been shown to be right, or vouched for.
        """
        failing = _broken(self._torch_guards, shapes)
        small = [(leaf, axis) for leaf, axis in self._places if 0 <= shapes[leaf][axis] < 2]
        found = self._difference(shapes, failing, small) if failing or small else None
        if not found:
            return []
        lifted = [list(shape) for shape in shapes]
        for leaf, axis in small:
            lifted[leaf][axis] = 2
        only_small = small and not self._difference(lifted, _broken(self._torch_guards, lifted), [])
        if only_small and is_excused:
            return []
        operation = found.operation
        suspects = small if only_small else self._places
        involved = set(places(operation))
        blamed = [place for place in suspects if place in involved] or suspects
        path, sizes = self.wording.sizes(blamed, shapes)
        at = f" at {operation.line}" if operation.line else ""
        problems.add(path, f"{sizes}, where {operation.operator}{at} {found.text}")
        can_vouch = only_small and not found.is_failure
        return [self.wording.advice(None, blamed, shapes)] if can_vouch else []

    def _difference(
        self, shapes: Shapes, failing: list[Expr], small: list[Place]
    ) -> Difference | None:
        assumed = set(self._places_in(failing))
        return self._replay.first_difference(shapes, assumed.union(small), assumed)

    def _places_in(self, guards: list[Expr]) -> list[Place]:
        """Return the axes that guards are about. A plain `False` may be about any."""
        found = (list(places(each)) or self._places for each in guards)
        return list(dict.fromkeys(place for each in found for place in each))

    @functools.cached_property
    def _conditions(self) -> list[tuple[Guard, _Test]]:
        return [(each, evaluator(each.holds)) for each in self.contract.conditions()]

    @functools.cached_property
    def _torch_guards(self) -> list[tuple[Expr, _Test]]:
        return [(each, evaluator(each)) for each in self.contract.torch_guards]

    @functools.cached_property
    def _replay(self) -> Replay:
        if self._graph_module is None:
            return Replay(self.contract, [])
        return Replay(self.contract, operations_in(self._graph_module, Symbols(self._inputs)))


def _broken(tests: Sequence[tuple[_Item, _Test]], shapes: Shapes) -> list[_Item]:
    """Return the items whose test does not hold at these shapes."""
    try:
        return [each for each, test in tests if not test(shapes)]
    except (ArithmeticError, ValueError):
        return [each for each, test in tests if not passes(test, shapes)]
