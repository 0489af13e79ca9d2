"""Call a program and its reference alike, and say whether they agree. This runs in a sandbox."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from ..._specs.arguments.call import Arguments
from ..sizes.contract import Finding
from ..sizes.expressions import Shapes
from . import running, subjects
from .running import Outcome, State, Subject
from .thresholds import Questions, QuestionsNoted
from .tolerance import Tolerance, widened


class Side(NamedTuple):
    """A subject, and the way to make its arguments from the leaves of a call."""

    subject: Subject
    arguments: Callable[[Sequence[Any]], Arguments]

    def run(self, leaves: Sequence[Any], state: State | None = None) -> Outcome:
        """Call it on copies of the leaves, starting from `state` where that has a value."""

        def call(*args: object, **kwargs: object) -> object:
            own = self.subject.state() if state else {}
            for name, values in (state or {}).items():
                if name in own and own[name].shape == values.shape:
                    own[name].data.copy_(values)
            return self.subject.function(*args, **kwargs)

        copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in leaves]
        inputs = {f"input {at}": x for at, x in enumerate(copies) if isinstance(x, torch.Tensor)}
        return running.run(self.subject._replace(function=call), self.arguments(copies), inputs)

    def attempt(self, leaves: Sequence[Any], state: State | None = None) -> Outcome | None:
        """The same, or None if the subject raises."""
        try:
            return self.run(leaves, state)
        except Exception:
            return None

    def within(self, context: Callable[[], AbstractContextManager[object]]) -> Side:
        """This side, with each of its calls made in a context."""

        def call(*args: object, **kwargs: object) -> object:
            with context():
                return self.subject.function(*args, **kwargs)

        return self._replace(subject=self.subject._replace(function=call))

    def judge(
        self, actual: Outcome | None, expected: Outcome | None, leaves: Sequence[Any]
    ) -> Finding:
        """Compare another side's outcome with the one that this side has given for these leaves."""
        return judge(actual, expected, lambda: self.run(list(map(widened, leaves))))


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
    compared = actual.compared(expected), expected.compared(actual)
    found = (tolerance or Tolerance()).differences(
        *compared, lambda: run_in_float64().compared(actual)
    )
    return Finding.DIFFERS if any(found) else Finding.AGREES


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
        """The reference's outcome from its first state. It is kept for the trials that follow."""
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

        def run_in_float64() -> Outcome:
            return self.reference.run(list(map(widened, leaves)), state)

        finding = judge(actual, expected, run_in_float64, tolerance)
        if expected and finding is Finding.AGREES:
            self._state |= {name: expected.state[name] for name in expected.changed}
            if self._state and not state:
                return self.compare_at(shapes, seed and seed + 10, 0, tolerance)[0], notes.questions
        return finding, notes.questions

    def questions_at(self, shapes: Shapes, seed: int, most_watched: int) -> Questions:
        notes = QuestionsNoted(most_watched)
        self.reference.within(notes.active).attempt(subjects.inputs_at(self.example, shapes, seed))
        return notes.questions
