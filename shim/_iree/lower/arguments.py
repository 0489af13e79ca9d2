"""Keep each argument of an imported function in use, for the runtimes that need it."""

from __future__ import annotations

from iree.compiler import ir

from ..._patches.steps import step
from . import mlir
from .scatters import OVERWRITES

_READ_ONLY_SHAPES = ("torch.bind_symbolic_shape", "torch.aten.size.int")


@step("unused-arguments")
def keep_in_use(function: ir.Operation) -> None:
    """Pass each tensor argument whose values are not read to a barrier, which copies nothing.

    Otherwise the compiler gives its register to another value, and the runtime may crash when it
    clears that register.
    """
    body = function.regions[0].blocks[0]
    read = _values_read_in(body)
    (end,) = mlir.operations_in(function, "func.return")
    with ir.InsertionPoint(end), end.location:
        for argument in body.arguments:
            if argument not in read and _can_be_kept(argument):
                mlir.awaited(argument)


def _values_read_in(body: ir.Block) -> set[ir.Value]:
    """Return each value whose contents reach a result, a write or a check."""
    read: set[ir.Value] = set()
    for operation in reversed([each.operation for each in body.operations]):
        is_needed = not operation.results or not read.isdisjoint(operation.results)
        if is_needed and operation.name not in _READ_ONLY_SHAPES:
            operands = list(operation.operands)
            read.update(operands[1:] if OVERWRITES.fullmatch(operation.name) else operands)
    return read


def _can_be_kept(argument: ir.Value) -> bool:
    """IREE replaces an empty tensor by a new one, and early releases cannot import a float8."""
    if not mlir.is_tensor(argument):
        return False
    return 0 not in mlir.shape_of(argument) and not mlir.dtype_of(argument).startswith("f8")
