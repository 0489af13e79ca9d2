"""The patches for turbine and IREE."""

from .._patching.changes import Add, Patch, Releases, Wrap
from .shared import SUPPORTED

# What each release of IREE can do. Beside the patches below, nothing else names a release.
SWEPT = ("3.9", "3.14")  # those on which each operator is measured
FUSES_MASKS = Releases("3.9")  # before, lowering spells out attention that has a mask
HAS_LOCAL_DEVICE = Releases("3.2")
HAS_AFFINITY_SOLVER = Releases("3.5")
IMPORTS_CONSTANTS = Releases("3.9")
MASKS_ACROSS_DEVICES = Releases("3.9")  # before, spelt-out attention can be wrong in every row
NAMES_ROCM = Releases("3.11")  # in its flags, where it said `hip`
TAKES_LONG_INTS = Releases("3.13")
TILES_RIGHT = Releases("3.14")  # on 3.9, tiling gets Qwen2 and Gemma2 wrong

_AOT = "iree.turbine.aot"
_IMPORT_PROGRAM = Wrap(
    f"{_AOT}.support.procedural.exported_program:import_exported_program",
    "_iree.lower.lowering:import_program",
)
_CREATE_GLOBAL = Wrap(
    f"{_AOT}.support.ir_utils:ModuleBuilder.create_tensor_global",
    "_iree.lower.weights:create_global",
)

