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
from .search import SizeSearch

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
    """Yield the contract's guards, and then each assumption of torch's that is seen to matter."""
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
    """Rewrite a condition with opposite comparisons in place of `not`, which IREE may lack."""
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
    search = SizeSearch(contract)
    groups = [search.dims_in(each.holds) for each in contract.guards]

    def varied(dim: Place, length: int) -> Iterator[Shapes]:
        tied = {other for group in groups if dim in group for other in group}
        return search.varied(dim, length, sorted(tied))

    def breaking(condition: Expr) -> Iterator[Shapes]:
        test = evaluator(condition)
        # Only a dim of the condition can break it, or one whose companion that is.
        own = search.dims_in(condition)
        related = own.union(*(group for group in groups if group & own)) or search.example
        for dim in sorted(related):
            lengths = _lengths_around(search.example[dim])
            found = (shapes for each in lengths for shapes in varied(dim, each))
            yield from (shapes for shapes in found if not passes(test, shapes))

    parts = [part for each in filter(None, contract.torch_guards) for part in _conjuncts(each)]
    for each in sorted(parts, key=lambda x: (_is_an_inequality(x), len(set(places(x))))):
        yield each, breaking(each)
    for dim, small in itertools.product(search.example, (0, 1)):
        yield ("!=", size(dim), small), varied(dim, small)


def _conjuncts(condition: Expr) -> Sequence[Expr]:
    match condition:
        case "&", *parts:
            return parts
    return [condition]


def _is_an_inequality(condition: Expr) -> bool:
    """Most of these only choose a layout."""
    return isinstance(condition, tuple) and condition[0] == "!="


def _lengths_around(traced: int) -> list[int]:
    """Return sizes above 1 to try for a dim, the nearest to the traced one first."""
    steps = [*range(1, _NEARBY), *(2**bits for bits in range(6, _LARGEST_BITS))]
    lengths = [traced + sign * step for step in steps for sign in (1, -1)]
    return list(dict.fromkeys(max(each, 2) for each in (*lengths, *range(_NEARBY, 1, -1))))
