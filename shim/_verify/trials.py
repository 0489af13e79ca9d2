"""Choose other sizes for a program's dims, and resize the example to them."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from .._calls.program.calls import CallCheck
from .._calls.program.record import Record
from .._calls.sizes.expressions import Place
from .._errors import Problems
from .._specs.arguments.tensors import resized
from .._specs.arguments.tree import TreeNode

Trial = dict[sympy.Symbol, int]

# Beyond these an upper bound is reported as skipped, to keep a run affordable.
_LARGEST_SIZE = 4096
_MOST_ELEMENTS = 2**24


class Trials:
    """The sizes to try a program at. A trial has one for each of its symbols."""

    def __init__(self, check: CallCheck | None, leaves: Sequence[TreeNode]) -> None:
        """Solve for the example's sizes. `leaves` are in the order of the program's inputs."""
        # The counts differ if a module is among the inputs. Then no size is varied.
        exprs = check.symbols.axes if check and len(check.placeholders) == len(leaves) else {}
        self._axes = {place: expr for place, expr in exprs.items() if expr.free_symbols}
        self._leaves = leaves
        self._ranges = check.program.range_constraints if check else {}
        contract = Record.of(check.program).contract if check else None
        self._declared = contract.axes if contract else None
        self._names: dict[sympy.Expr, str] = {}
        for (leaf, axis), expr in self._axes.items():
            path = leaves[leaf].path
            is_tensor = torch.is_tensor(leaves[leaf].value)
            self._names.setdefault(expr, f"{path}.shape[{axis}]" if is_tensor else path)
        self.example = self._solve(check) if check else {}

    def __iter__(self) -> Iterator[Trial]:
        """The example, each dim changed alone, and all of them changed at once."""
        example = self.example
        candidates = [
            example,
            *(example | {symbol: size} for symbol in example for size in self._others(symbol)),
            *self._holding_sums(),
            {symbol: size + 1 + place for place, (symbol, size) in enumerate(example.items())},
            {symbol: 2 * size for symbol, size in example.items()},
            dict.fromkeys(example, 1),
        ]
        for number, trial in enumerate(candidates):
            if trial not in candidates[:number] and (trial is example or self._is_declared(trial)):
                yield trial

    def with_a_companion(self, trial: Trial) -> Iterator[Trial]:
        """Variants of a trial in which one other dim changes by as much as the first."""
        steps = [trial[each] - size for each, size in self.example.items() if trial[each] != size]
        if len(steps) != 1:
            return
        for symbol, size in self.example.items():
            both = trial | {symbol: size + steps[0]}
            if trial[symbol] == size and self._is_declared(both):
                yield both

    def is_affordable(self, trial: Trial) -> bool:
        if all(trial[symbol] <= 4 * size + 8 for symbol, size in self.example.items()):
            return True
        shapes = self.shapes(trial)
        largest = max(shapes[leaf][axis] for leaf, axis in self._axes)
        return largest <= _LARGEST_SIZE and sum(map(math.prod, shapes)) <= _MOST_ELEMENTS

    def describe(self, trial: Trial) -> dict[str, int]:
        return {name: int(expr.subs(trial)) for expr, name in self._names.items()}

    def inputs(self, trial: Trial) -> dict[TreeNode, Any]:
        """The example at a trial's sizes, as fresh copies, since a run may write to them."""
        found: dict[TreeNode, Any] = {}
        for leaf, (node, shape) in enumerate(zip(self._leaves, self.shapes(trial), strict=True)):
            if torch.is_tensor(node.value):
                changed = {at: n for at, n in enumerate(shape) if n != node.value.shape[at]}
                found[node] = resized(node.value, changed) if changed else node.value.clone()
            elif (leaf, 0) in self._axes:
                found[node] = shape[0]
        return found

    def shapes(self, trial: Trial) -> list[list[int]]:
        sizes = {expr: int(expr.subs(trial)) for expr in self._names}
        shapes = self._example_shapes()
        for (leaf, axis), expr in self._axes.items():
            shapes[leaf][axis] = sizes[expr]
        return shapes

    def _example_shapes(self) -> list[list[int]]:
        def shape_of(value: object) -> list[int]:
            if isinstance(value, torch.Tensor):
                return list(value.shape)
            return [value] if type(value) is int else []

        return [shape_of(node.value) for node in self._leaves]

    def _solve(self, check: CallCheck) -> Trial:
        shapes = self._example_shapes()
        problems = Problems()
        for leaf, axis in self._axes:
            if axis >= len(shapes[leaf]):
                problems.add(self._leaves[leaf].path, f"has no axis {axis}")
        problems.raise_any("the example does not fit the exported program")
        free = dict.fromkeys(s for expr in self._names for s in sorted(expr.free_symbols, key=str))
        solved = {symbol: check.symbols.size_at(symbol, shapes) for symbol in free}
        sizes = {expr: expr.subs(solved) for expr in self._names}
        for (leaf, axis), expr in self._axes.items():
            size = shapes[leaf][axis]
            if size != sizes[expr]:
                path = self._leaves[leaf].path
                problems.add(path, f"axis {axis} cannot be {size}: the program takes {sizes[expr]}")
        problems.raise_any("the example does not fit the exported program")
        return solved

    def _others(self, symbol: sympy.Symbol) -> list[int]:
        size = self.example[symbol]
        bounds = self._ranges.get(symbol)
        others = [size + 1, size - 1, max(2 * size, 4), 2, 1]
        if bounds is not None:
            others.append(int(max(1, bounds.lower)))
            if bounds.upper < sys.maxsize - 1:
                # An operator may have lowered torch's bound by one that the program does take.
                others += [int(bounds.upper), int(bounds.upper) + 1]
        return others

    def _holding_sums(self) -> Iterator[Trial]:
        """Trials in which `past` changes without a dim that torch writes as `total - past`."""
        for expr in self._names:
            for one, other in itertools.combinations(sorted(expr.free_symbols, key=str), 2):
                if expr.coeff(one) == -expr.coeff(other) != 0:
                    yield self.example | {each: self.example[each] + 1 for each in (one, other)}

    def _is_declared(self, trial: Trial) -> bool:
        shapes = self.shapes(trial)
        return all(
            max(1, lower) <= shapes[leaf][axis] <= upper
            for (leaf, axis), (lower, upper) in self._bounds().items()
        )

    def _bounds(self) -> dict[Place, tuple[Any, Any]]:
        if self._declared is not None:
            return {axis.place: (axis.lower, axis.upper or math.inf) for axis in self._declared}
        ranges = {place: self._ranges.get(expr) for place, expr in self._axes.items()}
        return {
            place: (each.lower if each.lower > 2 else 1, each.upper) if each else (1, math.inf)
            for place, each in ranges.items()
        }
