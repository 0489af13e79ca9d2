"""Make a second call from a program's example, with other sizes and livelier values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..._arguments.tree import TreeNode
from ..._verify.trials import Trial, Trials
from ..run.entry import Entry

# An image may have to be a multiple of a patch or of a stride.
_STEPS = (1, 2, 3, 4, 8, 16, 32)


def second_calls(entry: Entry, example: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield calls to try, from the most varied, on whose values the program may fail."""
    arguments = pytree.tree_unflatten(list(example), entry.program.call_spec.in_spec)
    nodes = TreeNode.of(arguments, "").leaves()
    trials = Trials(entry.check, nodes)
    tried = []
    # A table that has shrunk may lack rows that the example's indices name, so try growing too.
    for signs in (-1, 1), (1,):
        trial = _other_sizes(entry, trials, signs)
        if trial in tried:
            continue
        tried.append(trial)
        inputs = trials.inputs(trial)
        leaves = [inputs.get(node, node.value) for node in nodes]
        yield from _with_noise(leaves)
        if trial != trials.example:
            yield leaves


def _with_noise(leaves: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield calls with noise on the constant tensors, if any: of either sign, then positive."""
    if not any(map(_is_constant, leaves)):
        return
    generator = torch.Generator().manual_seed(0)
    for draw in (torch.randn, torch.rand):
        yield [
            _varied(x, draw(x.shape, generator=generator)) if _is_constant(x) else x for x in leaves
        ]


def _other_sizes(entry: Entry, trials: Trials, signs: Sequence[int]) -> Trial:
    """Give each dim a size above 1, that is neither its example's nor another dim's."""
    trial = trials.example
    for symbol in sorted(trial, key=trial.__getitem__):
        size = trials.example[symbol]
        if trial[symbol] != size and _is_distinct(trial, symbol):  # it has moved with another
            continue
        near = [size + sign * step for step in _STEPS for sign in signs] + [2 * size]
        alone = [trial | {symbol: each} for each in near if each > 1]
        with_another = (
            each | {other: each[other] + each[symbol] - trial[symbol]}
            for each in alone[:4]
            for other in trial.keys() - {symbol}
        )
        candidates = (x for x in itertools.chain(alone, with_another) if _is_distinct(x, symbol))
        trial = next((x for x in candidates if _is_taken(entry, trials, x)), trial)
    return trial


def _is_distinct(trial: Trial, symbol: object) -> bool:
    return list(trial.values()).count(trial[symbol]) == 1


def _is_taken(entry: Entry, trials: Trials, trial: Trial) -> bool:
    if min(trial.values()) < 1 or not trials.is_affordable(trial) or entry.check.sizes is None:
        return False
    shapes = [tuple(x) if at in entry.taken else () for at, x in enumerate(trials.shapes(trial))]
    return entry.check.sizes.refusal(tuple(shapes)) is None


def _is_constant(leaf: Any) -> bool:
    """Whether it is a tensor of several floats that are all the same."""
    if not (torch.is_tensor(leaf) and leaf.is_floating_point() and leaf.numel() > 1):
        return False
    values = leaf.detach().float()
    return bool(values.min() == values.max())


def _varied(constant: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    values = constant.detach().double()
    return (values + noise.to(values.device)).to(constant.dtype)
