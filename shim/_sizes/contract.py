"""The size contract as data. Saved records hold these classes as lists of their fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._compat import Json
from .expressions import Expr, Place, evaluator, size, validate


class Axis(NamedTuple):
    """A dynamic axis of an input."""

    place: Place
    name: str | None  # the user's; a hint has none
    lower: int
    upper: int | None
    equals: Expr | None  # where other axes determine it
    line: str  # of the model, if that is what ties it


class Guard(NamedTuple):
    """An answer about sizes that may have decided what was recorded."""

    holds: Expr
    line: str
    only_warns: bool = False  # as when it holds for all sizes from 2

    def only_chooses_a_layout(self) -> bool:
        """Whether it tests for size 1 as torch's kernels do, for strides or broadcasting."""
        match self.holds:
            case ("!=", _, _) | (">=", _, 2):
                return self.only_warns
        return False


class Operation(NamedTuple):
    """A call of an operator, and the shapes that it gave when it was traced."""

    operator: str
    args: tuple[Any, ...]  # each a tag and its values; see operations.py
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[tuple[Expr | None, ...] | None, ...]  # None for what depends on data
    line: str


class Contract(NamedTuple):
    """The sizes at which a program is right."""

    example: tuple[tuple[int, ...], ...]  # the traced shape of each leaf; it binds static axes
    axes: tuple[Axis, ...] = ()
    guards: tuple[Guard, ...] = ()
    # What operators assumed. While all of it holds, every result has its traced shape.
    assumptions: tuple[Expr, ...] = ()
    # Calls that are not in the graph, though the model may have read the shape of a result.
    dropped: tuple[Operation, ...] = ()
    # It stems from format version 2, whose assumptions hold answers that should have been guards.
    is_outdated: bool = False
    # A guard is about a stride, which only torch's own guards check.
    needs_torch_guards: bool = False

    def conditions(self) -> Iterator[Guard]:
        """All that it demands of the sizes themselves."""
        axes = {axis.place: axis for axis in self.axes}
        for leaf, shape in enumerate(self.example):
            for index, traced in enumerate(shape):
                here = size((leaf, index))
                axis = axes.get((leaf, index))
                if axis is None:
                    yield Guard(("==", here, traced), "")
                    continue
                limits = {">=": axis.lower or None, "<=": axis.upper, "==": axis.equals}
                for test, other in limits.items():
                    if other is not None:
                        yield Guard((test, here, other), axis.line)
        yield from self.guards

    def traced_again(self, new: Contract) -> Contract:
        """The contract of a program that was made from this one's, and may assume more."""
        before = {axis.place: axis for axis in self.axes}
        guards = tuple(each for each in new.guards if not each.only_chooses_a_layout())
        return Contract(
            new.example,
            tuple(before.get(axis.place, axis)._replace(equals=axis.equals) for axis in new.axes),
            tuple({each.holds: each for each in guards + self.guards}.values()),
            tuple(dict.fromkeys(self.assumptions + new.assumptions)),
            tuple(dict.fromkeys(self.dropped + new.dropped)),
            self.is_outdated,
            self.needs_torch_guards or new.needs_torch_guards,
        )

    @classmethod
    def from_json(cls, data: Json) -> Contract:
        example, axes, guards, assumptions, dropped, *flags = (
            _tuples(data[field]) for field in cls._fields
        )
        return cls(
            example,
            tuple(map(Axis._make, axes)),
            tuple(map(Guard._make, guards)),
            assumptions,
            tuple(map(Operation._make, dropped)),
            *map(bool, flags),
        )

    def validate(self) -> None:
        """Raise unless a contract from a file is plain arithmetic that takes its own example."""
        conditions = list(self.conditions())
        for expr in [*self.assumptions, *(each.holds for each in conditions)]:
            validate(expr)
        for expr in self.assumptions:
            evaluator(expr)(self.example)
        for each in conditions:
            if not (evaluator(each.holds)(self.example) or each.only_warns):
                raise ValueError("it refuses its own example")


def _tuples(data: object) -> Any:
    return tuple(map(_tuples, data)) if isinstance(data, list) else data
