"""Read and edit the operations of a function that turbine has imported."""

from __future__ import annotations

import itertools
import re
import sys
import types
from collections.abc import Callable

from iree.compiler import ir
from iree.compiler._mlir_libs import _mlir
from iree.compiler.dialects import arith

Shape = list[int | None]  # None is a dynamic size
# Adds operations ahead of the given one, and returns what takes its place. None leaves it as it is.
Rewrite = Callable[[ir.Operation], ir.Value | None]

_TENSOR_TYPE = re.compile(r"!torch\.vtensor<\[(.*)\],(.+)>")
FAILURE = "util.status.check_ok"
_OK = 0
_FAILED_PRECONDITION = 9

# Torch's dialects have no Python module, and MLIR's bindings would search the disk for one at each
# operation and each type that they return. An empty module ends that search.
_mlir.globals.append_dialect_search_prefix(__name__)
for _dialect in f"{__name__}.torch", f"{__name__}.torch_c":
    sys.modules[_dialect] = types.ModuleType(_dialect)


def create(name: str, result: ir.Type | str, *operands: ir.Value) -> ir.Value:
    result_type = ir.Type.parse(result) if isinstance(result, str) else result
    return ir.Operation.create(name, [result_type], list(operands)).result


def constant(name: str, result: str, value: str) -> ir.Value:
    attributes = {"value": ir.Attribute.parse(value)}
    return ir.Operation.create(name, [ir.Type.parse(result)], attributes=attributes).result


def integer(value: int) -> ir.Value:
    return constant("torch.constant.int", "!torch.int", f"{value:d} : i64")


def constant_of(value: ir.Value) -> float | None:
    """Return the number that a value is, or None if it is no constant number."""
    attributes = getattr(value.owner, "attributes", {})
    return attributes["value"].value if "value" in attributes else None


def name_of(value: ir.Value) -> str:
    """Return the name of the operation that makes a value, or nothing for an argument."""
    return getattr(value.owner, "name", "")


def operator_of(operation: ir.Operation) -> str:
    """Return the name of the operator that IREE's dialect lacks, if this operation calls one."""
    is_unknown = operation.name == "torch.operator"
    return operation.attributes["name"].value.removeprefix("torch.") if is_unknown else ""


def operations_in(function: ir.Operation, *names: str) -> list[ir.Operation]:
    """Return the operations of these names in its body, in order."""
    operations = (each.operation for each in function.regions[0].blocks[0].operations)
    return [each for each in operations if each.name in names]


def operation_after(operation: ir.Operation) -> ir.Operation:
    block = (each.operation for each in operation.parent.regions[0].blocks[0].operations)
    return next(later for earlier, later in itertools.pairwise(block) if earlier == operation)


def replace(operation: ir.Operation, rewrite: Rewrite) -> None:
    """Erase an operation in favour of what a rewrite gives for it, if that gives anything."""
    with operation.context, operation.location, ir.InsertionPoint(operation):
        new = rewrite(operation)
        if new is None:
            return
        old = operation.results[0]
        if new.type != old.type:  # one of them knows a size that is dynamic in the other
            new = create("torch.tensor_static_info_cast", old.type, new)
    old.replace_all_uses_with(new)
    operation.erase()


def is_tensor(value: ir.Value) -> bool:
    return bool(_TENSOR_TYPE.match(str(value.type)))


def shape_of(tensor: ir.Value) -> Shape:
    sizes = _TENSOR_TYPE.findall(str(tensor.type))[0][0].split(",")
    return [None if each == "?" else int(each) for each in sizes if each]


def dtype_of(tensor: ir.Value) -> str:
    return str(_TENSOR_TYPE.findall(str(tensor.type))[0][1])


def require(holds: ir.Value, message: str) -> ir.Operation:
    """Fail the call unless a `!torch.bool` is true, and return the operation that does."""
    return _check(holds, (_OK, _FAILED_PRECONDITION), message)


def fail_if(fails: ir.Value, message: str) -> ir.Operation:
    return _check(fails, (_FAILED_PRECONDITION, _OK), message)


def _check(condition: ir.Value, statuses: tuple[int, int], message: str) -> ir.Operation:
    """Check the first status if the condition holds. IREE would strip an assertion at `O1`."""
    i32 = ir.IntegerType.get_signless(32)
    choices = (arith.constant(i32, each) for each in statuses)
    status = create("arith.select", i32, create("torch_c.to_i1", "i1", condition), *choices)
    # The compiler fails on a check that it has found to be always met.
    status = create("util.optimization_barrier", i32, status)
    return ir.Operation.create(FAILURE, [], [status], {"message": ir.StringAttr.get(message)})


def awaited(value: ir.Value) -> ir.Value:
    """Put a value behind a barrier, across which IREE neither folds nor reorders."""
    tensor = create("torch_c.to_builtin_tensor", builtin_type(value), value)
    done = create("util.optimization_barrier", tensor.type, tensor)
    done = create("flow.tensor.tie_shape", tensor.type, done, *dynamic_sizes(tensor))
    return create("torch_c.from_builtin_tensor", value.type, done)


def dynamic_sizes(tensor: ir.Value) -> list[ir.Value]:
    shaped = ir.RankedTensorType(tensor.type)
    index = ir.IndexType.get()
    axes = filter(shaped.is_dynamic_dim, range(shaped.rank))
    return [create("tensor.dim", index, tensor, arith.constant(index, axis)) for axis in axes]


def builtin_type(value: ir.Value, *, keep_sign: bool = False) -> ir.Type:
    """Return `tensor<?x4xi64>` for a `!torch.vtensor<[?,4],si64>`."""
    sizes = "".join("?x" if size is None else f"{size}x" for size in shape_of(value))
    dtype = dtype_of(value) if keep_sign else dtype_of(value).lstrip("su")
    return ir.Type.parse(f"tensor<{sizes}{dtype}>", value.type.context)


def opaque_true() -> ir.Value:
    """Return a tensor that is true, which IREE cannot fold."""
    tensor = constant("torch.vtensor.literal", "!torch.vtensor<[],i1>", "dense<true> : tensor<i1>")
    return awaited(tensor)
