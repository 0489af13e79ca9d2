"""The patches of the layer `iree`, which lower a program so that IREE computes it rightly."""

from .._patching.changes import Patch, Read, Releases, Wrap
from .shared import AOT, SUPPORTED

_IMPORT_PROGRAM = Wrap(
    f"{AOT}.support.procedural.exported_program:import_exported_program",
    "_iree.lower.lowering:import_program",
)
_CREATE_GLOBAL = Wrap(
    f"{AOT}.support.ir_utils:ModuleBuilder.create_tensor_global",
    "_iree.lower.weights:create_global",
)


def _in_lowering(
    id: str,
    reason: str,
    iree: Releases | None = None,
    upstream: str | None = None,
    requires: tuple[str, ...] = (),
) -> Patch:
    """Return a patch whose fix is a rule or a step of lowering, on every release of torch."""
    return Patch(id, SUPPORTED, reason, (_IMPORT_PROGRAM,), upstream, iree, requires)


PATCHES = (
    _in_lowering(
        "iree-operators",
        "An operator reaches IREE whole, although IREE cannot take it or computes it wrongly.",
        upstream="https://github.com/llvm/torch-mlir/pull/4099",
    ),
    _in_lowering(
        "wrong-operators",
        "An operator that IREE computes wrongly, and that has no other spelling, is compiled.",
        requires=("iree-operators",),
    ),
    _in_lowering(
        "masks-across-devices",
        "Attention with a mask may be wrong in a program for several devices.",
        iree=Releases("3.1", "3.8"),
    ),
    _in_lowering(
        "iree-spellings",
        "Turbine cannot import `tensor + size`, `&` and its kin, or a bool input.",
        upstream="https://github.com/llvm/torch-mlir/pull/4552",
    ),
    _in_lowering("grouped-products", "IREE lacks the operators of a mixture of experts."),
    _in_lowering(
        "size-operands",
        "A size as an operand is wrong if it is negative, exceeds its axis, or overflows a half.",
    ),
    _in_lowering(
        "dynamic-sorts",
        "IREE cannot compile `topk`, `argsort` or a sort with an unread result at dynamic sizes.",
    ),
    _in_lowering(
        "compiled-checks",
        "IREE cannot take some assertions on sizes, those in files of format version 1 among them.",
        upstream="https://github.com/llvm/torch-mlir/pull/3943",
    ),
    _in_lowering(
        "compiled-sizes",
        "Compiled code takes any size, and adds tensors of 6 and 3 elements.",
    ),
    _in_lowering(
        "compiled-values",
        "An index out of range touches stray memory, and `_assert_async` is dropped.",
    ),
    _in_lowering(
        "awkward-values",
        "`123456789 // 10` is 12345679, `clamp` drops NaN, and `sin(1e9)` is 2e12.",
    ),
    _in_lowering(
        "random-seeds",
        "Random operators give one fixed stream, which no host can seed.",
    ),
    _in_lowering(
        "stored-state",
        "`buffer.copy_(x)` stores nothing, and a buffer that holds bools or is never read fails.",
    ),
    Patch(
        "kept-doubles",
        SUPPORTED,
        "`ExportOutput.compile` computes doubles as floats.",
        (Wrap(f"{AOT}.exporter:ExportOutput.compile", "_iree.lower.doubles:compile_output"),),
    ),
    _in_lowering(
        "iree-branches",
        "Turbine cannot import `cond`, and `while_loop` fails without its line.",
    ),
    _in_lowering(
        "dynamic-reshapes",
        "A reshape that regroups dynamic axes takes one of them as 1, or does not compile.",
    ),
    _in_lowering(
        "strided-gathers",
        "A gather from a slice reads the wrong elements, as in `x[:, 0][rows]`.",
        iree=Releases("3.1", "3.10"),
        upstream="https://github.com/iree-org/iree/issues/19749",
    ),
    _in_lowering(
        "fused-scans",
        "At dynamic sizes, `cumsum` of a mask loses an element or does not compile.",
        iree=Releases("3.1", "3.11"),
    ),
    _in_lowering(
        "constant-scatters",
        "A scatter into a constant or a fill gives stray memory, or overwrites another's result.",
    ),
    _in_lowering(
        "padded-products",
        "A product is tiled unasked, and then keeps its padding or misreads a slice.",
        iree=Releases("3.6", "3.7"),
    ),
    _in_lowering(
        "negative-maxima",
        "The maximum of negative numbers may come out as 0.",
        iree=Releases("3.1", "3.12"),
    ),
    _in_lowering(
        "attention-masks",
        "Attention is NaN where a row sees no key, and does not compile at every rank.",
        upstream="https://github.com/iree-org/iree/issues/24175",
    ),
    _in_lowering(
        "attention-scale",
        "Attention ignores a `scale` of 1, and does not compile with another.",
        iree=Releases("3.1", "3.11"),
        upstream="https://github.com/llvm/torch-mlir/pull/4419",
    ),
    _in_lowering(
        "attention-heads",
        "Attention does not compile if queries share a key.",
        iree=Releases("3.1", "3.2"),
    ),
    _in_lowering(
        "dynamic-softmax",
        "A softmax over a dynamic axis may not compile.",
        iree=Releases("3.4", "3.6"),
    ),
    Patch(
        "split-tensors",
        SUPPORTED,
        "`split` and its kin do not compile, nor the `as_strided` that torch 2.6 makes of them.",
        (
            _IMPORT_PROGRAM,
            Wrap(
                f"{AOT}.decompositions:current_aot_decompositions",
                "_iree.lower.operators:with_splits_as_slices",
            ),
        ),
        requires=("iree-operators",),
        iree=Releases("3.1", "3.8"),
        upstream="https://github.com/iree-org/iree/issues/21907",
    ),
    _in_lowering(
        "unsigned-bytes",
        "`uint8` is read as signed.",
        upstream="https://github.com/llvm/torch-mlir/pull/4601",
    ),
    _in_lowering(
        "half-reductions",
        "Reductions and norms accumulate in float16 or bfloat16.",
    ),
    _in_lowering(
        "half-products",
        "`linear` and some other products accumulate in float16 or bfloat16.",
        iree=Releases("3.8", "3.10"),
    ),
    _in_lowering(
        "weight-norm",
        "`weight_norm` over the last axis does not compile.",
    ),
    _in_lowering(
        "negative-indices",
        "A write at a negative index is lost, or crashes the process.",
    ),
    _in_lowering(
        "copied-inputs",
        "A write overtakes a read of the old values, as in `x.clone(), x.add_(1)`.",
    ),
    _in_lowering(
        "shared-indices",
        "Of two calls of `sort` or `topk` on axes of one length, the second gives wrong indices.",
        iree=Releases("3.8", "3.13"),
    ),
    _in_lowering(
        "lost-transfers",
        "A shard from another device may be lost, with no warning.",
        iree=Releases("3.2", "3.2"),
    ),
    _in_lowering(
        "unused-arguments",
        "A program that does not read one of its inputs may crash the process.",
        iree=Releases("3.1", "3.8"),
    ),
    _in_lowering(
        "written-integers",
        "A program that writes to an integer input does not compile.",
    ),
    Patch(
        "written-parameters",
        Releases("2.9"),
        "A write to a parameter is lost.",
        (_IMPORT_PROGRAM,),
    ),
    _in_lowering(
        "shared-state",
        "An entry point does not see what a later one writes to a small buffer.",
    ),
    Patch(
        "scalar-state",
        SUPPORTED,
        "A written buffer without axes, as in BatchNorm, crashes the process.",
        (_CREATE_GLOBAL,),
        iree=Releases("3.1", "3.11"),
    ),
    Patch(
        "bfloat16-weights",
        SUPPORTED,
        "A weight in bfloat16 does not compile if it is very small, or large and not external.",
        (_CREATE_GLOBAL,),
        upstream="https://github.com/iree-org/iree-turbine/issues/1127",
    ),
)

READS = (
    Read("torch:_C._get_mkldnn_enabled"),
    Read("torch:_C._set_mkldnn_enabled"),
    Read("torch._decomp:decomposition_table"),
    Read("torch._higher_order_ops.cond:cond_op"),
    Read("torch._higher_order_ops.while_loop:while_loop_op"),
    Read("torch.fx.experimental.symbolic_shapes:free_unbacked_symbols"),
)
