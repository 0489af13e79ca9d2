"""The size contract as data. Saved records hold these classes as lists of their fields."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._compat import Json
from .expressions import Expr, Place, evaluator, places, size, validate

# The key of each field of a contract in a saved record.
_KEYS = "example", "axes", "guards", "assumptions", "dropped", "needs_torch_guards"


class Axis(NamedTuple):
    """A dynamic axis of an input."""

    place: Place
    name: str | None  # the name that the user gave it; None for a hint
    lower: int
    upper: int | None
    equals: Expr | None  # its size in terms of other axes, if they determine it
    line: str  # the model's line that ties it to other axes, if any


class Finding(str, enum.Enum):
    """What is known of a program at sizes that break a guard."""

    AGREES = "agrees"  # it was run beside the model, and gave the same
    DIFFERS = "differs"
    FAILS = "fails"  # the model raised an error
    UNTRIED = "untried"
    VOUCHED = "vouched"  # by the user


class Guard(NamedTuple):
    """An answer about sizes that may have decided what was recorded."""

    holds: Expr
    line: str
    # Whether a call that breaks it may still be right. That is so if only a size of 0 or 1 can,
    # since torch rules those out and models mostly test for them to take a shortcut.
    is_excusable: bool = False
    # Each has a condition on the call's sizes, and what is known where that holds.
    findings: tuple[tuple[Expr, Finding], ...] = ()

    def excuses(self) -> list[Expr]:
        """Return the conditions under which a call may break it."""
        return [at for at, found in self.findings if found in (Finding.AGREES, Finding.VOUCHED)]

    def demanded(self) -> Expr:
        """Return what a call has to meet: the guard, or one of its excuses."""
        excuses = self.excuses()
        return ("|", self.holds, *excuses) if excuses else self.holds

    def awaits_trial(self) -> bool:
        return self.is_excusable and not self.findings

    def with_findings(self, findings: Iterable[tuple[Expr, Finding]] = ()) -> Guard:
        """Return the guard after its trials. All sizes that they have left out count as untried."""
        return self._replace(findings=(*findings, (True, Finding.UNTRIED)))

    def only_chooses_a_layout(self) -> bool:
        """Return whether it tests for size 1 as torch's kernels do, for strides or broadcasting."""
        match self.holds:
            case ("!=", _, _) | (">=", _, 2) | ("<=", 2, _) | (">", _, 1) | ("<", 1, _):
                return self.awaits_trial()
        return False


def distinct(guards: Iterable[Guard]) -> tuple[Guard, ...]:
    """Drop each guard that demands the same as an earlier one, or less than another."""
    guards = list(guards)
    strict = {each.holds for each in guards if not each.is_excusable}
    kept: dict[tuple[Expr, bool], Guard] = {}
    for each in sorted(guards, key=lambda guard: guard.is_excusable):
        if not (each.is_excusable and each.holds in strict):
            kept.setdefault((each.demanded(), each.awaits_trial()), each)
    return tuple(kept.values())


class Operation(NamedTuple):
    """A call of an operator, and the shapes that it gave when it was traced."""

    operator: str
    # Each argument as a tag and its values, which operations.py writes and reads.
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[tuple[Expr | None, ...] | None, ...]  # None for what depends on data
    line: str


class Contract(NamedTuple):
    """The sizes at which a program is right."""

    # The traced shape of each leaf. A call must have the same size on each static axis.
    example: tuple[tuple[int, ...], ...]
    axes: tuple[Axis, ...] = ()
    guards: tuple[Guard, ...] = ()
    # Torch's own guards, mostly of operators. While all hold, every result has its traced shape.
    torch_guards: tuple[Expr, ...] = ()
    # Calls that are not in the graph, though the model may have read the shape of a result.
    dropped: tuple[Operation, ...] = ()
    # A guard is about a stride, which only torch's own guards check.
    needs_torch_guards: bool = False

    def conditions(self) -> Iterator[Guard]:
        """Yield all that it demands of the sizes themselves."""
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
        """Return the contract of a program that was made from this one's, and may assume more."""
        before = {axis.place: axis for axis in self.axes}
        guards = tuple(each for each in new.guards if not each.only_chooses_a_layout())
        return Contract(
            new.example,
            tuple(before.get(axis.place, axis)._replace(equals=axis.equals) for axis in new.axes),
            distinct(self.guards + guards),
            tuple(dict.fromkeys(self.torch_guards + new.torch_guards)),
            tuple(dict.fromkeys(self.dropped + new.dropped)),
            self.needs_torch_guards or new.needs_torch_guards,
        )

    def declared_as(self, axes: Iterable[Axis]) -> Contract:
        """Give its axes these names and bounds, and drop the guards that only repeat those."""
        by_place = {axis.place: axis for axis in axes}
        declared = tuple(by_place[axis.place]._replace(equals=axis.equals) for axis in self.axes)
        bare = self._replace(axes=declared, guards=())
        stated = {each.holds for each in bare.conditions()}
        return bare._replace(guards=tuple(x for x in self.guards if x.holds not in stated))

    def as_json(self) -> Json:
        return dict(zip(_KEYS, self, strict=True))

    @classmethod
    def from_json(cls, data: Json) -> Contract:
        example, axes, guards, torch_guards, dropped, needs_torch_guards = (
            as_tuples(data[key]) for key in _KEYS
        )
        return cls(
            example,
            tuple(map(Axis._make, axes)),
            tuple(_guard(*each) for each in guards),
            torch_guards,
            tuple(map(Operation._make, dropped)),
            bool(needs_torch_guards),
        )

    def validate(self) -> None:
        """Raise unless a contract from a file is plain arithmetic that takes its own example."""
        self._validate_types()
        conditions = list(self.conditions())
        findings = [at for each in self.guards for at, _ in each.findings]
        for expr in [*self.torch_guards, *findings, *(each.holds for each in conditions)]:
            validate(expr)
        for expr in [*self.torch_guards, *findings]:
            evaluator(expr)(self.example)
        for each in conditions:
            if not (evaluator(each.holds)(self.example) or each.is_excusable):
                raise ValueError("it refuses its own example")

    def _validate_types(self) -> None:
        known = {(leaf, at) for leaf, shape in enumerate(self.example) for at in range(len(shape))}
        read = [*(axis.place for axis in self.axes), *places(tuple(self))]
        numbers = [size for shape in self.example for size in shape]
        numbers += [each for place in read for each in place]
        numbers += [each for axis in self.axes for each in (axis.lower, axis.upper or 0)]
        texts = [x.line for part in (self.axes, self.guards, self.dropped) for x in part]
        texts += [axis.name for axis in self.axes if axis.name is not None]
        texts += [each.operator for each in self.dropped]
        if not (set(map(type, numbers)) <= {int} and set(map(type, texts)) <= {str}):
            raise ValueError("it has a value of the wrong type")
        if not known.issuperset(read):
            raise ValueError("it reads an axis that no input has")


def _guard(
    holds: Expr, line: str, is_excusable: bool, findings: Iterable[tuple[Expr, str]] = ()
) -> Guard:
    """Read a guard from a record. Up to format version 4 none has been tried."""
    guard = Guard(holds, line, is_excusable, tuple((at, Finding(x)) for at, x in findings))
    return guard.with_findings() if guard.awaits_trial() else guard


def as_tuples(data: object) -> Any:
    """Parsed JSON with a tuple for each list."""
    return tuple(map(as_tuples, data)) if isinstance(data, list) else data