PATCHES = (
    Patch(
        "mlir-isinstance",
        SUPPORTED,
        "Turbine calls the `isinstance` of MLIR's classes, which IREE has removed.",
        (
            Add("iree.compiler.ir:Type.isinstance", "_iree.bindings:is_instance"),
            Add("iree.compiler.ir:Value.isinstance", "_iree.bindings:is_instance"),
        ),
        iree=Releases("3.11"),
        upstream="https://github.com/iree-org/iree-turbine/issues/1267",
    ),
    Patch(
        "importer-dtype",
        Releases("2.3", "2.6"),
        "IREE's importer reads `torch.float8_e8m0fnu`, so turbine cannot be imported.",
        (Wrap("torch:__getattr__", "_iree.bindings:lend_dtype"),),
        iree=Releases("3.12"),
    ),
    Patch(
        "mlir-exit",
        SUPPORTED,
        "Python hangs or crashes on exit, once turbine has exported a model with weights.",
        (Wrap(f"{_AOT}.support.ir_utils:ModuleBuilder.__init__", "_iree.bindings:note_context"),),
        upstream="https://github.com/iree-org/iree/issues/21157",
        iree=Releases("3.3", "3.6"),
    ),
    Patch(
        "iree-operators",
        SUPPORTED,
        "An operator reaches IREE whole, although IREE cannot take it or computes it wrongly.",
        (_IMPORT_PROGRAM,),
        upstream="https://github.com/llvm/torch-mlir/pull/4099",
    ),
    Patch(
        "iree-spellings",
        SUPPORTED,
        "Turbine cannot import `tensor + size`, `&` and its kin, or a bool input.",
        (_IMPORT_PROGRAM,),
        upstream="https://github.com/llvm/torch-mlir/pull/4552",
    ),
    Patch(
        "compiled-checks",
        SUPPORTED,
        "IREE cannot take some assertions on sizes, those in files of format version 1 among them.",
        (_IMPORT_PROGRAM,),
        upstream="https://github.com/llvm/torch-mlir/pull/3943",
    ),
    Patch(
        "compiled-sizes",
        SUPPORTED,
        "Compiled code takes any size, and adds tensors of 6 and 3 elements.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "compiled-values",
        SUPPORTED,
        "An index out of range touches stray memory, and `_assert_async` is dropped.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "awkward-values",
        SUPPORTED,
        "`123456789 // 10` is 12345679, `clamp` drops NaN, and `sin(1e9)` is 2e12.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "random-seeds",
        SUPPORTED,
        "Random operators give one fixed stream, which no host can seed.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "stored-state",
        SUPPORTED,
        "`buffer.copy_(x)` stores nothing, and a buffer that holds bools or is never read fails.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "kept-doubles",
        SUPPORTED,
        "`ExportOutput.compile` computes doubles as floats.",
        (Wrap(f"{_AOT}.exporter:ExportOutput.compile", "_iree.lower.doubles:compile_output"),),
    ),
    Patch(
        "iree-branches",
        SUPPORTED,
        "Turbine cannot import `cond`, and `while_loop` fails without its line.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "dynamic-reshapes",
        SUPPORTED,
        "A reshape that regroups dynamic axes takes one of them as 1, or does not compile.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "strided-gathers",
        SUPPORTED,
        "A gather from a slice reads the wrong elements, as in `x[:, 0][rows]`.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.1", "3.10"),
        upstream="https://github.com/iree-org/iree/issues/19749",
    ),
    Patch(
        "negative-maxima",
        SUPPORTED,
        "The maximum of negative numbers may come out as 0.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.1", "3.12"),
    ),
    Patch(
        "attention-masks",
        SUPPORTED,
        "Attention is NaN where a row sees no key, and does not compile at every rank.",
        (_IMPORT_PROGRAM,),
        upstream="https://github.com/iree-org/iree/issues/24175",
    ),
    Patch(
        "attention-scale",
        SUPPORTED,
        "Attention ignores a `scale` of 1, and does not compile with another.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.1", "3.11"),
        upstream="https://github.com/llvm/torch-mlir/pull/4419",
    ),
    Patch(
        "attention-heads",
        SUPPORTED,
        "Attention does not compile if queries share a key.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.1", "3.2"),
    ),
    Patch(
        "dynamic-softmax",
        SUPPORTED,
        "A softmax over a dynamic axis may not compile.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.4", "3.6"),
    ),
    Patch(
        "split-tensors",
        SUPPORTED,
        "`split` and its kin do not compile, nor the `as_strided` that torch 2.6 makes of them.",
        (
            _IMPORT_PROGRAM,
            Wrap(
                f"{_AOT}.decompositions:current_aot_decompositions",
                "_iree.lower.operators:with_splits_as_slices",
            ),
        ),
        requires=("iree-operators",),
        iree=Releases("3.1", "3.8"),
        upstream="https://github.com/iree-org/iree/issues/21907",
    ),
    Patch(
        "unsigned-bytes",
        SUPPORTED,
        "`uint8` is read as signed.",
        (_IMPORT_PROGRAM,),
        upstream="https://github.com/llvm/torch-mlir/pull/4601",
    ),
    Patch(
        "half-reductions",
        SUPPORTED,
        "Reductions and norms accumulate in float16 or bfloat16.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "half-products",
        SUPPORTED,
        "`linear` and some other products accumulate in float16 or bfloat16.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.8", "3.10"),
    ),
    Patch(
        "weight-norm",
        SUPPORTED,
        "`weight_norm` over the last axis does not compile.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "negative-indices",
        SUPPORTED,
        "A write at a negative index is lost, or crashes the process.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "copied-inputs",
        SUPPORTED,
        "A write overtakes a read of the old values, as in `x.clone(), x.add_(1)`.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "shared-indices",
        SUPPORTED,
        "Of two calls of `sort` or `topk` on axes of one length, the second gives wrong indices.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.8", "3.13"),
    ),
    Patch(
        "lost-transfers",
        SUPPORTED,
        "A shard from another device may be lost, with no warning.",
        (_IMPORT_PROGRAM,),
        iree=Releases("3.2", "3.2"),
    ),
    Patch(
        "written-integers",
        SUPPORTED,
        "A program that writes to an integer input does not compile.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "written-parameters",
        Releases("2.9"),
        "A write to a parameter is lost.",
        (_IMPORT_PROGRAM,),
    ),
    Patch(
        "shared-state",
        SUPPORTED,
        "An entry point does not see what a later one writes to a small buffer.",
        (_IMPORT_PROGRAM,),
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
    Patch(
        "named-devices",
        SUPPORTED,
        "Turbine's `arg_device` takes only flat indices, and ignores any other key.",
        (
            Wrap(f"{_AOT}.compiled_module:ExportTargetDef.__init__", "_iree.devices:by_name"),
            Wrap(f"{_AOT}.exporter:export", "_iree.devices:check_export"),
            Wrap(
                f"{_AOT}.fx_programs:FxProgramsBuilder.export_program",
                "_iree.devices:check_program",
            ),
            Wrap(
                f"{_AOT}.support.ir_utils:attributes_from_argument_device_affinities",
                "_iree.devices:check_numbers",
            ),
        ),
    ),
)
