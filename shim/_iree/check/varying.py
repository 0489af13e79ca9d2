"""Make further calls from a program's example, with other sizes and livelier values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._calls.sizes.expressions import Expr, Place, Shapes, holds_at, size
from ..._calls.sizes.search import SizeSearch
from ..._calls.trials.subjects import resized_to
from ..run.entry import Entry
from . import boundaries

_MOST_BOUNDARIES = 4  # how many calls go to the other side of one


def second_calls(entry: Entry, example: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield calls to try, from the most varied, on whose values the program may fail."""
    own = entry.check.shapes_of(example)
    tried = []
    # A table that has shrunk may lack rows that the example's indices name, so try growing too.
    for step in -1, 1:
        shapes = _other_sizes(entry, own, step) or own
        if shapes in tried:
            continue
        tried.append(shapes)
        leaves = resized_to(example, shapes)
        yield from _with_noise(leaves)
        if shapes != own:
            yield leaves


def beyond_boundaries(entry: Entry, example: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield calls in which an operand that is made of sizes has crossed a boundary, such as 0."""
    check = entry.check.sizes
    if check is None or not check.contract.axes:
        return
    search = SizeSearch(check.contract)
    tried: list[Shapes] = [check.contract.example]
    for condition in boundaries.of(entry.check):
        if len({holds_at(condition, each) for each in tried}) > 1:
            continue
        other_side = ("not", condition) if holds_at(condition, tried[0]) else condition
        shapes = search.near({}, [other_side], _above_one(search))
        if shapes and search.is_affordable(shapes) and check.refusal(shapes) is None:
            tried.append(shapes)
            yield resized_to(example, shapes)
            if len(tried) > _MOST_BOUNDARIES:
                return


def _with_noise(leaves: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield calls with noise on the constant tensors, if any: of either sign, then positive."""
    if not any(map(_is_constant, leaves)):
        return
    generator = torch.Generator().manual_seed(0)
    for draw in (torch.randn, torch.rand):
        yield [
            _varied(x, draw(x.shape, generator=generator)) if _is_constant(x) else x for x in leaves
        ]


def _other_sizes(entry: Entry, own: Shapes, step: int) -> Shapes | None:
    """Give each dim a size above 1, that is neither its example's nor another dim's."""
    check = entry.check.sizes
    if check is None:
        return None
    search = SizeSearch(check.contract)
    traced = {(leaf, axis): own[leaf][axis] for leaf, axis in search.example}
    target: dict[Place, int] = {}
    for dim in sorted(traced, key=traced.__getitem__):
        aim = traced[dim] + step
        while aim < 2 or aim == traced[dim] or aim in target.values():
            aim += 1
        target[dim] = aim
    changed: list[Expr] = [("!=", size(dim), traced[dim]) for dim in traced]
    # What an operator cannot take is found only by a replay, so fall back on one dim at a time.
    attempts = [(target, changed), *(({**traced, x: target[x]}, []) for x in list(traced)[:4])]
    for aims, preferred in attempts:
        shapes = search.near(aims, preferred=[*_above_one(search), *preferred])
        if shapes and shapes != own and search.is_affordable(shapes) and not check.refusal(shapes):
            return shapes
    return None


def _above_one(search: SizeSearch) -> list[Expr]:
    return [(">=", size(place), 2) for place in (*search.example, *search.tied)]


def _is_constant(leaf: Any) -> bool:
    """Return whether it is a tensor of several floats that are all the same."""
    if not (torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.numel() > 1):
        return False
    values = leaf.detach().float()
    return bool(values.min() == values.max())


def _varied(constant: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    values = constant.detach().double()
    return (values + noise.to(values.device)).to(constant.dtype)
