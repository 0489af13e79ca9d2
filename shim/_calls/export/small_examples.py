"""Trace an example of size 0 or 1 as a larger copy, since torch fixes those sizes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from ... import _compat
from ..._errors import StructureError
from ..._patches.steps import step
from ..._specs.dynamic_shapes.dims import admits, derivation, must_be_dynamic, name_of, root_of
from ..._specs.export.state import ExampleAxis, Export, Traced

_MOST_ATTEMPTS = 8


@dataclass(eq=False)
class _Dim:
    """All the axes that follow one root, and its size in the example."""

    size: int
    axes: list[ExampleAxis]

    def takes(self, size: int) -> bool:
        return all(admits(axis.dim, _derived(axis, size)) for axis in self.axes)


@step("small-examples", otherwise=lambda _: [{}])
def candidates(export: Export) -> list[dict[ExampleAxis, int]]:
    """Return the sizes to give the example's axes, for each attempt in turn.

    An example without a dynamic axis of size 0 or 1 gets one attempt, in which no size changes.
    """
    is_usual = all(x.example >= 2 and root_of(x.dim) is x.dim for x in export.axes)
    dims = [] if is_usual else _dims(export)
    small = [dim for dim in dims if _is_small(dim)]
    if not small or _compat.traces_small_sizes():
        return [{}]
    # Adding 2 keeps the example's parity. The model may need the other, or the spec allow no more.
    first = {dim: dim.size + (2 if dim.takes(dim.size + 2) else 1) for dim in small}
    second = {dim: size + (1 if size == 2 else -1) for dim, size in first.items()}
    second = {dim: size if dim.takes(size) else first[dim] for dim, size in second.items()}
    return _fitting(dims, [first, second]) or [{}]


def may_cause(error: Exception) -> bool:
    """Return whether a wrong size could cause this error, so that another size may cure it."""
    of_the_model = KeyError, AttributeError, NameError, TypeError, ImportError, OSError
    return isinstance(error, StructureError) or not isinstance(error, of_the_model)


@step("small-examples", otherwise=lambda *_: [])
def of_at_least(export: Export, least: int) -> list[dict[ExampleAxis, int]]:
    """Return the sizes for attempts in which no dynamic axis is shorter than `least`."""
    dims = _dims(export) if least > 2 else []
    # Such a step keeps the size's parity, and its remainder when it is cut into shards.
    step = math.lcm(2, least)
    short = [dim for dim in dims if dim.size < least]
    sizes = {dim: dim.size + step if dim.takes(dim.size + step) else least for dim in short}
    fallback = dict.fromkeys(short, least)
    return _fitting(dims, [sizes, fallback]) if short else []


def _fitting(dims: list[_Dim], guesses: list[dict[_Dim, int]]) -> list[dict[ExampleAxis, int]]:
    """Yield each guess that the spec admits, then its variants for dims that the model ties."""
    found: list[dict[ExampleAxis, int]] = []
    for sizes in [each for guess in guesses for each in (guess, *_keeping_ties(dims, guess))]:
        enlarged = {axis: _derived(axis, size) for dim, size in sizes.items() for axis in dim.axes}
        if enlarged not in found and all(dim.takes(size) for dim, size in sizes.items()):
            found.append(enlarged)
    return found[:_MOST_ATTEMPTS]


def restore_example(export: Export, traced: Traced) -> None:
    """Give the program the caller's example, in place of the enlarged one."""
    if export.enlarged:
        own = export.examples | {axis.node: axis.node.value for axis in export.enlarged}
        _compat.set_example_inputs(traced.program, export.call.values(own))


def _dims(export: Export) -> list[_Dim]:
    """Group the axes that must be dynamic by their root."""
    dims: dict[object, _Dim] = {}
    for axis in export.axes:
        if must_be_dynamic(axis.dim):
            factor, offset = derivation(axis.dim)
            dim = _Dim((axis.example - offset) // factor, [])
            dims.setdefault(name_of(root_of(axis.dim)) or axis, dim).axes.append(axis)
    # The example contradicts its spec, and torch's own error for that is the one to show.
    return [
        dim
        for dim in dims.values()
        if dim.takes(dim.size) and all(_derived(at, dim.size) == at.example for at in dim.axes)
    ]


def _is_small(dim: _Dim) -> bool:
    return dim.size < 2 or any(axis.example < 2 for axis in dim.axes)


def _derived(axis: ExampleAxis, root: int) -> int:
    factor, offset = derivation(axis.dim)
    return factor * root + offset


def _keeping_ties(dims: list[_Dim], sizes: dict[_Dim, int]) -> Iterator[dict[_Dim, int]]:
    """Guesses for a dim that the model ties to a enlarged one, as in `total = past + seq`."""
    dims = dims[:_MOST_ATTEMPTS]
    for combine in (operator.add, operator.mul):
        for dim in reversed(dims):
            for one, other in itertools.combinations([at for at in dims if at is not dim], 2):
                if dim.size == combine(one.size, other.size):
                    yield sizes | {dim: combine(*(sizes.get(at, at.size) for at in (one, other)))}
    for dim, (one, size) in itertools.product(reversed(dims), sizes.items()):
        if dim.size > one.size:  # a static size may be the other term, or the other factor
            yield sizes | {dim: dim.size + size - one.size}
            yield sizes | {dim: dim.size * size} if one.size else sizes
