"""Read the tracer's `ShapeEnv`: restate its sympy expressions in terms of the axes of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.export import ExportedProgram

from ... import _compat
from ..._specs.dynamic_shapes.dims import DimHint, HintType
from ..._specs.programs.symbols import (
    own_expr,
    settled,
    settled_size,
    shape_env_of_size,
    sizes_of,
    symbolic_axes,
)
from .contract import Guard
from .expressions import COMPARISONS, Expr, Place, Shapes, evaluator, places, size

if TYPE_CHECKING:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

# The classes of sympy and of torch that each operation stands for.
_CLASSES = {
    "+": "Add",
    "*": "Mul",
    "/": "TrueDiv IntTrueDiv FloatTrueDiv",
    "//": "FloorDiv CleanDiv",
    "%": "Mod PythonMod",
    "**": "Pow PowByNatural FloatPow",
    "<<": "LShift",
    ">>": "RShift",
    "&": "And BitwiseFn_bitwise_and",
    "|": "Or BitwiseFn_bitwise_or",
    "^": "BitwiseFn_bitwise_xor",
    "==": "Equality",
    "!=": "Unequality",
    "<": "StrictLessThan",
    "<=": "LessThan",
    ">": "StrictGreaterThan",
    ">=": "GreaterThan",
    "not": "Not",
    "where": "Where ITE",
    "min": "Min",
    "max": "Max",
    "abs": "Abs",
    "float": "ToFloat",
    "round": "Round RoundToInt RoundDecimal",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "Trunc TruncToInt TruncToFloat",
    **{name: f"{name} OpaqueUnaryFn_{name}" for name in ("sqrt", "exp", "log", "log2")},
}
_OPERATION = {cls: name for name, classes in _CLASSES.items() for cls in classes.split()}
_LARGEST_SIZE = 2**48
_AT_LEAST_2 = [("<", 2, False), (">", 1, True)]


class NotAnInputSize(LookupError):
    """An expression depends on data or on a stride."""


class Answer(NamedTuple):
    """A question about sizes that tracing has asked, and the value that it got."""

    shape_env: ShapeEnv
    expr: sympy.Basic
    value: Any
    is_guess: bool = False


def is_answer(question: sympy.Basic, value: object) -> bool:
    """Return whether torch has decided a question, and not only simplified it."""
    is_question = bool(question.args or question.is_Symbol)
    return is_question and value is not None and not getattr(value, "free_symbols", None)


def denies_an_equality(answer: Answer) -> bool:
    """Return whether it says that two sizes differ, or that one is neither 0 nor 1."""
    relation = getattr(answer.expr, "rel_op", None)
    value = bool(answer.value)
    if relation in ("==", "!="):
        return value == bool(relation == "!=")
    return relation is not None and (relation, answer.expr.rhs, value) in _AT_LEAST_2


def guessed(question: torch.SymBool, value: bool) -> Answer:
    """Return the answer for a question that torch has settled by a default."""
    shape_env = shape_env_of_size(question)
    return Answer(shape_env, own_expr(question), value, is_guess=True)


def folded(left: torch.SymInt, relation: str, right: object, result: object) -> Answer | None:
    """Restate a comparison that sympy decided alone, as it takes each symbol to be positive."""
    import sympy

    outcome = own_expr(result) if isinstance(result, torch.SymBool) else result
    if outcome not in (True, False) or not isinstance(right, int | torch.SymInt):
        return None
    sides = [own_expr(n) if isinstance(n, torch.SymInt) else n for n in (left, right)]
    question = sympy.Rel(*map(sympy.sympify, sides), relation, evaluate=False)
    return Answer(shape_env_of_size(left), question, bool(outcome))


def chosen(left: torch.SymInt, right: object, result: object, relation: str) -> Answer | None:
    """Restate the comparison by which sympy has picked one operand of a `max` or `min`."""
    if not isinstance(right, int | torch.SymInt):
        return None
    exprs = [own_expr(n) if isinstance(n, torch.SymInt) else n for n in (left, right)]
    picked = own_expr(result) if isinstance(result, torch.SymInt) else result
    if picked not in exprs:
        return None
    mirrored = relation.translate(str.maketrans("<>", "><"))
    return folded(left, relation if picked == exprs[0] else mirrored, right, True)


def replacements_since(shape_env: ShapeEnv, known: int) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each symbol that was replaced, with its source's name and value if that is a number."""
    for symbol, value in list(shape_env.replacements.items())[known:]:
        sources = shape_env.var_to_sources.get(symbol, [])[:1] if value.is_Integer else []
        yield symbol, [(_compat.source_name(each), int(value)) for each in sources]


