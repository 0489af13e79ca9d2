"""Decide whether a contract takes the sizes of a call, and say why not."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._errors import Problems, SizeError, SizeWarning, plural
from . import capture
from .contract import Contract, Guard
from .expressions import Expr, Place, Shapes, evaluator, places
from .operations import operations_in
from .replay import Difference, Replay
from .shape_env import Symbols, example_of, sizes_of, torch_bounds
from .wording import Wording

_REMEMBERED = 1024
_Test = Callable[[Shapes], object]
_Item = TypeVar("_Item")
_SMALL = "the exported program was traced for sizes of 2 or more, and may be wrong"
_OUTDATED = "an earlier torch-export-shim exported this program, and it may be wrong at these sizes"


class Verdict(NamedTuple):
    """What to tell the caller about the sizes of a call. Both are None if they pass."""

    refusal: str | None = None
    warning: str | None = None


class SizeCheck:
    """Call it with a shape for each leaf. It raises, warns or passes."""

    def __init__(
        self,
        contract: Contract,
        paths: Sequence[str],
        inputs: Sequence[object],
        graph_module: torch.fx.GraphModule,
    ) -> None:
        self.contract = contract
        self._paths = paths
        self._inputs = inputs
        self._graph_module = graph_module
        ints = {leaf for leaf, value in enumerate(inputs) if isinstance(value, torch.SymInt)}
        self.wording = Wording(contract, paths, ints)
        self._places = [axis.place for axis in contract.axes]
        self._ranks = list(map(len, contract.example))
        self.verdict = functools.lru_cache(_REMEMBERED)(self._verdict)

    @staticmethod
    def declared_by_torch(program: ExportedProgram, inputs: Sequence[object]) -> Contract:
        """A contract for a program without a record: its ranges, and its operators' shapes."""
        return capture.Capture().contract(
            program.graph_module, inputs, torch_bounds(program, inputs)
        )

    @staticmethod
    def describes(contract: Contract, inputs: Sequence[object]) -> bool:
        """Whether a contract is for inputs of these ranks and static sizes."""
        shapes = list(map(sizes_of, inputs))
        dynamic = {axis.place for axis in contract.axes}
        if list(map(len, shapes)) != list(map(len, contract.example)):
            return False
        return all(
            isinstance(size, torch.SymInt) or (size == traced and (leaf, axis) not in dynamic)
            for leaf, shape in enumerate(shapes)
            for axis, (size, traced) in enumerate(zip(shape, contract.example[leaf], strict=True))
        )

    def __call__(self, shapes: Shapes) -> None:
        try:
            refusal, warning = self.verdict(shapes)
        except TypeError:  # a symbolic size cannot be hashed
            refusal, warning = self._verdict_while_tracing(shapes)
        if refusal:
            raise SizeError(refusal)
        if warning:
            warnings.warn(warning, SizeWarning, stacklevel=_compat.frames_to_caller())

    def _verdict_while_tracing(self, shapes: Shapes) -> Verdict:
        """Judge symbolic sizes by their example, and pass the contract on to the tracer."""
        outer = capture.current.get()
        if outer:
            outer.called.append((self._with_all_operations, shapes))
        example = example_of(shapes)
        if any(None in shape for shape in example):
            return Verdict()
        return self.verdict(example if outer else self._guard(shapes))

    def _with_all_operations(self) -> Contract:
        """The contract with every operator in it, since an outer trace may record other shapes."""
        return self.contract._replace(dropped=tuple(self._replay.operations))

    def _guard(self, shapes: Shapes) -> tuple[tuple[int, ...], ...]:
        """Have a tracer guard on what decides the verdict, and return its example's sizes."""
        try:
            for _, test in self._conditions:
                bool(test(shapes))
            if all(test(shapes) for _, test in self._assumptions):
                return example_of(shapes)
        except (TypeError, IndexError):  # not all arithmetic can be symbolic
            pass
        return tuple(tuple(map(int, shape)) for shape in shapes)

    def _verdict(self, shapes: Shapes) -> Verdict:
        refusals = Problems()
        doubts = Problems()
        failing = []
        if list(map(len, shapes)) != self._ranks:
            for path, shape, rank in zip(self._paths, shapes, self._ranks, strict=True):
                if len(shape) != rank:
                    taken = plural(rank, "axis")
                    refusals.add(path, f"the program takes {taken}, the call has {len(shape)}")
        else:
            for guard in _broken(self._conditions, shapes):
                problems = doubts if guard.only_warns else refusals
                problems.add(*self.wording.broken(guard, shapes))
            if not refusals:
                failing = _broken(self._assumptions, shapes)
                self._check_operators(shapes, failing, refusals, doubts)
        if refusals:
            return Verdict(refusal=refusals.message("the exported program refuses these sizes"))
        if failing and self.contract.is_outdated:
            for each in failing:
                path, sizes = self.wording.sizes(self._places_in([each]), shapes)
                doubts.add(path, f"{sizes}, but was traced for {self.wording.show(each)}")
            return Verdict(warning=doubts.message(_OUTDATED, "To be sure, export again."))
        if doubts:
            return Verdict(warning=doubts.message(_SMALL, "shim.verify tells whether it is."))
        return Verdict()

    def _check_operators(
        self, shapes: Shapes, failing: list[Expr], refusals: Problems, doubts: Problems
    ) -> None:
        """Replay the operators if an assumption fails or a size is below 2."""
        small = [(leaf, axis) for leaf, axis in self._places if 0 <= shapes[leaf][axis] < 2]
        if not (failing or small):
            return
        found = self._difference(shapes, failing, small)
        if not found:
            return
        # If the operators are right once those sizes are 2, the call gets only a warning.
        lifted = [list(shape) for shape in shapes]
        for leaf, axis in small:
            lifted[leaf][axis] = 2
        only_small = small and not self._difference(lifted, _broken(self._assumptions, lifted), [])
        operation = found.operation
        suspects = small if only_small else self._places
        involved = set(places(operation))
        blamed = [place for place in suspects if place in involved] or suspects
        path, sizes = self.wording.sizes(blamed, shapes)
        at = f" at {operation.line}" if operation.line else ""
        text = f"{sizes}, where {operation.operator}{at} {found.text}"
        problems = doubts if only_small else refusals
        problems.add(path, text)

    def _difference(
        self, shapes: Shapes, failing: list[Expr], small: list[Place]
    ) -> Difference | None:
        assumed = set(self._places_in(failing))
        needs_proof = set() if self.contract.is_outdated else assumed
        return self._replay.first_difference(shapes, assumed.union(small), needs_proof)

    def _places_in(self, assumptions: list[Expr]) -> list[Place]:
        """The axes that assumptions are about. A plain `False` may be about any."""
        found = (list(places(each)) or self._places for each in assumptions)
        return list(dict.fromkeys(place for each in found for place in each))

    @functools.cached_property
    def _conditions(self) -> list[tuple[Guard, _Test]]:
        return [(each, evaluator(each.holds)) for each in self.contract.conditions()]

    @functools.cached_property
    def _assumptions(self) -> list[tuple[Expr, _Test]]:
        return [(each, evaluator(each)) for each in self.contract.assumptions]

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self.contract, operations_in(self._graph_module, Symbols(self._inputs)))


def _broken(tests: Sequence[tuple[_Item, _Test]], shapes: Shapes) -> list[_Item]:
    """The items whose test does not hold at these shapes."""
    try:
        return [each for each, test in tests if not test(shapes)]
    except (ArithmeticError, ValueError):
        return [each for each, test in tests if not _holds(test, shapes)]


def _holds(test: _Test, shapes: Shapes) -> bool:
    try:
        return bool(test(shapes))
    except (ArithmeticError, ValueError):  # such as a division by a size of 0
        return False
