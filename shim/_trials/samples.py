"""Choose the sizes to try a program at, for each way in which some of its dims can be 0 or 1."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from .._sizes.contract import Contract, Guard
from .._sizes.expressions import Expr, Place, Shapes, evaluator, passes, places, size

Pattern = tuple[int, ...]  # for each dim 0, 1, or 2 for any larger size
_Sizes = tuple[int, ...]  # one for each group of axes that is varied

# The most groups of axes that are varied. Each further one would triple the patterns.
_MOST_GROUPS = 4
_NEAREST = 24  # how many candidates are tested against the contract, for one sample
# The most elements in the inputs of a sample that is larger than the example.
_MOST_ELEMENTS = 2**22


class Samples:
    """The sizes near the example that a contract takes, if the guards on trial are excused."""

    def __init__(self, contract: Contract, ints: Collection[int] = ()) -> None:
        """Sort candidates by their pattern. The leaves in `ints` are no sizes, and are left."""
        self._example = contract.example
        axes = [axis for axis in contract.axes if axis.place[0] not in ints]
        # A derived dim whose root is on no axis is stated in terms of itself.
        free = [x.place for x in axes if x.equals is None or x.place in places(x.equals)]
        tied = {x.place: x.equals for x in axes if x.equals is not None and x.place not in free}
        dims = {size(place): place for place in free}
        for place, equals in tied.items():
            dims.setdefault(equals, place)
        self._dims = list(dims.values())
        self._tied = {place: evaluator(equals) for place, equals in tied.items()}
        on_trial = list(filter(Guard.awaits_trial, contract.guards))
        self._on_trial = {each: evaluator(each.holds) for each in on_trial}
        settled = [each for each in contract.conditions() if not each.awaits_trial()]
        self._demands = [evaluator(each.demanded()) for each in settled]
        self._torch_guards = list(map(evaluator, contract.torch_guards))
        self._groups = self._grouped(free, set(places(tuple(x.holds for x in on_trial))))
        self._traced = tuple(self._example[leaf][axis] for (leaf, axis), *_ in self._groups)
        self.patterns = self._by_pattern()

    def of(self, pattern: Pattern, *, is_costly: bool) -> list[Shapes]:
        """Sizes of a pattern that break a guard on trial. A costly model gets two small ones."""
        targets = [self._all(2), self._all(3)]
        if not is_costly:
            following = tuple(each + 1 for each in self._traced)
            targets = [self._traced, following, self._all(2), tuple(map(_far, self._traced))]
        found: list[_Sizes] = []
        for target in targets:
            unused = [each for each in self.patterns[pattern] if each not in found]
            found += self._nearest(unused, target, must_break=True)
        return list(map(self._shapes, found))

    def smallest(self) -> Shapes:
        """The least sizes of 2 or more that the contract takes, or else the example's."""
        usual = self.patterns.get((2,) * len(self._dims), [])
        found = self._nearest(usual, self._all(2), must_break=False)
        return self._shapes(found[0]) if found else self._example

    def pattern_of(self, shapes: Shapes) -> Pattern:
        return tuple(min(shapes[leaf][axis], 2) for leaf, axis in self._dims)

    def condition(self, pattern: Pattern) -> Expr:
        """The condition that a call's sizes have this pattern."""
        pairs = zip(self._dims, pattern, strict=True)
        return ("&", *((">=" if n == 2 else "==", size(place), n) for place, n in pairs))

    def broken_at(self, shapes: Shapes) -> list[Guard]:
        """The guards on trial that these sizes break."""
        return [guard for guard, test in self._on_trial.items() if not passes(test, shapes)]

    def _grouped(self, free: Sequence[Place], asked: Collection[Place]) -> list[list[Place]]:
        """The axes that are varied as one. If there are many, those that the example has equal."""
        groups: dict[object, list[Place]] = {}
        for leaf, axis in sorted(free, key=lambda place: place not in asked):
            key = (leaf, axis) if len(free) <= _MOST_GROUPS else self._example[leaf][axis]
            groups.setdefault(key, []).append((leaf, axis))
        return list(groups.values())[:_MOST_GROUPS]

    def _by_pattern(self) -> dict[Pattern, list[_Sizes]]:
        # Sums of small sizes are there for an axis that is as long as two others.
        most = 6 if self._tied.keys() & self._dims else 3
        options = [sorted({*range(most + 1), n, n + 1, _far(n)}) for n in self._traced]
        shapes = list(map(list, self._example))
        tied = [place for place in self._dims if place in self._tied]
        found: dict[Pattern, list[_Sizes]] = {}
        for sizes in itertools.product(*options):
            self._fill(shapes, sizes, tied)
            pattern = self.pattern_of(shapes)
            if min(pattern, default=0) >= 0:
                found.setdefault(pattern, []).append(sizes)
        return found

    def _nearest(self, among: Sequence[_Sizes], target: _Sizes, must_break: bool) -> list[_Sizes]:
        """The candidate that breaks the fewest of torch's guards, and is nearest to the target."""
        broken = {}
        # The model may need sizes like the example's, such as multiples of 8.
        for sizes in dict.fromkeys([*_closest(among, target), *_closest(among, self._traced)]):
            shapes = self._shapes(sizes)
            if must_break and not self.broken_at(shapes):
                continue
            if self._is_affordable(shapes) and all(passes(x, shapes) for x in self._demands):
                broken[sizes] = sum(not passes(x, shapes) for x in self._torch_guards)
                if not broken[sizes]:
                    break
        return sorted(broken, key=broken.__getitem__)[:1]

    def _is_affordable(self, shapes: Shapes) -> bool:
        limit = max(_MOST_ELEMENTS, 2 * sum(map(math.prod, self._example)))
        return sum(map(math.prod, shapes)) <= limit

    def _all(self, value: int) -> _Sizes:
        return (value,) * len(self._groups)

    def _shapes(self, sizes: _Sizes) -> Shapes:
        shapes = list(map(list, self._example))
        self._fill(shapes, sizes, self._tied)
        return tuple(map(tuple, shapes))

    def _fill(self, shapes: list[list[int]], sizes: _Sizes, tied: Collection[Place]) -> None:
        for group, value in zip(self._groups, sizes, strict=True):
            for leaf, axis in group:
                shapes[leaf][axis] = value
        for leaf, axis in tied:
            try:
                shapes[leaf][axis] = int(self._tied[leaf, axis](shapes))
            except ArithmeticError:  # it divides by a size of 0, so no call has these sizes
                shapes[leaf][axis] = -1


def _far(traced: int) -> int:
    """A size well above the example's, and of the other parity."""
    return traced + 33


def _closest(among: Sequence[_Sizes], target: _Sizes) -> Iterator[_Sizes]:
    yield from heapq.nsmallest(_NEAREST, among, key=lambda sizes: math.dist(sizes, target))