def example_of(shapes: Shapes) -> tuple[tuple[Any, ...], ...]:
    """Return the sizes that symbolic ones stand for; None for one that depends on data."""
    return tuple(
        tuple(each.node.hint if isinstance(each, torch.SymInt) else each for each in shape)
        for shape in shapes
    )


def torch_bounds(program: ExportedProgram, inputs: Sequence[object]) -> dict[Place, DimHint]:
    """Return the range that torch holds for each symbolic axis."""
    found = {}
    for place, each in symbolic_axes(inputs):
        bounds = program.range_constraints.get(settled_size(each))
        if bounds is not None:
            found[place] = DimHint(HintType.AUTO, bounds.lower, bounds.upper)
    return found


class Symbols:
    """The symbols of a graph, each as the first axis of the inputs that determines it."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        axes = dict(symbolic_axes(inputs))
        self.shape_env = next((each.node.shape_env for each in axes.values()), None)
        self._replacements = self.shape_env.replacements if self.shape_env else {}
        self._known: dict[sympy.Basic, Expr] = {}
        self._hidden_roots: list[Expr] = []
        self._ints = {settled_size(each) for each in inputs if isinstance(each, torch.SymInt)}
        # A size that was traced without an example gets 2, the least that torch takes it to be.
        hints = example_of(list(map(sizes_of, inputs)))
        self.example = tuple(tuple(2 if n is None else int(n) for n in shape) for shape in hints)
        self.axes = {place: settled_size(each) for place, each in axes.items()}
        for place, expr in self.axes.items():
            if expr.is_Symbol:
                self._known.setdefault(expr, size(place))
        for place, expr in self.axes.items():
            if expr.args:
                self._solve(expr, place)

    def restate(self, value: object) -> Expr:
        """Write a plain or symbolic number, or a sympy expression, in terms of the call's axes.

        Raises:
            NotAnInputSize: the sizes of the inputs do not determine it.
            NotImplementedError: it uses a function that records cannot hold.
        """
        if isinstance(value, bool | int | float):
            return value
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            value = own_expr(value)
        if value not in self._known:
            self._known[value] = self._translate(value)
        return self._known[value]

    def restate_or_none(self, value: object) -> Expr | None:
        with contextlib.suppress(NotAnInputSize, NotImplementedError):
            return self.restate(value)
        return None

    def size_at(self, value: object, shapes: Shapes) -> int:
        """Compute a symbolic size for a call of these shapes. It raises as `restate` does."""
        return int(evaluator(self.restate(value))(shapes))

    def guards_for(self, answer: Answer, line: str) -> Iterator[Guard]:
        """Yield what a call must meet to get the same answer."""
        # Another `ShapeEnv` is another trace's, or dynamo's, which checks its guards against ours.
        if answer.shape_env is not self.shape_env:
            return
        try:
            holds = _as_answered(self.restate(answer.expr), answer.value)
        except NotAnInputSize:
            # Torch asserts what depends on data in the graph, unless the ranges have decided it.
            for symbol, known in self._inputs_in(answer.expr):
                bounds = answer.shape_env.var_to_range[symbol]
                if bounds.lower > 2:
                    yield Guard((">=", known, int(bounds.lower)), line)
                if bounds.upper < _LARGEST_SIZE:
                    yield Guard(("<=", known, int(bounds.upper)), line)
        except NotImplementedError:
            # No record can hold this condition, so only the example's sizes are known to be right.
            for _, known in self._inputs_in(answer.expr):
                for leaf, axis in places(known):
                    yield Guard(("==", size((leaf, axis)), self.example[leaf][axis]), line)
        else:
            # An int may be negative, and torch makes no assumption about 0 and 1 for it.
            roots = {settled(each, answer.shape_env) for each in answer.expr.free_symbols}
            are_sizes = self._ints.isdisjoint(roots)
            if not (are_sizes and _holds_from(2, answer)):
                yield Guard(holds, line, is_excusable=answer.is_guess)
            elif not (_holds_from(0, answer) or _holds_at_every_small_size(answer)):
                yield Guard(holds, line, is_excusable=True)

    def is_about_a_stride(self, answer: Answer) -> bool:
        return answer.shape_env is self.shape_env and any(
            symbol in answer.shape_env.var_to_sources and self.restate_or_none(symbol) is None
            for symbol in answer.expr.free_symbols
        )

    def torch_guards(self) -> Iterator[Expr]:
        """Yield torch's guards, from which all other answers follow for sizes of 2 or more."""
        shape_env: Any = self.shape_env
        deferred = [each for group in shape_env.deferred_runtime_asserts.values() for each in group]
        for guard in [*shape_env.guards, *deferred]:
            try:
                yield self.restate(guard.expr)
            except NotAnInputSize:
                continue
            except NotImplementedError:
                yield False
        yield from ((">=", root, 2) for root in self._hidden_roots)

    def _inputs_in(self, expr: sympy.Basic) -> Iterator[tuple[sympy.Symbol, Expr]]:
        for symbol in sorted(expr.free_symbols, key=str):
            known = self.restate_or_none(symbol)
            if known is not None:
                yield symbol, known

    def _translate(self, expr: sympy.Basic) -> Expr:
        kind = type(expr).__name__
        if expr.is_Symbol:
            if expr not in self._replacements:
                raise NotAnInputSize(expr)
            return self.restate(self._replacements[expr])
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(expr)
        if expr.is_Rational:
            return int(expr) if expr.is_Integer else ("ratio", int(expr.p), int(expr.q))
        if expr.is_Float:
            return float(expr)
        if kind == "Piecewise":
            *branches, (last, _) = [tuple(map(self.restate, pair)) for pair in expr.args]
            for value, test in reversed(branches):
                last = ("where", test, value, last)
            return last
        operands = [self.restate(each) for each in expr.args]
        if kind == "Identity":
            return operands[0]
        if kind not in _OPERATION:
            raise NotImplementedError(kind)
        match _OPERATION[kind], *operands:
            case "//", ("*", int(factor), root), int(divisor) if factor == divisor:
                simplest: Expr = root  # a replacement has made it this, unseen by sympy
                return simplest
        return (_OPERATION[kind], *operands)

    def _solve(self, expr: sympy.Expr, place: Place) -> None:
        """Solve for a root that is on no axis, as `half` where there is only `2 * half`."""
        unknown = expr.free_symbols - self._known.keys()
        if len(unknown) == 1:
            offset, term = expr.as_independent(*unknown, as_Add=True)
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and factor.is_Integer:
                shifted = ("+", size(place), self.restate(-offset)) if offset != 0 else size(place)
                self._known[symbol] = ("//", shifted, int(factor)) if factor != 1 else shifted
                self._hidden_roots.append(self._known[symbol])


