"""Call two subjects alike, and say whether they agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .._arguments.call import Arguments
from .._sizes.contract import Finding
from . import running
from .running import Outcome, State, Subject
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
                    own[name].copy_(values)
            return self.subject.function(*args, **kwargs)

        copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in leaves]
        inputs = {f"input {at}": x for at, x in enumerate(copies) if isinstance(x, torch.Tensor)}
        return running.run(self.subject._replace(function=call), self.arguments(copies), inputs)


class Comparison:
    """Compares a candidate with a reference. A trial starts from the state that the last left."""

    def __init__(self, candidate: Side, reference: Side) -> None:
        self._candidate = candidate
        self._reference = reference
        self._state = State()  # so that a cache which is empty at export does not hide a difference

    def on(
        self,
        leaves: Sequence[Any],
        actual: Outcome | None = None,
        tolerance: Tolerance | None = None,
    ) -> Finding:
        """Run both on one call, unless the candidate's outcome is known already.

        It `FAILS` if the reference does.
        """
        try:
            expected = self._reference.run(leaves, self._state)
        except Exception:
            return Finding.FAILS
        try:
            actual = actual or self._candidate.run(leaves, self._state)
        except Exception:
            return Finding.DIFFERS

        def run_widened() -> dict[str, Any]:
            return self._reference.run(list(map(widened, leaves)), self._state).compared(actual)

        ours = actual.compared(expected)
        theirs = expected.compared(actual)
        if any((tolerance or Tolerance()).differences(ours, theirs, run_widened)):
            return Finding.DIFFERS
        self._state |= {name: expected.state[name] for name in expected.changed}
        return Finding.AGREES
