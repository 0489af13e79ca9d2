"""Begin an imported function with the size contract, so that it is safe in any host."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping

from iree.compiler import ir
from torch.export import ExportedProgram

from ..._arguments.tree import Kind
from ..._program.calls import CallCheck
from ..._program.inputs import has_call, traced_inputs
from ..._sizes.expressions import Expr, places
from ..._sizes.shape_env import shape_env_of
from .mlir import create, integer, operations_in

_log = logging.getLogger("shim")
_INT = "!torch.int"
_BOOL = "!torch.bool"
_ON_INTS = {
    "+": "aten.add.int",
    "*": "aten.mul.int",
    "//": "aten.floordiv.int",
    "min": "prim.min.int",
    "max": "prim.max.int",
}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_ON_BOOLS = {"&": "aten.__and__.bool", "|": "aten.__or__.bool"}
_LARGEST = 2**31 - 1  # early releases of IREE compute sizes in 32 bits


def add(function: ir.Operation, program: ExportedProgram) -> None:
    """Assert each condition on a dynamic size that a call from Python would be refused for."""
    if not has_call(program) or shape_env_of(traced_inputs(program)) is None:
        return
    check = CallCheck(program, needs_contract=True)
    if check.sizes is None:
        return
    contract = check.sizes.contract
    dynamic = {axis.place for axis in contract.axes}
    block = function.regions[0].blocks[0]
    leaves = [at for at, leaf in enumerate(check.leaves) if leaf.kind is Kind.TENSOR]
    with function.location, ir.InsertionPoint.at_block_begin(block):
        sizes = _Sizes(dict(zip(leaves, block.arguments, strict=True)))
        for guard in contract.conditions():
            if dynamic.isdisjoint(places(guard.holds)):
                continue
            demand = check.sizes.wording.demand(guard)
            try:
                holds = sizes.condition(guard.demanded())
            except NotImplementedError:
                _log.warning("compiled code cannot check this outside Python: %s", demand)
                continue
            message = ir.StringAttr.get(f"the exported program refuses these sizes: {demand}")
            ir.Operation.create("torch.runtime.assert", [], [holds], {"message": message})
    _read_written_arguments_first(function)
    for each in contract.assumptions:
        assumed = check.sizes.wording.show(each)
        _log.info("compiled code does not check what its operators assumed: %s", assumed)


def _read_written_arguments_first(function: ir.Operation) -> None:
    """Move the reads of written arguments ahead of the assertions, which take their sizes."""
    for read in operations_in(function, "torch.copy.to_vtensor"):
        first = function.regions[0].blocks[0].operations[0].operation
        if read != first:
            read.move_before(first)


class _Sizes:
    """Computes expressions on the sizes of a function's arguments."""

    def __init__(self, arguments: Mapping[int, ir.Value]) -> None:
        """Take the function's argument for each leaf of the call that is no constant."""
        self._arguments = arguments
        self.number = functools.cache(self._number)

    def condition(self, expr: Expr) -> ir.Value:
        match expr:
            case str(name), left, right if name in _COMPARISONS:
                operation = f"torch.aten.{_COMPARISONS[name]}.int"
                return create(operation, _BOOL, self.number(left), self.number(right))
            case "not", operand:
                return create("torch.aten.__not__", _BOOL, self.condition(operand))
            case str(name), *operands if name in _ON_BOOLS:
                combine = functools.partial(create, f"torch.{_ON_BOOLS[name]}", _BOOL)
                return functools.reduce(combine, map(self.condition, operands))
        raise NotImplementedError(expr)

    def _number(self, expr: Expr) -> ir.Value:
        match expr:
            case int(value) if abs(value) <= _LARGEST:
                return integer(value)
            case "size", int(leaf), int(axis):
                return self._size(self._arguments[leaf], axis)
            case "%", left, right:
                return self.number(("+", left, ("*", -1, right, ("//", left, right))))
            case "*", int(factor), *others if factor < 0:
                # Early releases of IREE misjudge the range of a product with a negative number.
                positive = self.number(("*", -factor, *others))
                return create("torch.aten.sub.int", _INT, integer(0), positive)
            case "**", base, int(exponent) if 0 < exponent <= 8:
                return self.number(("*", *[base] * exponent))
            case "abs", operand:
                return self.number(("max", operand, ("*", -1, operand)))
            case "floor", ("/", left, right):
                return self.number(("//", left, right))
            case "ceil", ("/", left, right):
                return self.number(("*", -1, ("//", ("*", -1, left), right)))
            case str(name), *operands if name in _ON_INTS:
                combine = functools.partial(create, f"torch.{_ON_INTS[name]}", _INT)
                return functools.reduce(combine, map(self.number, operands))
        raise NotImplementedError(expr)

    def _size(self, argument: ir.Value, axis: int) -> ir.Value:
        if str(argument.type) == _INT:
            return argument
        # A written argument may be read only once, so the size comes from that read.
        if str(argument.type).startswith("!torch.tensor"):
            users = (use.owner.operation for use in argument.uses)
            read = next(each for each in users if each.name == "torch.copy.to_vtensor")
            argument = read.results[0]
        return create("torch.aten.size.int", _INT, argument, integer(axis))