def _as_answered(expr: Expr, value: Any) -> Expr:
    """Return the condition that `expr` has this value."""
    if not (isinstance(value, bool) or getattr(value, "is_Boolean", False)):
        return ("==", expr, int(value) if value == int(value) else float(value))
    if value:
        return expr
    if isinstance(expr, tuple) and expr[0] in COMPARISONS:
        return (COMPARISONS[expr[0]], *expr[1:])
    return ("not", expr)


def _holds_from(least: int, answer: Answer) -> bool:
    """Return whether sympy or interval arithmetic proves the answer for sizes from `least`."""
    symbols = answer.expr.free_symbols
    roots = {each: settled(each, answer.shape_env) for each in symbols}
    if _holds_for_roots(least, answer, roots):
        return True
    # Torch may write `past` as `total - seq`, and then `past > 0` follows from neither of those.
    differences = [x for x in symbols if x in answer.shape_env.var_to_sources and roots[x].args]
    own = {each: each for each in differences}
    return bool(own) and _holds_for_roots(least, answer, roots | own)


def _holds_at_every_small_size(answer: Answer) -> bool:
    """Return whether an answer about a single size, such as `n * n >= n`, holds at 0 and at 1."""
    symbols = answer.expr.free_symbols
    if len(symbols) != 1 or any(settled(each, answer.shape_env) != each for each in symbols):
        return False
    with contextlib.suppress(Exception):
        return all(answer.expr.xreplace(dict.fromkeys(symbols, n)) == answer.value for n in (0, 1))
    return False


def _holds_for_roots(least: int, answer: Answer, roots: dict[sympy.Symbol, sympy.Expr]) -> bool:
    """Try the proof again, with each symbol of the answer written in terms of its root."""
    import sympy
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    def loosened(symbol: sympy.Symbol) -> sympy.Expr:
        return sympy.Symbol(f"any_{symbol}", integer=True, nonnegative=True) + least

    # In one step, since a positive symbol would have sympy decide `n > 0` on the way.
    shifted = {
        each: root.xreplace({symbol: loosened(symbol) for symbol in root.free_symbols})
        for each, root in roots.items()
    }
    # If sympy fails, nothing has been proved, and the condition stays in the contract.
    with contextlib.suppress(Exception):
        expr = answer.expr.xreplace(shifted)
        if expr == answer.value or expr.expand() == answer.value:
            return True
        if expr.is_Relational and expr.func((expr.lhs - expr.rhs).expand(), 0) == answer.value:
            return True
        bounds = bound_sympy(expr, dict.fromkeys(expr.free_symbols, ValueRanges(0, _LARGEST_SIZE)))
        return bool(bounds.lower == bounds.upper == answer.value)
    return False
