"""Find an operator whose result, at given sizes, lacks the shape that it was traced with.

Each call is made alone, on fake tensors of its traced inputs. Up to the first that differs, those
are the real shapes.
"""

from __future__ import annotations

from collections.abc import Iterable, Set
from typing import NamedTuple

from . import internals, operations
from .contract import Contract, Operation
from .expressions import Place, Shapes, places

_REMEMBERED = 16384


class Difference(NamedTuple):
    """An operator whose result has another shape than was traced, or that fails."""

    operation: Operation
    text: str
    is_failure: bool = False


class Replay:
    """The operators of a program, which can be run alone at other sizes."""

    def __init__(self, contract: Contract, recorded: Iterable[Operation]) -> None:
        self._example = contract.example
        self.operations = [*recorded, *contract.dropped]
        self._unsafe = {each for each in contract.dropped if not operations.is_pure(each)}
        self._places = [tuple(dict.fromkeys(places(each))) for each in self.operations]
        # Results are cached by the sizes that an operator reads, so a decoding loop replays only
        # what grows.
        self._known: dict[tuple[int, ...], Difference | None] = {}

    def first_difference(
        self, shapes: Shapes, suspects: Set[Place], needs_proof: Set[Place]
    ) -> Difference | None:
        """Return the first operator whose shapes differ, among those that read a suspect size.

        One that fails at the example too needs more than shapes, and cannot be replayed. That
        counts as a difference if it reads a size in `needs_proof`.
        """
        numbers = [at for at, read in enumerate(self._places) if not suspects.isdisjoint(read)]
        with internals.fake_mode():
            for number in numbers:
                found = self._difference(number, shapes)
                if found is None:
                    continue
                usual = self._difference(number, self._example) if found.is_failure else None
                if not (usual and usual.is_failure):
                    return found
                if not needs_proof.isdisjoint(self._places[number]):
                    return found._replace(text="may have assumed others, and cannot be replayed")
        return None

    def _difference(self, number: int, shapes: Shapes) -> Difference | None:
        key = number, *(shapes[leaf][axis] for leaf, axis in self._places[number])
        if len(self._known) >= _REMEMBERED:
            self._known = {}
        # Keep a reference, since another thread may replace the cache meanwhile.
        known = self._known
        if key not in known:
            known[key] = self._compare(self.operations[number], shapes)
        return known[key]

    def _compare(self, operation: Operation, shapes: Shapes) -> Difference | None:
        if operation in self._unsafe:
            return Difference(operation, "may have side effects", is_failure=True)
        try:
            results = operations.run(operation, shapes)
            count = len(operation.results)
            if len(results) != count:
                text = f"gives {len(results)} results, and was traced with {count}"
                return Difference(operation, text)
            for result, traced in zip(results, operation.results, strict=True):
                if traced is None:
                    continue
                found = list(result.shape)
                wanted = [operations.size_at(n, shapes) for n in traced]
                known = [place for place, each in enumerate(traced) if each is not None]
                if len(found) != len(wanted) or any(found[at] != wanted[at] for at in known):
                    text = f"gives the shape {found}, and was traced as if it gave {wanted}"
                    return Difference(operation, text)
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            return Difference(operation, f"fails: {first_line}", is_failure=True)
        return None
