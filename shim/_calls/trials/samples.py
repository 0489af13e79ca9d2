"""Choose the sizes to try a program at, where some of its dims are 0 or 1."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import torch
from torch.export import ExportedProgram

from ..._specs.programs.inputs import traced_inputs
from ..sizes.contract import Contract, Guard
from ..sizes.expressions import Expr, Place, Shapes, evaluator, passes, size
from ..sizes.search import SizeSearch

Group = tuple[Place, ...]  # dims that are varied as one
Pins = Mapping[Group, int]  # the groups that are 0 or 1
Pattern = tuple[int, ...]  # for each dim 0, 1, or 2 for any larger size

# If there are more dims than this, those that are equal in the example are varied as one.
_MOST_DIMS = 6
_MOST_GROUPS = 8
CHEAP_INPUTS = 2**16  # elements


class Samples:
    """The small sizes that a contract takes, if the guards on trial are excused."""

    def __init__(self, contract: Contract, program: ExportedProgram) -> None:
        self._example = contract.example
        ints = [at for at, x in enumerate(traced_inputs(program)) if isinstance(x, torch.SymInt)]
        settled = [each.demanded() for each in contract.conditions() if not each.awaits_trial()]
        self.search = SizeSearch(contract, settled, fixed=ints)
        self._dynamic = {axis.place for axis in contract.axes}
        self.dims = self.search.distinct_dims
        self._on_trial = {x: evaluator(x.holds) for x in contract.guards if x.awaits_trial()}
        self._asked = {dim for each in self._on_trial for dim in self.search.dims_in(each.holds)}
        self.groups = self._grouped()

    def pins(self) -> Iterator[Pins]:
        """Yield the ways of being small that are tried: each group, each pair, and all at once."""
        ones = dict.fromkeys(self.groups, 1)
        for count in 1, 2:
            for sizes in itertools.product((1, 0), repeat=count):
                for groups in itertools.combinations(self.groups, count):
                    if any(map(self._is_asked, groups)):
                        yield dict(zip(groups, sizes, strict=True))
        yield ones
        yield from (ones | {group: 0} for group in self.groups)

    def at(self, pins: Pins, least: int = 2, aims: Mapping[Place, int] = {}) -> Shapes | None:
        """Find sizes with these groups small, and other dims near their aims or above `least`.

        Dims that differ in the example differ here, so that a model which mixes them up shows it.
        """
        small = {dim: value for group, value in pins.items() for dim in group}
        others = sorted((x for x in self.dims if x not in small), key=self.step_of, reverse=True)
        traced = list(dict.fromkeys(self._example[leaf][axis] for leaf, axis in others))
        target = {dim: least + traced.index(self._example[dim[0]][dim[1]]) for dim in others}
        target |= {**aims, **small}
        wanted = [("==", size(dim), value) for dim, value in small.items()]
        preferred = [(">=", size(dim), 2) for dim in self.dims if dim not in small]
        free = {dim: target[dim] for dim in self.search.example}
        return self.search.near(free, wanted, preferred)

    def step_of(self, dim: Place) -> int:
        """Count the elements that an input gains if this dim grows by 1, with others at 1."""
        leaf, _ = dim
        sizes = enumerate(self._example[leaf])
        return math.prod(size for axis, size in sizes if (leaf, axis) not in self._dynamic)

    def pattern_of(self, shapes: Shapes) -> Pattern:
        return tuple(min(shapes[leaf][axis], 2) for leaf, axis in self.dims)

    def pins_of(self, shapes: Shapes) -> Pins:
        """Return each dim that is small in these shapes, as a group of its own."""
        pairs = zip(self.dims, self.pattern_of(shapes), strict=True)
        return {(dim,): value for dim, value in pairs if value < 2}

    def condition(self, pattern: Pattern) -> Expr:
        """Return the condition that a call's sizes have this pattern."""
        pairs = zip(self.dims, pattern, strict=True)
        return ("&", *((">=" if n == 2 else "==", size(place), n) for place, n in pairs))

    def broken_at(self, shapes: Shapes) -> list[Guard]:
        """Return the guards on trial that these sizes break."""
        return [guard for guard, test in self._on_trial.items() if not passes(test, shapes)]

    def _is_asked(self, group: Group) -> bool:
        return any(self._asked & self.search.dims_in(size(dim)) for dim in group)

    def _grouped(self) -> list[Group]:
        groups: dict[object, Group] = {}
        for leaf, axis in sorted(self.dims, key=lambda dim: not self._is_asked((dim,))):
            key = (leaf, axis) if len(self.dims) <= _MOST_DIMS else self._example[leaf][axis]
            groups[key] = (*groups.get(key, ()), (leaf, axis))
        return list(groups.values())[:_MOST_GROUPS]
