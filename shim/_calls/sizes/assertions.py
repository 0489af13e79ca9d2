"""The conditions on sizes that a binary asserts, to refuse what a call from Python is refused for.

Python also replays the operators where a size is below 2 or a guard of torch's fails. A binary
cannot, so it asserts each such condition without which an operator is seen to give another shape.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from .check import SizeCheck
from .contract import Contract
from .expressions import COMPARISONS, Expr, Place, Shapes, evaluator, passes, places, size

_NEARBY = 64  # how many sizes on each side of the example's are tried
_LARGEST_BITS = 40
_OPPOSITES = COMPARISONS | {"&": "|", "|": "&"}
_TABULATED = 2**16  # how many sizes on each side of the example's
_MOST_RANGES = 64


class Assertions:
    """The conditions of one program. They are free of `not` wherever they can be."""

    def __init__(self, check: SizeCheck) -> None:
        self._check = check

    def __iter__(self) -> Iterator[tuple[Expr, str]]:
        """Yield each condition, and the words for it."""
        for condition, demand in _needed(self._check):
            yield _without_not(condition), demand

    def tabulated(self, condition: Expr) -> Expr:
        """Ranges of sizes in which a condition holds. All sizes but its last stay as traced."""
        example = self._check.contract.example
        *pinned, (leaf, axis) = sorted(set(places(condition)))
        traced = example[leaf][axis]
        test = evaluator(condition)
        shapes = list(map(list, example))

        def holds(length: int) -> bool:
            shapes[leaf][axis] = length
            return passes(test, shapes)

        lengths = range(max(0, traced - _TABULATED), traced + _TABULATED)
        runs = [list(run) for is_taken, run in itertools.groupby(lengths, holds) if is_taken]
        runs.sort(key=lambda run: max(run[0] - traced, traced - run[-1]))
        here = size((leaf, axis))
        ranges = [("&", (">=", here, x[0]), ("<=", here, x[-1])) for x in runs[:_MOST_RANGES]]
        fixed = [("==", size(place), example[place[0]][place[1]]) for place in pinned]
        return ("&", *fixed, ("|", *ranges)) if ranges else ("<", here, 0)


def _needed(check: SizeCheck) -> Iterator[tuple[Expr, str]]:
    """The contract's guards, and then each assumption of torch's that is seen to matter."""
    contract = check.contract
    dynamic = {axis.place for axis in contract.axes}
    guards = [x for x in contract.conditions() if not dynamic.isdisjoint(places(x.holds))]
    for guard in guards:
        yield guard.demanded(), check.wording.demand(guard)
    tests = [evaluator(each.demanded()) for each in guards]
    for condition, witnesses in _candidates(contract):
        taken = (each for each in witnesses if all(passes(test, each) for test in tests))
        witness = next(taken, None)
        if witness is not None and not check.has_traced_shapes(witness):
            tests.append(evaluator(condition))
            yield condition, check.wording.traced_for(condition)
    if False in contract.torch_guards:  # it stands for one that could not be written down
        for leaf, axis in sorted(dynamic):
            condition = "==", size((leaf, axis)), contract.example[leaf][axis]
            yield condition, check.wording.traced_for(condition)


def _without_not(condition: Expr) -> Expr:
    """The same condition with opposite comparisons in place of `not`, which IREE may lack."""
    match condition:
        case "not", ("not", operand):
            return _without_not(operand)
        case "not", (("&" | "|") as name, *operands):
            return (_OPPOSITES[name], *(_without_not(("not", each)) for each in operands))
        case "not", (str(name), left, right) if name in COMPARISONS:
            return _OPPOSITES[name], left, right
        case ("&" | "|") as name, *operands:
            return (name, *map(_without_not, operands))
    return condition


def _candidates(contract: Contract) -> Iterator[tuple[Expr, Iterator[Shapes]]]:
    """Conditions that may matter, each with shapes that break it. The likeliest come first."""
    parts = [part for each in filter(None, contract.torch_guards) for part in _conjuncts(each)]
    for each in sorted(parts, key=lambda x: (_is_an_inequality(x), len(set(places(x))))):
        yield each, _breaking(each, contract)
    for place in _free_places(contract):
        for small in (0, 1):
            yield ("!=", size(place), small), _varied(contract, place, small)


def _conjuncts(condition: Expr) -> Sequence[Expr]:
    match condition:
        case "&", *parts:
            return parts
    return [condition]


def _is_an_inequality(condition: Expr) -> bool:
    """Most of these only choose a layout."""
    return isinstance(condition, tuple) and condition[0] == "!="


def _free_places(contract: Contract) -> list[Place]:
    return [x.place for x in contract.axes if x.equals is None or x.place in places(x.equals)]


def _breaking(condition: Expr, contract: Contract) -> Iterator[Shapes]:
    """Shapes that break a condition by another size above 1 for one dim, the nearest first."""
    test = evaluator(condition)
    steps = [*range(1, _NEARBY), *(2**bits for bits in range(6, _LARGEST_BITS))]
    for leaf, axis in _free_places(contract):
        traced = contract.example[leaf][axis]
        sizes = [traced + sign * step for step in steps for sign in (1, -1)]
        for each in dict.fromkeys(max(x, 2) for x in (*sizes, *range(_NEARBY, 1, -1))):
            varied = _varied(contract, (leaf, axis), each)
            yield from (shapes for shapes in varied if not passes(test, shapes))


def _varied(contract: Contract, place: Place, length: int) -> Iterator[Shapes]:
    """The example with another size for a dim: alone, then with each that a guard ties to it."""
    alone = _resized(contract, contract.example, place, length)
    yield alone
    change = length - contract.example[place[0]][place[1]]
    groups = (set(places(each.holds)) for each in contract.guards)
    tied = {other for group in groups if place in group for other in group}
    for leaf, axis in sorted(tied.intersection(_free_places(contract)) - {place}):
        if alone[leaf][axis] + change >= 0:
            yield _resized(contract, alone, (leaf, axis), alone[leaf][axis] + change)


def _resized(contract: Contract, before: Shapes, place: Place, length: int) -> Shapes:
    """Shapes with another size for one axis, and for those that follow from it."""
    shapes = list(map(list, before))
    shapes[place[0]][place[1]] = length
    for axis in contract.axes:
        if axis.equals is not None and axis.place != place and place in places(axis.equals):
            shapes[axis.place[0]][axis.place[1]] = evaluator(axis.equals)(shapes)
    return tuple(map(tuple, shapes))
