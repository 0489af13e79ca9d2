"""The trials of one program: whether they can run, where they run, and the call they start from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch.export import ExportedProgram

from ... import _compat
from ..._specs.programs.inputs import traced_inputs
from ..program import meta_weights
from ..program.weights import Weights
from ..sizes.contract import Contract
from ..sizes.expressions import Shapes
from ..sizes.search import elements_in
from . import subjects
from .comparison import Pair
from .reuse import ReusingProducts
from .samples import CHEAP_INPUTS, Samples
from .sandbox import Sandbox

_Pair = TypeVar("_Pair", bound=Pair)
_CHEAP_WEIGHTS = 2**24  # elements


class UsualCall(NamedTuple):
    """A call that takes the way of the trace, and on which the reference does not fail."""

    shapes: Shapes
    seed: int  # for random values, or 0 for the example's own
    is_example: bool = False  # whether it needs the example's sizes


class Trials(Sandbox[_Pair]):
    """A sandbox in which a program stands beside its reference, the model or an earlier program."""

    def __init__(
        self,
        program: ExportedProgram,
        contract: Contract,
        example: Sequence[Any],
        make_pair: Callable[[bool], AbstractContextManager[_Pair]],
        *,
        runs_python: bool,
    ) -> None:
        """Prepare trials of a program. `example` has the leaves of a call."""

        @contextmanager
        def prepare(is_apart: bool) -> Iterator[_Pair]:
            with subjects.as_when_traced(), make_pair(is_apart) as pair, self._reusing(is_apart):
                yield pair

        super().__init__(program, prepare)
        self.program = program
        self.contract = contract
        self.example = example
        self.runs_python = runs_python

    def _reusing(self, is_apart: bool) -> AbstractContextManager[object]:
        """Reuse products if each sample is large, and the program has no state."""
        is_large = elements_in(self.samples.at({}) or self.example_shapes) > CHEAP_INPUTS
        are_fixed = not Weights(self.program).written()
        is_worth_it = self.runs_python and is_apart and is_large and are_fixed
        return ReusingProducts() if is_worth_it else nullcontext()

    @functools.cached_property
    def can_run(self) -> bool:
        """Whether there are values to run it on. A module among the inputs is several leaves."""
        is_flat = len(self.example) == len(traced_inputs(self.program))
        gets_values = meta_weights.device_for(self.program)
        weights = [x for x in Weights(self.program).values() if not (x.is_meta and gets_values)]
        return is_flat and _compat.has_values(*weights, *self.example)

    @functools.cached_property
    def is_cheap(self) -> bool:
        """Whether its weights are so few that further trials cost little."""
        return sum(each.numel() for each in Weights(self.program).values()) <= _CHEAP_WEIGHTS

    @functools.cached_property
    def example_shapes(self) -> Shapes:
        """The shapes of the caller's example, which may be smaller than the traced one."""
        pairs = zip(self.example, self.contract.example, strict=True)
        return tuple(tuple(x.shape) if torch.is_tensor(x) else traced for x, traced in pairs)

    @functools.cached_property
    def samples(self) -> Samples:
        return Samples(self.contract, self.program)

    @functools.cached_property
    def usual_call(self) -> UsualCall | None:
        """The least sizes above 1 that the reference takes, with random values if it can."""
        traced = self.contract.example
        least = self.samples.at({}) or traced
        calls = [UsualCall(least, 1), UsualCall(least, 0)]
        # One large image or recording will do, if the model has not asked how many there are.
        costly = [dim for dim in self.samples.dims if self.samples.step_of(dim) > CHEAP_INPUTS]
        single = self.samples.at({(dim,): 1 for dim in costly}) if costly else None
        if single and not self.samples.broken_at(single):
            calls.insert(0, UsualCall(single, 1))
        calls += [UsualCall(traced, 0, is_example=True)] if least != traced else []
        for call in calls:
            succeeds = self.run(Pair.reference_runs, call.shapes, call.seed)
            if succeeds is not False:
                return call if succeeds else None
        return None
