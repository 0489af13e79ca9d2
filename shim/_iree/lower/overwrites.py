"""Mend, in the imported MLIR, how a function reads and overwrites its caller's tensors."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith, flow

from .mlir import constant, create, integer, operations_in


def read_integers_signless(function: ir.Operation) -> None:
    """Cast away the sign in the type of each written input, which IREE cannot convert."""
    for read in operations_in(function, "torch.copy.to_vtensor"):
        value = read.results[0]
        signed = _builtin_type(value, keep_sign=True)
        signless = _builtin_type(value)
        if signed != signless:
            uses = [(use.owner, use.operand_number) for use in value.uses]
            with ir.InsertionPoint(read), read.location:
                tensor = create("torch_c.to_builtin_tensor", signed, value)
                sizes = _dynamic_sizes(tensor)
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
                _awaited(result)
        for each in overwrites:
            each.operands[0] = _awaited(each.operands[0])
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
            true = _opaque_true()
            zero = integer(0)
            copy = create("torch.aten.where.ScalarOther", old.type, true, old, zero)
            snapshot = _awaited(copy)
        read.move_before(copy.owner)
        for user, number in uses:
            user.operands[number] = snapshot
        with ir.InsertionPoint(overwrite), overwrite.location:
            new = overwrite.operands[0]
            overwrite.operands[0] = create("torch.aten.where.self", new.type, true, new, snapshot)


def _opaque_true() -> ir.Value:
    """A tensor that is true, which IREE cannot fold."""
    tensor = constant("torch.vtensor.literal", "!torch.vtensor<[],i1>", "dense<true> : tensor<i1>")
    return _awaited(tensor)


def _awaited(value: ir.Value) -> ir.Value:
    """Put a value behind a barrier, across which IREE neither folds nor reorders."""
    tensor = create("torch_c.to_builtin_tensor", _builtin_type(value), value)
    done = create("util.optimization_barrier", tensor.type, tensor)
    done = create("flow.tensor.tie_shape", tensor.type, done, *_dynamic_sizes(tensor))
    return create("torch_c.from_builtin_tensor", value.type, done)


def _dynamic_sizes(tensor: ir.Value) -> list[ir.Value]:
    shaped = ir.RankedTensorType(tensor.type)
    index = ir.IndexType.get()
    axes = filter(shaped.is_dynamic_dim, range(shaped.rank))
    return [create("tensor.dim", index, tensor, arith.constant(index, axis)) for axis in axes]


def _builtin_type(value: ir.Value, *, keep_sign: bool = False) -> ir.Type:
    """`tensor<?x4xi64>` for a `!torch.vtensor<[?,4],si64>`."""
    shape, _, dtype = str(value.type).removeprefix("!torch.vtensor<[")[:-1].partition("],")
    sizes = "".join(f"{size}x" for size in shape.split(",") if size)
    dtype = dtype if keep_sign else dtype.lstrip("su")
    return ir.Type.parse(f"tensor<{sizes}{dtype}>", value.type.context)
