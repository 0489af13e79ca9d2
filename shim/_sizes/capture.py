"""Note each answer about a size that is given during a trace, and make a contract of them.

An answer binds unless the call that it was given in is forgiven; hooks.py says which are. Torch's
guards are no substitute: they do not say who asked, and lack whatever torch knew already.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._patches import patcher
from .._spec.dims import bounds_of, name_of
from .contract import Axis, Contract, Guard, Operation
from .expressions import Expr, Place, Shapes, places, size, substitute
from .lines import current_line, line_of
from .operations import Call, as_operation, nodes_in, operations_in
from .shape_env import Answer, NotAnInputSize, Symbols, example_of, symbolic_axes

current: ContextVar[Capture | None] = ContextVar("capture", default=None)


class Mark(NamedTuple):
    """How many answers and calls were open when a call began."""

    answers: int
    calls: int


class _ViewOrCopy(NamedTuple):
    tensors: list[torch.Tensor]
    versions: list[int | None]
    line: str


class Capture:
    """One trace. Run it within `active`, and then ask for its `contract`."""

    def __init__(self) -> None:
        self.depth = 0  # of calls that may yet be forgiven
        self.is_answering = self.is_dispatching = False
        self.open: list[Answer] = []  # given within those calls
        self.calls: list[Call] = []  # of operators, that no node of the graph stands for
        self.erased: dict[torch.fx.Node, Call] = {}
        self.dynamo_graphs: set[torch.fx.Graph] = set()
        self.layout_read_at: str | None = None
        self.hides_writes = False
        self.last_recorded: Any = None
        self.replaced: dict[Any, str] = {}  # the line that made each symbol equal to something
        self.fixed: dict[tuple[str, int], str] = {}  # the same, by torch's name and the value
        self.called: list[tuple[Callable[[], Contract], Shapes]] = []  # programs in the model
        self._bound: dict[Answer, str] = {}
        self._forgiven: list[Answer] = []
        self._of_nodes: list[tuple[torch.fx.Node, list[Answer], list[Call]]] = []
        self._views: list[_ViewOrCopy] = []

    @contextlib.contextmanager
    def active(self, *, has_empty_example: bool = False) -> Iterator[None]:
        from . import hooks  # which imports this module

        _torch.hide_hooks(vars(hooks).values())
        token = current.set(self)
        try:
            with patcher.hooked(
                "size-contract", "model-lines", *["empty-examples"] * has_empty_example
            ):
                yield
        finally:
            current.reset(token)

    def note(self, answer: Answer) -> None:
        self.open.append(answer)
        if not self.depth:
            self._bind_open()

    def enter(self) -> Mark:
        self.depth += 1
        return Mark(len(self.open), len(self.calls))

    def leave(self) -> None:
        self.depth -= 1
        if self.open and not self.depth:
            self._bind_open()

    def forgive(self, since: Mark) -> None:
        self._forgiven += self.open[since.answers :]
        del self.open[since.answers :], self.calls[since.calls :]

    def forgive_some(self, since: Mark, is_safe: Callable[[Answer], bool]) -> None:
        answers = self.open[since.answers :]
        self._forgiven += filter(is_safe, answers)
        self.open[since.answers :] = [each for each in answers if not is_safe(each)]

    def forgive_unless_erased(self, since: Mark, node: torch.fx.Node) -> None:
        self._of_nodes.append((node, self.open[since.answers :], self.calls[since.calls :]))
        del self.open[since.answers :], self.calls[since.calls :]

    def note_view_or_copy(self, values: Iterable[Any]) -> None:
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        self._views.append(_ViewOrCopy(tensors, _torch.versions_of(tensors), current_line()))

    def note_write(self, tensor: torch.Tensor) -> None:
        """For one that torch does not count."""
        storage = _torch.storage_of(tensor)
        for view in self._views:
            if storage in map(_torch.storage_of, view.tensors):
                view.versions.append(None)

    def line_that_fixed(self, size: int | torch.SymInt, value: int) -> str:
        """Where a dynamic size became `value`. Empty if that is not known."""
        symbol = _torch.own_expr(size) if isinstance(size, torch.SymInt) else None
        lines = [line for (_, each), line in self.fixed.items() if each == value and line]
        return self.replaced.get(symbol) or " or ".join(dict.fromkeys(lines))

    def contract(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        declared: Mapping[Place, Any],
        *,
        is_first_trace: bool = False,
    ) -> Contract:
        """`inputs` has what the graph holds for each leaf, and `declared` the dim of each axis.

        The contract of a first trace, whose graph is traced again, holds that graph's operations.
        """
        symbols = Symbols(inputs)
        if symbols.shape_env is None:
            return Contract(symbols.example)
        nodes = list(nodes_in(module))
        # The trace that follows a first one turns a stride that stands for a size into that size.
        is_size = torch.ops.aten.sym_stride.int if is_first_trace else None
        bound, calls = self._settle([node for node in nodes if node.target is not is_size])
        guards = [guard for each in bound.items() for guard in symbols.guards_for(*each)]
        dropped = [as_operation(each, symbols) for each in [*calls, *_unused(nodes)]]
        dropped += operations_in(module, symbols) if is_first_trace else []
        contract = Contract(
            symbols.example,
            tuple(axes_of(inputs, symbols, declared, self.replaced)),
            tuple(guards),
            tuple(symbols.assumptions()),
            tuple(filter(None, dropped)),
            needs_torch_guards=any(map(symbols.is_about_a_stride, bound)),
        )
        for inner, shapes in self.called:
            contract = _inheriting(contract, inner(), shapes, symbols)
        return _without_repeats(contract)

    def _bind_open(self) -> None:
        if new := [each for each in self.open if each not in self._bound]:
            self._bound |= dict.fromkeys(new, current_line())
        self.open.clear()

    def _settle(self, nodes: Iterable[torch.fx.Node]) -> tuple[dict[Answer, str], list[Call]]:
        """The answers that bind, with their lines, and the calls that the graph lacks."""
        bound, forgiven = dict(self._bound), list(self._forgiven)
        calls = [*self.calls, *self.erased.values()]
        for node, answers, inner_calls in self._of_nodes:
            if node in self.erased:
                bound = dict.fromkeys(answers, line_of(node)) | bound
                calls += [call._replace(line=line_of(node)) for call in inner_calls]
            else:
                forgiven += answers
        # A replay checks shapes and not strides, which any answer may have decided.
        line = next(self._lines_where_layout_matters(nodes), None)
        if line is not None:
            bound |= {each: line for each in forgiven if each not in bound}
        return bound, calls

    def _lines_where_layout_matters(self, nodes: Iterable[torch.fx.Node]) -> Iterator[str]:
        if self.layout_read_at is not None:
            yield self.layout_read_at
        yield from (line_of(node) for node in nodes if _torch.reads_layout(node.target))
        for tensors, before, line in self._views:
            if self.hides_writes or None in before or before != _torch.versions_of(tensors):
                yield line


def axes_of(
    inputs: Sequence[Any], symbols: Symbols, declared: Mapping[Place, Any], lines: Mapping[Any, str]
) -> Iterator[Axis]:
    for place, traced in symbolic_axes(inputs):
        if not isinstance(equals := symbols.restate_or_none(traced), int):
            dim, line = declared.get(place), lines.get(_torch.own_expr(traced), "")
            tie = None if equals == size(place) else equals
            yield Axis(place, name_of(dim), *bounds_of(dim), tie, line)


def _unused(nodes: Sequence[torch.fx.Node]) -> Iterator[Call]:
    """These count as dropped already, since saving or unflattening may drop them."""
    unused: set[torch.fx.Node] = set()
    for node in reversed(nodes):
        if node.op == "call_function" and unused.issuperset(node.users) and not node.is_impure():
            unused.add(node)
            yield Call.of(node)


def _inheriting(outer: Contract, inner: Contract, shapes: Shapes, symbols: Symbols) -> Contract:
    """Add what a program that the model calls demands, in terms of the model's own inputs."""

    def restated(items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            with contextlib.suppress(NotAnInputSize, NotImplementedError):
                yield substitute(item, lambda at: symbols.restate(shapes[at[0]][at[1]]))

    if any(None in shape for shape in example_of(shapes)):
        outer = outer._replace(needs_torch_guards=True)
    return outer._replace(
        guards=(*outer.guards, *map(Guard._make, restated(inner.conditions()))),
        assumptions=(*outer.assumptions, *restated(inner.assumptions)),
        dropped=(*outer.dropped, *map(Operation._make, restated(inner.dropped))),
        is_outdated=outer.is_outdated or inner.is_outdated,
    )


def _without_repeats(contract: Contract) -> Contract:
    guards: dict[Expr, Guard] = {}
    for each in sorted(contract.guards, key=lambda guard: guard.only_warns):
        if _can_fail(each.holds):
            guards.setdefault(each.holds, each)
    refusing = {holds for holds, guard in guards.items() if not guard.only_warns}
    assumptions = [each for each in contract.assumptions if each is False or _can_fail(each)]
    return contract._replace(
        guards=tuple(guards.values()),
        assumptions=tuple(dict.fromkeys(each for each in assumptions if each not in refusing)),
        dropped=tuple({each[:-1]: each for each in contract.dropped}.values()),
    )


def _can_fail(holds: Expr) -> bool:
    is_identity = isinstance(holds, tuple) and holds[0] == "==" and holds[1] == holds[2]
    return not is_identity and any(places(holds))
