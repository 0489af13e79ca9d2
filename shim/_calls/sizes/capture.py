"""Note each answer about a size that is given during a trace, and make a contract of them.

An answer is required unless the call that it was given in is forgiven; hooks.py says which are.
Torch's guards are no substitute: they do not say who asked, and lack whatever torch knew already.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..._compat import SHIM_FOLDER, TORCH_FOLDER, nodes_in
from ..._patches import patcher
from ..._specs.dynamic_shapes.dims import bounds_of, name_of
from ..._specs.programs.symbols import own_expr, shape_env_of_size, symbolic_axes
from . import internals
from .code import CodeThatRan
from .contract import Axis, Contract, Guard, Operation, distinct
from .dtypes import Dtypes, Recorded
from .expressions import COMPARISONS, OPERATIONS, Expr, Place, Shapes, places, size, substitute
from .functions import reads_a_layout
from .internals import is_foreign
from .layouts import Layouts
from .lines import current_line, forget_lines, line_of
from .operations import TracedCall, as_operation, operations_in
from .shape_env import Answer, NotAnInputSize, Symbols, example_of

if TYPE_CHECKING:
    import sympy

_OWN_FOLDERS = TORCH_FOLDER, SHIM_FOLDER
_HOOKS = (
    "size-contract",
    "model-lines",
    "model-code",
    "python-state",
    "read-inputs",
    "empty-sizes",
    "rounded-sizes",
    "negative-remainders",
    "ignored-factors",
    "lstm-states",
)

current: ContextVar[Capture | None] = ContextVar("capture", default=None)
# The captures of all threads. A thread that the model starts has no `current` one.
running: list[Capture] = []


class Mark(NamedTuple):
    """How many answers and calls were open when a call began, and how many calls around it."""

    answers: int
    calls: int
    depth: int


class _Open(NamedTuple):
    """An answer that may yet be forgiven."""

    answer: Answer
    # How many of the open calls were entered from outside the nearest code that is not torch's.
    outside: int


def of_this_thread() -> Capture | None:
    """Return the capture of the trace that this thread runs, if it runs one."""
    capture = current.get()
    return capture if capture and capture.thread == threading.get_ident() else None


def decide(question: bool | torch.SymBool) -> bool:
    """Answer a question as the example does. The contract learns of it, and torch does not."""
    if isinstance(question, bool):
        return question
    value = bool(question.node.hint)
    capture = of_this_thread()
    if capture:
        capture.note(Answer(shape_env_of_size(question), own_expr(question), value))
    return value


class Capture:
    """Collects the answers of one trace. Run that within `active`, then ask for the `contract`."""

    def __init__(self) -> None:
        # Whether the tracer calls the user's own Python, and not only a graph.
        self.runs_the_model = False
        self.code = CodeThatRan()
        self.thread = threading.get_ident()
        self.is_answering = False
        self.is_dispatching = False
        # The calls of operators that have left no node in the graph.
        self.calls: list[TracedCall] = []
        self.erased: dict[torch.fx.Node, TracedCall] = {}
        self.dynamo_graphs: set[torch.fx.Graph] = set()
        self.layouts = Layouts(self.code)
        self.dtypes = Dtypes()
        # The operators that have been recorded since the current torch function was entered.
        self.recorded: list[Recorded] = []
        # Each tensor whose `.data` was assigned to, with the model's line.
        self.data_assignments: list[tuple[torch.Tensor, str]] = []
        # The line at which the model has first made text of a dynamic size.
        self.size_as_text = ""
        # The line that made each symbol equal to something.
        self.replaced: dict[sympy.Basic, str] = {}
        # The line that fixed a size, by torch's name for that size and its value.
        self.fixed: dict[tuple[str, int], str] = {}
        # The contract and the sizes of each exported program that the model has called.
        self.called: list[tuple[Callable[[], Contract], Shapes]] = []
        self.forgiven: list[Answer] = []
        # The frames of the running calls whose answers may still be forgiven.
        self._frames: list[FrameType] = []
        # The answers that have been given within those calls.
        self._open: list[_Open] = []
        self._bound: dict[Answer, str] = {}
        self._of_nodes: list[tuple[torch.fx.Node, list[Answer], list[TracedCall]]] = []

    @property
    def depth(self) -> int:
        return len(self._frames)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Put the hooks in place, and let them report to this capture."""
        token = current.set(self)
        running.append(self)
        try:
            with patcher.hooked(*_HOOKS):
                internals.hide_wrappers()
                yield
        finally:
            forget_lines()
            running.remove(self)
            current.reset(token)

    def note(self, answer: Answer) -> None:
        """Require an answer at once, unless it comes in a call that may be forgiven."""
        if self._frames:
            self._open.append(_Open(answer, self._calls_beyond_foreign_code()))
        else:
            self.require(answer)

    def require(self, answer: Answer) -> None:
        """Make an answer part of the contract, with the model's line that is running."""
        if answer not in self._bound:
            self._bound[answer] = current_line()

    def enter(self) -> Mark:
        """Begin a call that the caller may forgive. It must `leave` it in any case."""
        self._frames.append(sys._getframe(1))
        return Mark(len(self._open), len(self.calls), len(self._frames) - 1)

    def leave(self) -> None:
        """End the innermost call. Once the last has ended, require what was not forgiven."""
        self._frames.pop()
        if not self._frames:
            for each in self._open:
                self.require(each.answer)
            self._open.clear()
        elif self._open and self._open[-1].outside > self.depth:
            self._open = [x._replace(outside=min(x.outside, self.depth)) for x in self._open]

    def forgive(self, since: Mark, is_safe: Callable[[Answer], bool] | None = None) -> None:
        """Forgive what torch's own code asked, and not what a subclass, a mode or a kernel did."""
        opened = self._open[since.answers :]
        del self._open[since.answers :]
        for each in opened:
            if each.outside <= since.depth and (is_safe is None or is_safe(each.answer)):
                self.forgiven.append(each.answer)
            else:
                self._open.append(each)
        if is_safe is None:
            del self.calls[since.calls :]

    def forgive_all(self, since: Mark) -> None:
        """Forgive a call on which nothing that is recorded depends, whoever asked within it."""
        self.forgiven += self._take(since)[0]

    def forgive_unless_erased(self, since: Mark, node: torch.fx.Node) -> list[Answer]:
        """Forgive a node's answers for as long as the node stays in the graph, and return them."""
        answers, calls = self._take(since)
        self._of_nodes.append((node, answers, calls))
        return answers

    def _take(self, since: Mark) -> tuple[list[Answer], list[TracedCall]]:
        """Remove the answers and the calls since a mark, and return them."""
        answers = [each.answer for each in self._open[since.answers :]]
        calls = self.calls[since.calls :]
        del self._open[since.answers :]
        del self.calls[since.calls :]
        return answers, calls

    def _calls_beyond_foreign_code(self) -> int:
        """Count the open calls that lie outside the innermost frame that is not torch's own."""
        remaining = len(self._frames)
        frame: FrameType | None = sys._getframe()
        while frame and remaining:
            if frame is self._frames[remaining - 1]:
                remaining -= 1
            # The first test settles most frames, and is much the quicker.
            elif not frame.f_code.co_filename.startswith(_OWN_FOLDERS) and is_foreign(frame):
                break
            frame = frame.f_back
        return remaining

    def line_that_fixed(self, size: int | torch.SymInt, value: int) -> str:
        """Return where a dynamic size became `value`, or nothing if that is not known."""
        symbol = own_expr(size) if isinstance(size, torch.SymInt) else None
        lines = [line for (_, each), line in self.fixed.items() if each == value and line]
        return self.replaced.get(symbol) or " or ".join(dict.fromkeys(lines))

    def guards(self, inputs: Sequence[object]) -> list[Guard]:
        """Return what is required so far, about the sizes of these inputs."""
        symbols = Symbols(inputs)
        guards = (guard for each in self._bound.items() for guard in symbols.guards_for(*each))
        return [each for each in guards if _can_fail(each.holds)]

    def contract(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[object],
        declared: Mapping[Place, object],
        *,
        is_first_trace: bool = False,
    ) -> Contract:
        """Return the contract of the traced graph.

        `inputs` has what the graph holds for each leaf, and `declared` the dim of each axis.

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
            tuple(symbols.torch_guards()),
            tuple(filter(None, dropped)),
            needs_torch_guards=any(map(symbols.is_about_a_stride, bound)),
        )
        for inner, shapes in self.called:
            contract = _inheriting(contract, inner(), shapes, symbols)
        return _without_repeats(contract)

    def _settle(self, nodes: Sequence[torch.fx.Node]) -> tuple[dict[Answer, str], list[TracedCall]]:
        """Return the required answers with their lines, and the calls that the graph lacks."""
        bound = dict(self._bound)
        forgiven = list(self.forgiven)
        calls = [*self.calls, *self.erased.values()]
        for node, answers, inner_calls in self._of_nodes:
            if node in self.erased:
                bound = dict.fromkeys(answers, line_of(node)) | bound
                calls += [call._replace(line=line_of(node)) for call in inner_calls]
            else:
                forgiven += answers
        self.layouts.note_results(nodes)
        for answer, line in self.layouts.visible_answers():
            bound.setdefault(answer, line)
        # An operator such as `as_strided` holds traced strides, which any answer may have decided.
        reader = next((node for node in nodes if reads_a_layout(node.target)), None)
        if reader is not None:
            bound = dict.fromkeys(forgiven, line_of(reader)) | bound
        return bound, calls


def axes_of(
    inputs: Sequence[object],
    symbols: Symbols,
    declared: Mapping[Place, object],
    lines: Mapping[sympy.Basic, str],
) -> Iterator[Axis]:
    """Describe each axis of the inputs that has stayed dynamic."""
    for place, traced in symbolic_axes(inputs):
        equals = symbols.restate_or_none(traced)
        if not isinstance(equals, int):
            dim = declared.get(place)
            line = lines.get(own_expr(traced), "")
            tie = None if equals == size(place) else equals
            yield Axis(place, name_of(dim), *bounds_of(dim), tie, line)


def _unused(nodes: Sequence[torch.fx.Node]) -> Iterator[TracedCall]:
    """Yield the calls that nothing reads. They count as dropped, since saving may drop them."""
    unused: set[torch.fx.Node] = set()
    for node in reversed(nodes):
        if node.op == "call_function" and unused.issuperset(node.users) and not node.is_impure():
            unused.add(node)
            yield TracedCall.of(node)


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
        torch_guards=(*outer.torch_guards, *restated(inner.torch_guards)),
        dropped=(*outer.dropped, *map(Operation._make, restated(inner.dropped))),
    )


def _without_repeats(contract: Contract) -> Contract:
    """Drop the conditions that stand twice, and those that cannot fail."""
    guards = distinct(each for each in contract.guards if _can_fail(each.holds))
    refusing = {each.holds for each in guards if not each.is_excusable}
    torch_guards = [each for each in contract.torch_guards if each is False or _can_fail(each)]
    return contract._replace(
        guards=guards,
        torch_guards=tuple(dict.fromkeys(each for each in torch_guards if each not in refusing)),
        dropped=tuple({each[:-1]: each for each in contract.dropped}.values()),
    )


def _can_fail(holds: Expr) -> bool:
    """Return whether a condition depends on a size. In `n - n <= 0` the sizes cancel."""
    read = list(places(holds))
    if len(read) == len(set(read)) or not (isinstance(holds, tuple) and holds[0] in COMPARISONS):
        return bool(read)
    test, left, right = holds
    if left == right:
        return not OPERATIONS[test](0, 0)
    terms = _linear_terms(("+", left, ("*", -1, right)))
    constant = terms.pop(1, 0)
    return any(terms.values()) or not OPERATIONS[test](constant, 0)


def _linear_terms(expr: Expr, factor: int = 1) -> Counter[Expr]:
    """Return the coefficient of each term of a sum. That of its number is under 1."""
    terms = Counter[Expr]()
    match expr:
        case int():
            terms[1] = factor * expr
        case "+", *parts:
            for part in parts:
                terms.update(_linear_terms(part, factor))
        case "*", int() as number, other:
            terms = _linear_terms(other, factor * number)
        case _:
            terms[expr] = factor
    return terms
