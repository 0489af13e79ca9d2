"""Decide whether a contract takes the sizes of a call, and say why not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._arguments.errors import Problems, plural
from .collect import conditions
from .contract import Contract, Decision, Operation
from .expressions import Expr, Place, Shapes, evaluator, places, show
from .replay import first_difference, operations_in
from .symbols import Symbols

_REMEMBERED = 1024
_Test = Callable[[Shapes], Any]


class Verdict(NamedTuple):
    refusal: str | None = None
    warning: str | None = None


class Judge:
    def __init__(
        self,
        contract: Contract,
        paths: Sequence[str],
        inputs: Sequence[Any],
        graph_module: torch.fx.GraphModule,
    ) -> None:
        self.contract = contract
        self._paths, self._inputs, self._graph_module = paths, inputs, graph_module
        self._axes = {axis.place: axis for axis in contract.axes}
        self._ranks = list(map(len, contract.example))
        self.verdict = functools.lru_cache(_REMEMBERED)(self._verdict)
        self._replay = functools.lru_cache(_REMEMBERED)(self._first_difference)
        self._replayed_with_ones: dict[tuple[Place, ...], Shapes] = {}

    def guard(self, shapes: Shapes) -> tuple[tuple[int, ...], ...]:
        """Have a tracer guard on what decides the verdict, and return its example's sizes."""
        try:
            for _, test in self._conditions:
                bool(test(shapes))
            if all(test(shapes) for test in self._assumptions):
                return example_of(shapes)
        except (TypeError, IndexError):  # not all arithmetic can be symbolic
            pass
        return tuple(tuple(map(int, shape)) for shape in shapes)

    def _verdict(self, shapes: Shapes) -> Verdict:
        refusals, warnings = Problems(), Problems()
        if list(map(len, shapes)) != self._ranks:
            for path, shape, rank in zip(self._paths, shapes, self._ranks, strict=True):
                if len(shape) != rank:
                    taken = plural(rank, "axis")
                    refusals.add(path, f"the program takes {taken}, the call has {len(shape)}")
        else:
            for decision in self._broken(shapes):
                problems = warnings if decision.only_excludes_one else refusals
                problems.add(*self._explain(decision, shapes))
            if not refusals:
                self._check_operators(shapes, refusals, warnings)
        if refusals:
            return Verdict(refusal=refusals.message("the exported program refuses these sizes"))
        if warnings:
            headline = "the exported program was traced for sizes of 2 or more, and may be wrong"
            return Verdict(warning=warnings.message(headline, "shim.verify tells whether it is."))
        return Verdict()

    def _broken(self, shapes: Shapes) -> list[Decision]:
        try:
            return [each for each, test in self._conditions if not test(shapes)]
        except (ArithmeticError, ValueError):
            return [each for each, test in self._conditions if not _holds(test, shapes)]

    def _check_operators(self, shapes: Shapes, refusals: Problems, warnings: Problems) -> None:
        ones = tuple([place for place in self._axes if shapes[place[0]][place[1]] == 1])
        failing = [each for each in self._assumptions if not _holds(each, shapes)]
        if not failing and (not ones or any(0 in shape for shape in shapes)):
            return
        if not failing:
            # Then only the ones can change a shape, so one replay serves a whole decoding loop.
            if len(self._replayed_with_ones) >= _REMEMBERED:
                self._replayed_with_ones.clear()
            if not self._replay(self._replayed_with_ones.setdefault(ones, shapes)):
                return
        if found := self._replay(shapes):
            operation, difference = found
            only_ones = ones and not (failing and self._replay(self._without_ones(shapes)))
            involved = set(places(operation))
            blamed = [at for at in (ones if only_ones else self._axes) if at in involved]
            path, sizes = self._sizes(blamed or ones or list(self._axes), shapes)
            at = f" at {operation.line}" if operation.line else ""
            problems = warnings if only_ones else refusals
            problems.add(path, f"{sizes}, where {operation.operator}{at} {difference}")

    def _without_ones(self, shapes: Shapes) -> Shapes:
        lifted = [list(shape) for shape in shapes]
        for leaf, axis in self._axes:
            lifted[leaf][axis] += lifted[leaf][axis] == 1
        return tuple(map(tuple, lifted))

    def _first_difference(self, shapes: Shapes) -> tuple[Operation, str] | None:
        return first_difference(self._operations, shapes, self.contract.example)

    @functools.cached_property
    def _conditions(self) -> list[tuple[Decision, _Test]]:
        return [(each, evaluator(each.holds)) for each in conditions(self.contract)]

    @functools.cached_property
    def _assumptions(self) -> list[_Test]:
        return list(map(evaluator, self.contract.assumptions))

    @functools.cached_property
    def _operations(self) -> list[Operation]:
        return [*operations_in(self._graph_module, Symbols(self._inputs)), *self.contract.dropped]

    def _explain(self, broken: Decision, shapes: Shapes) -> tuple[str, str]:
        involved = list(dict.fromkeys(places(broken.holds)))
        at = f" at {broken.line}" if broken.line else ""
        if broken in self.contract.decisions:
            path, sizes = self._sizes(involved, shapes)
            return path, f"{sizes}, but was traced for {self._show(broken.holds)}{at}"
        test, _, allowed = broken.holds  # type: ignore[misc]
        path, sizes = self._sizes(involved[:1], shapes)
        if not isinstance(allowed, tuple):
            words = {"==": "only", ">=": "at least", "<=": "at most"}[test]
            return path, f"{sizes}; the program takes {words} {allowed}"
        others = ", ".join(": ".join(self._sizes([each], shapes)) for each in involved[1:])
        wanted = f"{self._show(allowed)} = {evaluator(allowed)(shapes)}"
        return path, f"{sizes}; the program takes {wanted}{at}" + (f" ({others})" * bool(others))

    def _sizes(self, involved: Sequence[Place], shapes: Shapes) -> tuple[str, str]:
        """The first argument's path, and the sizes in words."""
        first, parts = self._paths[involved[0][0]], []
        for leaf, index in involved[:3]:
            axis, path = self._axes.get((leaf, index)), self._paths[leaf]
            is_int = isinstance(self._inputs[leaf], torch.SymInt)
            text = "the int" if is_int else f"axis {index}"
            text += f" of {path}" if path != first else ""
            text += f" ({axis.name!r})" if axis and axis.name else ""
            parts.append(f"{text} is {shapes[leaf][index]}")
        return first, " and ".join(parts)

    def _show(self, expr: Expr) -> str:
        names = {}
        for leaf, index in places(expr):
            axis, path = self._axes.get((leaf, index)), self._paths[leaf]
            unnamed = path if type(self._inputs[leaf]) is torch.SymInt else f"{path}.shape[{index}]"
            names[leaf, index] = axis.name if axis and axis.name else unnamed
        return show(expr, names)


def example_of(shapes: Shapes) -> tuple[tuple[Any, ...], ...]:
    """The sizes that symbolic ones stand for; None for one that depends on data."""
    return tuple(
        tuple(each.node.hint if isinstance(each, torch.SymInt) else each for each in shape)
        for shape in shapes
    )


def _holds(test: _Test, shapes: Shapes) -> bool:
    try:
        return bool(test(shapes))
    except (ArithmeticError, ValueError):  # such as a division by a size of 0
        return False
