"""Mend, in the imported MLIR, how a function reads and overwrites its caller's tensors."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import flow

from ..._patches.steps import step
from .mlir import awaited, builtin_type, create, dynamic_sizes, integer, opaque_true, operations_in


@step("written-integers")
def read_integers_signless(function: ir.Operation) -> None:
    """Cast away the sign in the type of each written input, which IREE cannot convert."""
    for read in operations_in(function, "torch.copy.to_vtensor"):
        value = read.results[0]
        signed = builtin_type(value, keep_sign=True)
        signless = builtin_type(value)
        if signed != signless:
            uses = [(use.owner, use.operand_number) for use in value.uses]
            with ir.InsertionPoint(read), read.location:
                tensor = create("torch_c.to_builtin_tensor", signed, value)
                sizes = dynamic_sizes(tensor)
                cast = flow.TensorBitCastOp(signless, tensor, sizes, sizes).result
                mended = create("torch_c.from_builtin_tensor", value.type, cast)
            read.move_before(tensor.owner)
            for user, number in uses:
                user.operands[number] = mended


def overwrite_last(function: ir.Operation) -> None:
    """Put off each overwrite until all results are computed. IREE would write while it reads."""
    overwrites = operations_in(function, "torch.overwrite.tensor.contents")
    (end,) = operations_in(function, "func.return")
    with ir.InsertionPoint(end), end.location:
        for result in end.operands:
            if "vtensor" in str(result.type):
                awaited(result)
        for each in overwrites:
            each.operands[0] = awaited(each.operands[0])
    for each in overwrites:
        each.move_before(end)


def read_from_snapshots(function: ir.Operation) -> None:
    """Copy each written input first, and let all else read that copy.

    This is for a function that spans devices, in which IREE cannot place a barrier on each result.
    Each new value is made to depend on the copy, so that the write waits for it.
    """
    reads = {each.operands[0]: each for each in operations_in(function, "torch.copy.to_vtensor")}
    for overwrite in operations_in(function, "torch.overwrite.tensor.contents"):
        read = reads[overwrite.operands[1]]
        old = read.results[0]
        uses = [(use.owner, use.operand_number) for use in old.uses]
        with ir.InsertionPoint(read), read.location:
            true = opaque_true()
            zero = integer(0)
            copy = create("torch.aten.where.ScalarOther", old.type, true, old, zero)
            snapshot = awaited(copy)
        read.move_before(copy.owner)
        for user, number in uses:
            user.operands[number] = snapshot
        with ir.InsertionPoint(overwrite), overwrite.location:
            new = overwrite.operands[0]
            overwrite.operands[0] = create("torch.aten.where.self", new.type, true, new, snapshot)
