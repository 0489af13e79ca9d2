"""Choose the sizes at which `verify` runs a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from .._calls.program.calls import CallCheck
from .._calls.sizes.contract import Contract
from .._calls.sizes.expressions import Expr, Place, Shapes, numbers_in, size
from .._calls.sizes.search import SizeSearch, elements_in
from .._errors import Problems
from .._specs.arguments.tree import TreeNode

_HEADLINE = "the example does not fit the exported program"

# Beyond these an upper bound is reported as skipped, to keep a run affordable.
_LARGEST_SIZE = 4096
_MOST_ELEMENTS = 2**24


class SizesToTry:
    """Shapes near an example that a program's spec declares, whether or not it takes them."""

    def __init__(self, check: CallCheck | None, leaves: Sequence[TreeNode]) -> None:
        """Start from the example with these leaves. Without a check, no size is varied."""
        self._leaves = leaves
        self._contract = _contract_at(check, leaves)
        self.example = self._contract.example
        declared = self._contract._replace(guards=(), torch_guards=())
        demands = [each.holds for each in declared.conditions()]
        demands += [(">=", size(axis.place), 1) for axis in declared.axes]
        self._search = SizeSearch(declared, demands)
        self._refuse_broken_ties()

    def __iter__(self) -> Iterator[Shapes]:
        """Yield the example, each dim changed alone, and all of them changed at once."""
        search = self._search
        sizes = search.example
        together = [
            {dim: length + step for step, (dim, length) in enumerate(sizes.items(), 1)},
            {dim: 2 * length for dim, length in sizes.items()},
            dict.fromkeys(sizes, 1),
        ]
        alone = (self._with(dim, length) for dim in sizes for length in self._lengths_for(dim))
        found = filter(None, [*alone, *map(search.near, together)])
        return iter(dict.fromkeys([self.example, *found]))

    def with_a_companion(self, shapes: Shapes) -> Iterator[Shapes]:
        """Yield variants in which one other dim changes by as much as the only one that has."""
        search = self._search
        changed = [x for x, length in search.example.items() if shapes[x[0]][x[1]] != length]
        if len(changed) != 1:
            return
        leaf, axis = changed[0]
        _, *variants = search.varied((leaf, axis), shapes[leaf][axis], search.example)
        yield from filter(search.meets_demands, variants)

    def is_affordable(self, shapes: Shapes) -> bool:
        sizes = [(shapes[x][y], self.example[x][y]) for x, y in self._search.distinct_dims]
        if all(length <= 4 * given + 8 for length, given in sizes):
            return True
        return max(sizes)[0] <= _LARGEST_SIZE and elements_in(shapes) <= _MOST_ELEMENTS

    def describe(self, shapes: Shapes) -> dict[str, int]:
        """Return the size of each dim, under the first axis that has it."""
        sizes = {}
        for leaf, axis in sorted(self._search.distinct_dims):
            node = self._leaves[leaf]
            name = f"{node.path}.shape[{axis}]" if torch.is_tensor(node.value) else node.path
            sizes[name] = shapes[leaf][axis]
        return sizes

    def _with(self, dim: Place, length: int) -> Shapes | None:
        """Return shapes in which a dim has this size, or the next one beyond, or the nearest."""
        beyond: Expr = ">=" if length > self._search.example[dim] else "<=", size(dim), length
        return self._search.near({dim: length}, [beyond]) or self._search.near({dim: length})

    def _lengths_for(self, dim: Place) -> list[int]:
        given = self._search.example[dim]
        axis = next(each for each in self._contract.axes if each.place == dim)
        guards = [*(each.holds for each in self._contract.guards), *self._contract.torch_guards]
        bounds = [x for x in guards if _is_a_bound(x) and self._search.dims_in(x) == {dim}]
        turns = {number + step for x in bounds for number in numbers_in(x) for step in (0, 1)}
        lengths = [given + 1, given - 1, max(2 * given, 4), 2, 1, axis.lower, axis.upper]
        return list(filter(None, dict.fromkeys([*lengths, *sorted(turns)])))

    def _refuse_broken_ties(self) -> None:
        problems = Problems()
        tied = self._search.shapes({})
        for leaf, axis in self._search.tied:
            given = self.example[leaf][axis]
            if given != tied[leaf][axis]:
                text = f"axis {axis} cannot be {given}: the program takes {tied[leaf][axis]}"
                problems.add(self._leaves[leaf].path, text)
        problems.raise_any(_HEADLINE)


def _is_a_bound(condition: Expr) -> bool:
    return isinstance(condition, tuple) and condition[0] in ("<", "<=", ">", ">=")


def _contract_at(check: CallCheck | None, leaves: Sequence[TreeNode]) -> Contract:
    """Return the contract of a program, with the shapes of these leaves for its example."""
    values = [leaf.value for leaf in leaves]
    if check and not check.sizes:
        check = CallCheck(check.program, needs_contract=True)
    # The counts differ if a module is among the inputs.
    if not (check and check.sizes and len(check.leaves) == len(leaves)):
        return Contract(tuple(tuple(x.shape) if torch.is_tensor(x) else () for x in values))
    shapes = tuple(map(tuple, check.shapes_of(values)))
    problems = Problems()
    for leaf, axis in (each.place for each in check.sizes.contract.axes):
        if axis >= len(shapes[leaf]):
            problems.add(leaves[leaf].path, f"has no axis {axis}")
    problems.raise_any(_HEADLINE)
    return check.sizes.contract._replace(example=shapes)
