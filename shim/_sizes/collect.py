"""Put a contract together from a traced graph, the spec, and what was watched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch
from .._spec.dims import bounds_of, name_of
from .contract import Axis, Contract, Decision
from .expressions import Expr, Place, places, size, substitute
from .replay import as_operation
from .symbols import NotAnInputSize, Symbols, settled, settled_size, sizes_of, symbolic_axes
from .watch import Question, Watch

if TYPE_CHECKING:
    import sympy


def collect(inputs: Sequence[Any], declared: Mapping[Place, Any], watch: Watch) -> Contract:
    """`inputs` has what the graph holds for each leaf, and `declared` the dim of each axis."""
    symbols = Symbols(inputs)
    example = tuple(tuple(map(_example_size, sizes_of(value))) for value in inputs)
    if symbols.shape_env is None:
        return Contract(example, (), (), (), ())

    axes = []
    for place, traced in symbolic_axes(inputs):
        if isinstance(equals := symbols.restate_or_none(traced), int):
            continue
        dim, line = declared.get(place), watch.replaced.get(_torch.own_expr(traced), "")
        tie = None if equals == size(place) else equals
        axes.append(Axis(place, name_of(dim), *bounds_of(dim), tie, line))

    decisions = _decisions(watch, symbols, inputs, example)
    for contract, shapes in watch.called:
        decisions += _inherited(contract, shapes, symbols)
    decisions = list({each.holds: each for each in reversed(decisions)}.values())[::-1]
    decided = {each.holds for each in decisions}
    assumptions = dict.fromkeys(each for each in _assumptions(symbols) if each not in decided)
    dropped = dict.fromkeys(as_operation(*call, symbols) for call in watch.dropped)
    return Contract(
        example, tuple(axes), tuple(decisions), tuple(assumptions), tuple(filter(None, dropped))
    )


def extended(old: Contract, new: Contract) -> Contract:
    """The contract of a program that was traced again, and may have come to assume more."""
    before = {axis.place: axis for axis in old.axes}
    axes = [before.get(axis.place, axis)._replace(equals=axis.equals) for axis in new.axes]
    return Contract(
        new.example,
        tuple(axes),
        tuple({each.holds: each for each in new.decisions + old.decisions}.values()),
        tuple(dict.fromkeys(old.assumptions + new.assumptions)),
        tuple(dict.fromkeys(old.dropped + new.dropped)),
    )


def _example_size(traced: int | torch.SymInt) -> int:
    """A size that was traced without an example gets 2, the least that torch takes it to be."""
    hint = traced.node.hint if isinstance(traced, torch.SymInt) else traced
    return 2 if hint is None else int(hint)


def _decisions(
    watch: Watch, symbols: Symbols, inputs: Sequence[Any], example: Sequence[Sequence[int]]
) -> list[Decision]:
    ints = {settled_size(n) for n in inputs if isinstance(n, torch.SymInt)}
    found: dict[Expr, Decision] = {}
    for question, line in watch.decided.items():
        if question.shape_env is not symbols.shape_env:
            continue
        try:
            holds = _as_answered(symbols.restate(question.expr), question.answer)
        except NotAnInputSize:  # torch asserts these in the graph
            continue
        except NotImplementedError:  # so only the example is known to be right
            for symbol in question.expr.free_symbols:
                for leaf, axis in places(symbols.restate_or_none(symbol) or 0):
                    holds = ("==", size((leaf, axis)), example[leaf][axis])
                    found[holds] = Decision(holds, line, False)
            continue
        if holds not in found and _can_fail(holds):
            expr = settled(question.expr, question.shape_env)
            only_one = ints.isdisjoint(expr.free_symbols) and _holds_from_two(expr, question)
            # A decomposition asks whether a size is 1 only to broadcast, which shapes will show.
            if not (only_one and watch.is_decomposing):
                found[holds] = Decision(holds, line, only_one)
    return list(found.values())


_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def _as_answered(expr: Expr, answer: Any) -> Expr:
    if not (isinstance(answer, bool) or getattr(answer, "is_Boolean", False)):
        return ("==", expr, int(answer) if answer == int(answer) else float(answer))
    if answer:
        return expr
    is_comparison = isinstance(expr, tuple) and expr[0] in _OPPOSITE
    return (_OPPOSITE[expr[0]], *expr[1:]) if is_comparison else ("not", expr)  # type: ignore[index]


def _can_fail(holds: Expr) -> bool:
    is_identity = isinstance(holds, tuple) and holds[0] == "==" and holds[1] == holds[2]
    return not is_identity and any(places(holds))


def _holds_from_two(expr: sympy.Basic, question: Question) -> bool:
    """Whether sympy or interval arithmetic proves the answer for all sizes of 2 or more."""
    import sympy
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    shifted = {each: sympy.Dummy(integer=True, nonnegative=True) + 2 for each in expr.free_symbols}
    with contextlib.suppress(Exception):  # what cannot be proved binds
        if expr.xreplace(shifted).expand() == question.answer:
            return True
        bounds = bound_sympy(expr, dict.fromkeys(expr.free_symbols, ValueRanges(2, 2**62)))
        return bool(bounds.lower == bounds.upper == question.answer)
    return False


def _inherited(contract: Contract, shapes: Any, symbols: Symbols) -> Iterator[Decision]:
    """What a program that the model calls demands, in terms of the model's own inputs."""
    for decision in conditions(contract):
        with contextlib.suppress(NotAnInputSize, NotImplementedError):
            holds = substitute(decision.holds, lambda at: symbols.restate(shapes[at[0]][at[1]]))
            if _can_fail(holds):
                yield decision._replace(holds=holds)


def conditions(contract: Contract) -> Iterator[Decision]:
    """All that a contract demands of the sizes themselves."""
    axes = {axis.place: axis for axis in contract.axes}
    for leaf, shape in enumerate(contract.example):
        for index, traced in enumerate(shape):
            here, axis = size((leaf, index)), axes.get((leaf, index))
            if axis is None:
                yield Decision(("==", here, traced), "", False)
                continue
            for test, other in (
                (">=", axis.lower or None),
                ("<=", axis.upper),
                ("==", axis.equals),
            ):
                if other is not None:
                    yield Decision((test, here, other), axis.line, False)
    yield from contract.decisions


def _assumptions(symbols: Symbols) -> Iterator[Expr]:
    shape_env: Any = symbols.shape_env
    deferred = [each for group in shape_env.deferred_runtime_asserts.values() for each in group]
    for guard in [*shape_env.guards, *deferred]:
        try:
            if _can_fail(holds := symbols.restate(guard.expr)):
                yield holds
        except NotAnInputSize:
            continue
        except NotImplementedError:
            yield False
