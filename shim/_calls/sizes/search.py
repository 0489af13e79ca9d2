"""Find other sizes that a program takes. Trials, `verify` and compiled code all search here."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .contract import Contract
from .expressions import Expr, Place, Shapes, evaluator, numbers_in, passes, places, size

Sizes = Mapping[Place, int]  # a size for some dims, each under the first axis that has it

# An image may have to be a multiple of a patch or of a stride.
_MULTIPLES = (2, 4, 8, 16, 32, 64)
_NEARBY = 8
_MOST_DOUBLINGS = 14
_MOST_ELEMENTS = 2**22


class _Test(NamedTuple):
    """A condition. One of a lower rank counts for more than any number of a higher one."""

    rank: int
    holds: Callable[[Shapes], object]
    dims: frozenset[Place]
    numbers: frozenset[int]


_WANTED, _DEMANDED, _PREFERRED, _ASSUMED = _RANKS = range(4)


class SizeSearch:
    """Searches the sizes of those dims of a contract that can vary alone."""

    def __init__(
        self, contract: Contract, demands: Iterable[Expr] | None = None, fixed: Collection[int] = ()
    ) -> None:
        """Take a contract, or `demands` in place of its own. Leaves in `fixed` do not vary."""
        self._contract = contract
        axes = [axis for axis in contract.axes if axis.place[0] not in fixed]
        # A derived dim whose root is on no axis is stated in terms of itself.
        free = [x.place for x in axes if x.equals is None or x.place in places(x.equals)]
        self.example = {(leaf, axis): contract.example[leaf][axis] for leaf, axis in free}
        self.tied = {x.place: x.equals for x in axes if x.equals and x.place not in self.example}
        self._followers = {place: evaluator(equals) for place, equals in self.tied.items()}
        if demands is None:
            demands = (each.demanded() for each in contract.conditions())
        self._demands = [*demands, *((">=", ("size", *place), 0) for place in self.tied)]

    def shapes(self, sizes: Sizes) -> tuple[tuple[int, ...], ...]:
        """Return the example's shapes with these sizes, and with those that follow from them."""
        shapes = list(map(list, self._contract.example))
        self._fill(shapes, sizes, self.tied)
        return tuple(map(tuple, shapes))

    def varied(self, dim: Place, length: int, companions: Iterable[Place]) -> Iterator[Shapes]:
        """Yield the example with another size for a dim, then with each companion moved as far."""
        yield self.shapes({dim: length})
        step = length - self.example[dim]
        for other in companions:
            if other != dim and self.example[other] + step >= 0:
                yield self.shapes({dim: length, other: self.example[other] + step})

    @functools.cached_property
    def distinct_dims(self) -> list[Place]:
        """The first axis of each dim, derived ones included."""
        dims: dict[Expr, Place] = {}
        for axis in self._contract.axes:
            if axis.place in self.example or axis.place in self.tied:
                dims.setdefault(axis.equals or size(axis.place), axis.place)
        return list(dims.values())

    def is_affordable(self, shapes: Shapes) -> bool:
        """Return whether inputs of these shapes are small, or not much larger than the example."""
        return elements_in(shapes) <= max(_MOST_ELEMENTS, 2 * elements_in(self._contract.example))

    def meets_demands(self, shapes: Shapes) -> bool:
        return not self._failures(self._own, shapes)[_DEMANDED]

    def dims_in(self, expr: Expr) -> frozenset[Place]:
        """Return the dims on which an expression depends."""
        roots = (each for place in places(expr) for each in (place, *places(self.tied.get(place))))
        return frozenset(filter(self.example.__contains__, roots))

    def near(
        self, target: Sizes, wanted: Sequence[Expr] = (), preferred: Sequence[Expr] = ()
    ) -> tuple[tuple[int, ...], ...] | None:
        """Find shapes that meet the demands and the `wanted` conditions, or return None.

        They meet as many as they can of the `preferred` conditions and of what torch's operators
        have assumed, and are near to the target. A dim that the target lacks is as in the example.
        """
        target = self.example | dict(target)
        tests = [*self._tests(_WANTED, wanted), *self._tests(_PREFERRED, preferred), *self._own]
        sizes = dict(target)
        if any(self._failures(tests, self.shapes(sizes))):
            sizes = self._descend(tests, target)
        shapes = self.shapes(sizes)
        failures = self._failures(tests, shapes)
        return None if failures[_WANTED] or failures[_DEMANDED] else shapes

    def _descend(self, tests: Sequence[_Test], target: Sizes) -> dict[Place, int]:
        """Walk from the example towards the target, by the best change of one dim at a time."""
        sizes = dict(self.example)
        shapes = list(map(list, self._contract.example))
        has_moved = True
        while has_moved:
            has_moved = False
            for dims in self._moves:
                concerned = [each for each in tests if not each.dims.isdisjoint(dims)]
                followers = [each for each in self.tied if self._roots[each].intersection(dims)]
                now = {dim: sizes[dim] for dim in dims}
                options = self._options(dims, sizes, target, concerned)
                best = now, self._cost(now, shapes, followers, concerned, target)
                for option in (dict.fromkeys(dims, each) for each in options):
                    cost = self._cost(option, shapes, followers, concerned, target)
                    best = (option, cost) if cost < best[1] else best
                    if not any(cost[:-1]):  # the options that follow are further away
                        break
                self._fill(shapes, best[0], followers)
                sizes |= best[0]
                has_moved |= best[0] is not now
        return sizes

    def _options(
        self, dims: Sequence[Place], sizes: Sizes, target: Sizes, tests: Sequence[_Test]
    ) -> list[int]:
        """Return the sizes that are worth trying for a dim, from the nearest to its target."""
        aim = target[dims[0]]
        traced = self.example[dims[0]]
        # A condition turns at one of its numbers, or at another of its sizes.
        turns = {number for each in tests for number in each.numbers}
        turns |= {sizes[dim] for each in tests for dim in each.dims}
        options = {*range(_NEARBY), *range(aim, aim + _NEARBY), traced, traced // 2, 2 * traced}
        options |= {each + step for each in turns for step in (-1, 0, 1, 2)}
        options |= {aim << bits for bits in range(1, _MOST_DOUBLINGS)}
        options |= {-(-aim // each) * each for each in _MULTIPLES}
        return sorted((x for x in options if x >= 0), key=lambda x: (abs(x - aim), -x))

    def _cost(
        self,
        change: Sizes,
        shapes: list[list[int]],
        followers: Iterable[Place],
        tests: Sequence[_Test],
        target: Sizes,
    ) -> list[int]:
        self._fill(shapes, change, followers)
        distance = sum(abs(length - target[dim]) for dim, length in change.items())
        return [*self._failures(tests, shapes), distance]

    def _failures(self, tests: Sequence[_Test], shapes: Shapes) -> list[int]:
        counts = [0] * len(_RANKS)
        # Torch assumes of most sizes that they are above 1, which says nothing of the others.
        lifted = _Lifted(shapes)
        for each in tests:
            counts[each.rank] += not passes(each.holds, lifted if each.rank == _ASSUMED else shapes)
        return counts

    def _fill(self, shapes: list[list[int]], sizes: Sizes, followers: Iterable[Place]) -> None:
        for (leaf, axis), length in sizes.items():
            shapes[leaf][axis] = length
        for leaf, axis in followers:
            try:
                shapes[leaf][axis] = int(self._followers[leaf, axis](shapes))
            except (ArithmeticError, ValueError):  # it divides by 0, so no call has these sizes
                shapes[leaf][axis] = -1

    def _tests(self, rank: int, conditions: Iterable[Expr]) -> Iterator[_Test]:
        for each in conditions:
            dims = self.dims_in(each)
            if dims or rank == _WANTED:
                yield _Test(rank, evaluator(each), dims, frozenset(numbers_in(each)))

    @functools.cached_property
    def _own(self) -> list[_Test]:
        assumed = self._tests(_ASSUMED, self._contract.torch_guards)
        return [*self._tests(_DEMANDED, self._demands), *assumed]

    @functools.cached_property
    def _roots(self) -> dict[Place, frozenset[Place]]:
        return {place: self.dims_in(equals) for place, equals in self.tied.items()}

    @functools.cached_property
    def _moves(self) -> list[list[Place]]:
        """What changes in one step: each dim, and those that are equal in the example together."""
        equal: dict[int, list[Place]] = {}
        for dim, length in self.example.items():
            equal.setdefault(length, []).append(dim)
        return [*(x for x in equal.values() if len(x) > 1), *([dim] for dim in self.example)]


def elements_in(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


class _Lifted(Sequence[Sequence[int]]):
    """Shapes in which each size below 2 reads as 2."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, leaf: int) -> Sequence[int]:  # type: ignore[override]
        return [max(length, 2) for length in self._shapes[leaf]]
