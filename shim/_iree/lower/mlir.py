"""Add operations to a function that turbine has imported."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith

FAILURE = "util.status.check_ok"
_FAILED_PRECONDITION = 9


def create(name: str, result: ir.Type | str, *operands: ir.Value) -> ir.Value:
    result_type = ir.Type.parse(result) if isinstance(result, str) else result
    return ir.Operation.create(name, [result_type], list(operands)).result


def constant(name: str, result: str, value: str) -> ir.Value:
    attributes = {"value": ir.Attribute.parse(value)}
    return ir.Operation.create(name, [ir.Type.parse(result)], attributes=attributes).result


def integer(value: int) -> ir.Value:
    return constant("torch.constant.int", "!torch.int", f"{value:d} : i64")


def operations_in(function: ir.Operation, name: str) -> list[ir.Operation]:
    operations = (each.operation for each in function.regions[0].blocks[0].operations)
    return [each for each in operations if each.name == name]


def require(holds: ir.Value, message: str) -> ir.Operation:
    """Fail the call unless a `!torch.bool` holds, and return the operation that does.

    It is a status and no assertion, since IREE strips those when it optimises.
    """
    i32 = ir.IntegerType.get_signless(32)
    statuses = (arith.constant(i32, each) for each in (0, _FAILED_PRECONDITION))
    status = create("arith.select", i32, create("torch_c.to_i1", "i1", holds), *statuses)
    return ir.Operation.create(FAILURE, [], [status], {"message": ir.StringAttr.get(message)})
