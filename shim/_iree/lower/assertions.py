"""Begin an imported function with the size contract, so that it is safe in any host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from iree.compiler import ir
from torch.export import ExportedProgram

from ..._calls.program.calls import CallCheck
from ..._calls.sizes.assertions import Assertions
from ..._calls.sizes.expressions import Expr
from ..._patches.steps import step
from ..._specs.programs.inputs import has_call
from .mlir import create, integer, operations_in, require

_INT = "!torch.int"
_BOOL = "!torch.bool"
_ON_INTS = {"+": "aten.add.int", "min": "prim.min.int", "max": "prim.max.int"}
_NAMES = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_ON_BOOLS = {"&": "aten.__and__.bool", "|": "aten.__or__.bool"}
# The limit for any number or product, so that a sum of them fits into 64 bits.
_LARGEST = 2**56


@step("compiled-sizes")
def add(function: ir.Operation, program: ExportedProgram) -> None:
    """Assert each condition on a dynamic size that a call from Python would be refused for."""
    check = CallCheck(program, needs_contract=True) if has_call(program) else None
    if not (check and check.sizes and check.symbols.shape_env):
        return
    block = function.regions[0].blocks[0]
    arguments = dict(zip(check.taken, block.arguments, strict=True))
    assertions = Assertions(check.sizes)
    with function.location, ir.InsertionPoint.at_block_begin(block):
        for condition, demand in assertions:
            sizes = _Sizes(arguments, assertions)
            holds = sizes.soundly(condition)
            if sizes.narrowed:
                ranges = " and ".join(map(check.sizes.wording.show, sizes.narrowed))
                demand += f", which compiled code can tell only for {ranges:.300}"
            require(holds, f"the exported program refuses these sizes: {demand}")
    _read_written_arguments_first(function)


def _read_written_arguments_first(function: ir.Operation) -> None:
    """Move the reads of written arguments ahead of the assertions, which take their sizes."""
    for read in operations_in(function, "torch.copy.to_vtensor"):
        first = function.regions[0].blocks[0].operations[0].operation
        if read != first:
            read.move_before(first)


class _Sizes:
    """Computes expressions on the sizes of a function's arguments."""

    def __init__(self, arguments: Mapping[int, ir.Value], assertions: Assertions) -> None:
        """Take the function's argument for each leaf of the call that is no constant."""
        self._arguments = arguments
        self._assertions = assertions
        self._number = functools.cache(self._compute)
        # The conditions under which the arithmetic so far neither overflows nor divides by 0.
        self._provisos: list[ir.Value] = []
        # The ranges of sizes that stand in for each condition which MLIR cannot compute.
        self.narrowed: list[Expr] = []

    def soundly(self, condition: Expr) -> ir.Value:
        """Return whether it holds. It does not if it would divide by 0 or overflow."""
        holds = self._condition(condition)
        return functools.reduce(_on_bools("&"), self._provisos, holds)

    def _condition(self, expr: Expr) -> ir.Value:
        try:
            match expr:
                case bool(value):
                    return _compare("==", integer(value), integer(1))
                case str(name), left, right if name in _NAMES:
                    return _compare(name, self._number(left), self._number(right))
                case str(name), *operands if name in _ON_BOOLS:
                    return functools.reduce(_on_bools(name), map(self._condition, operands))
            raise NotImplementedError(expr)
        except NotImplementedError:
            self.narrowed.append(self._assertions.tabulated(expr))
            return self._condition(self.narrowed[-1])

    def _compute(self, expr: Expr) -> ir.Value:
        number = self._number
        match expr:
            case int(value) if abs(value) <= _LARGEST:
                return integer(value)
            case "size", int(leaf), int(axis):
                return self._size(self._arguments[leaf], axis)
            case "%", left, right:
                return number(("+", left, ("*", -1, right, ("//", left, right))))
            case "*", int(factor), *others if factor < 0:
                # Early releases of IREE misjudge the range of a product with a negative number.
                return _minus(number(("*", -factor, *others)))
            case "*", *factors:
                return functools.reduce(self._product, map(number, factors))
            case ("//", left, right) | ("floor", ("/", left, right)):
                self._provisos.append(_compare(">", number(right), integer(0)))
                return _quotient(number(left), number(right))
            case "**", base, int(exponent) if 0 < exponent <= 8:
                return number(("*", *[base] * exponent))
            case "abs", operand:
                return _magnitude(number(operand))
            case "ceil", ("/", left, right):
                return number(("*", -1, ("//", ("*", -1, left), right)))
            case (("floor" | "trunc"), ("*", float(factor), ("float", whole))) if _is_exact(factor):
                self._provisos.append(_compare(">=", number(whole), integer(0)))
                numerator, denominator = factor.as_integer_ratio()
                return number(("//", ("*", numerator, whole), denominator))
            case str(name), *operands if name in _ON_INTS:
                combine = functools.partial(create, f"torch.{_ON_INTS[name]}", _INT)
                return functools.reduce(combine, map(number, operands))
        raise NotImplementedError(expr)

    def _product(self, left: ir.Value, right: ir.Value) -> ir.Value:
        room = _quotient(integer(_LARGEST), _magnitude(right))
        self._provisos.append(_compare("<=", _magnitude(left), room))
        return create("torch.aten.mul.int", _INT, left, right)

    def _size(self, argument: ir.Value, axis: int) -> ir.Value:
        if str(argument.type) == _INT:
            return argument
        # A written argument may be read only once, so the size comes from that read.
        if str(argument.type).startswith("!torch.tensor"):
            users = (use.owner.operation for use in argument.uses)
            read = next(each for each in users if each.name == "torch.copy.to_vtensor")
            argument = read.results[0]
        return create("torch.aten.size.int", _INT, argument, integer(axis))


def _compare(name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    return create(f"torch.aten.{_NAMES[name]}.int", _BOOL, left, right)


def _on_bools(name: str) -> Callable[[ir.Value, ir.Value], ir.Value]:
    return functools.partial(create, f"torch.{_ON_BOOLS[name]}", _BOOL)


def _minus(value: ir.Value) -> ir.Value:
    return create("torch.aten.sub.int", _INT, integer(0), value)


def _magnitude(value: ir.Value) -> ir.Value:
    return create("torch.prim.max.int", _INT, value, _minus(value))


def _quotient(left: ir.Value, right: ir.Value) -> ir.Value:
    """Divide by at least 1. A division by 0 would kill the host."""
    divisor = create("torch.prim.max.int", _INT, right, integer(1))
    return create("torch.aten.floordiv.int", _INT, left, divisor)


def _is_exact(factor: float) -> bool:
    """Return whether the product of a size and this factor, such as 1.5, is not rounded."""
    return 0 < factor < 2**10 and (factor * 2**10).is_integer()
