"""The size contract as data. Saved records hold these classes as lists of their fields."""

from __future__ import annotations

from typing import Any, NamedTuple

from .expressions import Expr, Place


class Axis(NamedTuple):
    """A dynamic axis of an input."""

    place: Place
    name: str | None  # the user's; a hint has none
    lower: int
    upper: int | None
    equals: Expr | None  # where other axes determine it
    line: str  # of the model, if that is what ties it


class Decision(NamedTuple):
    """Something about sizes that traced Python relied on, such as the test of an `if`."""

    holds: Expr
    line: str
    only_excludes_one: bool  # it is true of all sizes from 2


class Operation(NamedTuple):
    """A call of an operator, and the shapes that it gave when it was traced."""

    operator: str
    args: tuple[Any, ...]  # each a tag and its values; see replay.py
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[tuple[Expr | None, ...] | None, ...]  # None for what depends on data
    line: str


class Contract(NamedTuple):
    example: tuple[tuple[int, ...], ...]  # the traced shape of each leaf; it binds static axes
    axes: tuple[Axis, ...]
    decisions: tuple[Decision, ...]
    # What operators assumed. While all of it holds, every result has its traced shape.
    assumptions: tuple[Expr, ...]
    # Calls that torch dropped from the graph as unused, though the model may have read a shape.
    dropped: tuple[Operation, ...]
