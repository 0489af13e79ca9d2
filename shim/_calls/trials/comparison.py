"""Call a program and its reference alike, and say whether they agree."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from ..._specs.arguments.call import Arguments
from ..sizes.contract import Finding
from ..sizes.expressions import Shapes
from . import running, subjects
from .running import Outcome, State, Subject
from .thresholds import Questions, QuestionsNoted
from .tolerance import Tolerance, in_float64


class Side(NamedTuple):
    """A subject, and the way to make its arguments from the leaves of a call."""

    subject: Subject
    arguments: Callable[[Sequence[Any]], Arguments]
    paths: Sequence[str] = ()  # what messages call the leaves; without these they have numbers

    def run(self, leaves: Sequence[Any], state: State | None = None) -> Outcome:
        """Call it on copies of the leaves, starting from `state` where that has a value."""

        def call(*args: object, **kwargs: object) -> object:
            own = self.subject.state() if state else {}
            for name, values in (state or {}).items():
                if name in own and own[name].shape == values.shape:
                    own[name].data.copy_(values)
            return self.subject.function(*args, **kwargs)

        copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in leaves]
        paths = self.paths or [f"input {at}" for at in range(len(copies))]
        inputs = {path: x for path, x in zip(paths, copies, strict=True) if torch.is_tensor(x)}
        return running.run(self.subject._replace(function=call), self.arguments(copies), inputs)

    def attempt(self, leaves: Sequence[Any], state: State | None = None) -> Outcome | None:
        """Run the subject, and return None if it raises."""
        try:
            return self.run(leaves, state)
        except Exception:
            return None

    def run_in_float64(self, leaves: Sequence[Any], state: State | None = None) -> Outcome:
        return self.run(list(map(in_float64, leaves)), state)

    @contextmanager
    def in_a_row(self) -> Iterator[Side]:
        """Give the block a side whose calls each start from the state that the last has left."""
        with self.subject.state_preserved(), running.generators_preserved():
            yield self._replace(subject=self.subject.unrestored())

    def within(self, context: Callable[[], AbstractContextManager[object]]) -> Side:
        """Return this side, with each of its calls made in a context."""

        def call(*args: object, **kwargs: object) -> object:
            with context():
                return self.subject.function(*args, **kwargs)

        return self._replace(subject=self.subject._replace(function=call))

    def judge(
        self, actual: Outcome | None, expected: Outcome | None, leaves: Sequence[Any]
    ) -> Finding:
        """Compare another side's outcome with the one that this side has given for these leaves."""
        return judge(actual, expected, lambda: self.run_in_float64(leaves))


def judge(
    actual: Outcome | None,
    expected: Outcome | None,
    run_in_float64: Callable[[], Outcome],
    tolerance: Tolerance | None = None,
) -> Finding:
    """Compare two outcomes, of which None is a failure. The last argument repeats the second."""
    if expected is None:
        return Finding.FAILS
    if actual is None:
        return Finding.DIFFERS
    found = differences(actual, expected, run_in_float64, tolerance or Tolerance())
    return Finding.DIFFERS if any(found) else Finding.AGREES


def differences(
    actual: Outcome, expected: Outcome, run_in_float64: Callable[[], Outcome], tolerance: Tolerance
) -> Iterator[tuple[str, str]]:
    """Yield each path at which two outcomes differ, and how.

    Trials, `verify`, `diff` and the check of compiled code all compare here. `run_in_float64`
    repeats the run that gave `expected`, and is called only to tell rounding from a fault.
    """
    compared = actual.compared(expected), expected.compared(actual)
    return tolerance.differences(*compared, lambda: run_in_float64().compared(actual))


class Pair:
    """A program and its reference. Each method is a trial, on the example at other sizes.

    A seed gives the inputs random values, and a seed of 0 the example's own.
    """

    def __init__(self, program: Side, reference: Side, example: Sequence[Any]) -> None:
        self.program = program
        self.reference = reference
        self.example = example
        # A comparison starts from the state that the last one has left, so that a cache which is
        # empty at export does not hide a difference.
        self._state = State()
        self._outcomes: dict[tuple[Shapes, int], Outcome | None] = {}

    def expected_at(self, shapes: Shapes, seed: int) -> Outcome | None:
        """Return the reference's outcome from its first state, and keep it for later trials."""
        if (shapes, seed) not in self._outcomes:
            leaves = subjects.inputs_at(self.example, shapes, seed)
            self._outcomes[shapes, seed] = self.reference.attempt(leaves)
        return self._outcomes[shapes, seed]

    def reference_runs(self, shapes: Shapes, seed: int) -> bool:
        return self.expected_at(shapes, seed) is not None

    def compare_at(
        self, shapes: Shapes, seed: int, most_watched: int = 0, tolerance: Tolerance | None = None
    ) -> tuple[Finding, Questions]:
        """Run both. Also give the reference's questions about sizes up to `most_watched`."""
        leaves = subjects.inputs_at(self.example, shapes, seed)
        state = dict(self._state)
        notes = QuestionsNoted(most_watched)
        watched = self.reference.within(notes.active) if most_watched else self.reference
        expected = watched.attempt(leaves, state)
        actual = expected and self.program.attempt(leaves, state)
        repeat = functools.partial(self.reference.run_in_float64, leaves, state)
        finding = judge(actual, expected, repeat, tolerance)
        if expected and finding is Finding.AGREES:
            self._state |= {name: expected.state[name] for name in expected.changed}
            if self._state and not state:
                return self.compare_at(shapes, seed and seed + 10, 0, tolerance)[0], notes.questions
        return finding, notes.questions

    def questions_at(self, shapes: Shapes, seed: int, most_watched: int) -> Questions:
        notes = QuestionsNoted(most_watched)
        self.reference.within(notes.active).attempt(subjects.inputs_at(self.example, shapes, seed))
        return notes.questions
