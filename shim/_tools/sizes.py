"""Choose other sizes for a program's dims, and resize the example to them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch

from .._structure.errors import Faults, StructureError
from .._structure.tree import Kind, Node

Trial = dict[sympy.Symbol, int]

# An upper bound is tried only if it is this small, or near the example, to keep a run affordable.
_SMALL = 128


class Sizes:
    def __init__(self, traced: Mapping[Node, Any], ranges: Mapping[Any, Any]) -> None:
        """`traced` has what the graph holds for each leaf of the example."""
        self._ranges = ranges
        self._leaves = list(traced)
        # The expression of each symbolic axis. A dynamic int counts as an axis `None`.
        self._axes: dict[tuple[Node, int | None], Any] = {}
        for node, value in traced.items():
            is_tensor = isinstance(value, torch.Tensor) and node.kind is Kind.TENSOR
            sizes = dict(enumerate(value.shape[: node.value.dim()])) if is_tensor else {None: value}
            for axis, size in sizes.items():
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                    self._axes[node, axis] = size.node.expr
        self._names: dict[Any, str] = {}
        for (node, axis), expr in self._axes.items():
            self._names.setdefault(
                expr, node.path if axis is None else f"{node.path}.shape[{axis}]"
            )
        self._example = self._solve()

    def trials(self) -> Iterator[Trial]:
        """The example, each dim changed alone, and all of them changed at once."""
        example = self._example
        candidates = [
            *(example | {symbol: size} for symbol in example for size in self._others(symbol)),
            {symbol: size + 1 + place for place, (symbol, size) in enumerate(example.items())},
            {symbol: 2 * size for symbol, size in example.items()},
        ]
        yield example
        seen = [example]
        for trial in candidates:
            if trial not in seen and self._in_range(trial):
                seen.append(trial)
                yield trial

    def variable(self) -> list[str]:
        """The dims that some trial changes."""
        described = [self.describe(trial) for trial in self.trials()]
        return [name for name in described[0] if len({each[name] for each in described}) > 1]

    def describe(self, trial: Trial) -> dict[str, int]:
        return {name: int(expr.subs(trial)) for expr, name in self._names.items()}

    def resize(self, trial: Trial) -> dict[Node, Any]:
        """Cut or repeat the example's own values, so that token ids and masks stay valid."""
        values = {node: node.value for node in self._leaves}
        sizes = {expr: int(expr.subs(trial)) for expr in self._names}
        for (node, axis), expr in self._axes.items():
            value, size = values[node], sizes[expr]
            if axis is None:
                values[node] = size
            elif size != value.shape[axis]:
                index = torch.arange(size, device=value.device) % value.shape[axis]
                values[node] = value.index_select(axis, index)
        return values

    def _solve(self) -> Trial:
        """The value of each symbol in the example. A derived dim's root may be on no axis."""
        sizes = {key: _size_of(*key) for key in self._axes}
        solved: Trial = {}
        for key, expr in sorted(self._axes.items(), key=lambda item: not item[1].is_Symbol):
            unknown = expr.free_symbols - solved.keys()
            if len(unknown) == 1:
                roots = (
                    sympy.solve(expr.subs(solved) - sizes[key], *unknown)
                    if expr.args
                    else [sizes[key]]
                )
                solved.update(zip(unknown, map(int, roots), strict=False))
        faults = Faults()
        for (node, axis), expr in self._axes.items():
            if expr.subs(solved) != sizes[node, axis]:
                faults.add(
                    node.path,
                    f"axis {axis} cannot be {sizes[node, axis]}: the program takes {expr}",
                )
        if faults:
            raise StructureError(faults.message("the example does not fit the exported program"))
        return solved

    def _others(self, symbol: sympy.Symbol) -> list[int]:
        size, bounds = self._example[symbol], self._ranges.get(symbol)
        others = [size + 1, size - 1, 2 * size, 2]
        if bounds is not None:
            others.append(int(max(1, bounds.lower)))
            if bounds.upper <= max(_SMALL, 4 * size):
                others.append(int(bounds.upper))
        return others

    def _in_range(self, trial: Trial) -> bool:
        ranged = [
            (e, bounds) for e, bounds in self._ranges.items() if e.free_symbols <= trial.keys()
        ]
        return all(1 <= expr.subs(trial) < sys.maxsize for expr in self._names) and all(
            bounds.lower <= expr.subs(trial) <= bounds.upper for expr, bounds in ranged
        )


def _size_of(node: Node, axis: int | None) -> int:
    return int(node.value if axis is None else node.value.shape[axis])
