"""The patches of the layer `specs`, which make one call export on every release."""

from .._patching.changes import Add, Hook, Patch, Read, Redirect, Releases, Wrap
from .shared import AOT, EXPORT, NEW_PROGRAM, SHAPES, SUPPORTED, TRACE, in_export

_DIMS = "torch.export.dynamic_shapes"
_ONNX = "torch.onnx._internal.exporter"
_OLD_ENTRIES = (
    Redirect("torch._export:aot_compile", "_specs.export.entries:read_hints"),
    Redirect(
        "torch._export:capture_pre_autograd_graph",
        "_specs.export.entries:read_hints",
        Releases("2.3", "2.5"),
    ),
)

PATCHES = (
    in_export(
        "spec-structure",
        SUPPORTED,
        "The spec must mirror the arguments down to list versus tuple; a wrong axis is ignored.",
        upstream="https://github.com/pytorch/pytorch/issues/148564",
    ),
    in_export(
        "default-spec",
        Releases("2.5", "2.5"),
        "Without a spec, a node that flattens to a tuple dies with `Node type mismatch`.",
        upstream="https://github.com/nod-ai/amd-shark-ai/issues/683",
    ),
    in_export(
        "named-axes",
        SUPPORTED,
        "A string cannot name a dim, and older releases cannot read the newer hints.",
    ),
    Patch(
        "dim-hints",
        Releases("2.3", "2.5"),
        "`Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC` are missing, or do not mix with named dims.",
        (
            Add(f"{_DIMS}:Dim.AUTO", "_specs.export.hints:AUTO"),
            Add(f"{_DIMS}:Dim.DYNAMIC", "_specs.export.hints:DYNAMIC"),
            Add(f"{_DIMS}:Dim.STATIC", "_specs.export.hints:STATIC"),
            Wrap(f"{SHAPES}:ShapeEnv.produce_guards", "_specs.export.hints:relax"),
            Wrap(
                f"{TRACE}:_process_constraints",
                "_specs.export.hints:skip_fixed_axes",
                Releases("2.3", "2.3"),
            ),
            *_OLD_ENTRIES,
        ),
        upstream="https://github.com/pytorch/pytorch/pull/138490",
    ),
    Patch(
        "hint-bounds",
        Releases("2.5", "2.7"),
        "A hint takes no bounds, as in `Dim.AUTO(max=64)`.",
        (Add(f"{_DIMS}:_DimHint.__call__", "_specs.export.hints:with_bounds"), *_OLD_ENTRIES),
        upstream="https://github.com/pytorch/pytorch/issues/147483",
    ),
    Patch(
        "keyword-bounds",
        Releases("2.4", "2.13"),
        "Keywords out of signature order get each other's bounds, and `**kwargs` are miscounted.",
        (*EXPORT, Wrap(f"{TRACE}:make_constraints", "_specs.export.tracer:order_constraints")),
        upstream="https://github.com/pytorch/pytorch/issues/150022",
    ),
    Patch(
        "unread-inputs",
        Releases("2.3", "2.9"),
        "Strict export silently makes a shard static if `forward` does not read it.",
        (
            *EXPORT,
            Wrap(
                "torch._dynamo.eval_frame:FlattenInputOutputSignature.__init__",
                "_specs.export.tracer:keep_unread_axes",
            ),
        ),
    ),
    in_export(
        "aliased-examples",
        SUPPORTED,
        "One tensor passed as two examples becomes one input: `a - b` exports as `b - b`.",
        upstream="https://github.com/pytorch/pytorch/issues/144683",
    ),
    in_export(
        "tensor-marks",
        Releases("2.5"),
        "Export rewrites dynamo's marks on the caller's tensors, which changes later exports.",
        upstream="https://github.com/pytorch/pytorch/pull/137230",
    ),
    Patch(
        "mutated-containers",
        Releases("2.3", "2.7"),
        "Strict export replays the model's changes on the caller's containers, with fake tensors.",
        (*EXPORT, Wrap(f"{TRACE}:_export_to_torch_ir", "_specs.export.tracer:keep_containers")),
        upstream="https://github.com/pytorch/pytorch/issues/147213",
    ),
    Patch(
        "keyless-nodes",
        SUPPORTED,
        "A node registered without `flatten_with_keys_fn` can be neither exported nor passed.",
        (*EXPORT, NEW_PROGRAM),
    ),
    Patch(
        "flatten-specs",
        Releases("2.3", "2.6"),
        "A program cannot take a registered node, a dataclass or an `OrderedDict`.",
        (NEW_PROGRAM,),
        upstream="https://github.com/pytorch/pytorch/pull/118505",
    ),
    Patch(
        "node-attributes",
        Releases("2.4", "2.7"),
        "Non-strict export rebuilds the nodes among a module's attributes with `None` for tensors.",
        (
            Wrap(
                "torch._functorch.aot_autograd:_detect_attribute_assignment",
                "_specs.export.attributes:watch",
            ),
        ),
    ),
    in_export(
        "compiled-module",
        Releases("2.3", "2.10"),
        "Non-strict export cannot trace the result of `torch.compile`.",
        upstream="https://github.com/pytorch/pytorch/issues/150926",
    ),
    in_export(
        "partial-forward",
        SUPPORTED,
        "A `forward` that is a partial, as diffusers and accelerate install it, fails to export.",
    ),
    in_export(
        "module-paths",
        Releases("2.3", "2.9"),
        "After strict export of a `Sequential`, `unflatten` cannot read the paths of its modules.",
        upstream="https://github.com/pytorch/pytorch/issues/130931",
    ),
    Patch(
        "unknown-results",
        SUPPORTED,
        "A result of an unregistered class fails without its path, or with a bare assertion.",
        (
            *EXPORT,
            Hook(
                "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
                "_specs.export.results:note_outermost",
            ),
            Hook(
                "torch._dynamo.symbolic_convert:InliningInstructionTranslator.run",
                "_specs.export.results:note_inlined",
            ),
            Read("torch._dynamo.variables:BaseListVariable"),
            Read("torch._dynamo.variables:ConstDictVariable"),
            Read("torch._dynamo.variables:UserDefinedObjectVariable"),
        ),
    ),
    Patch(
        "leaked-tracing",
        SUPPORTED,
        "An export leaves fake tensors in the model, or a hook that makes it fail in eager.",
        EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/155114",
    ),
    Patch(
        "threads",
        SUPPORTED,
        "Tracing keeps its state in globals, so concurrent exports corrupt each other.",
        EXPORT,
    ),
    Patch(
        "early-training",
        Releases("2.3", "2.4"),
        "`export_for_training` does not exist yet.",
        (Add("torch.export:export_for_training", "_specs.export.entries:export_for_training"),),
        upstream="https://github.com/pytorch/pytorch/pull/134677",
    ),
    Patch(
        "late-training",
        Releases("2.11"),
        "`export_for_training` has been removed.",
        (Add("torch.export:export_for_training", "_specs.export.entries:export_for_training"),),
        upstream="https://github.com/pytorch/pytorch/pull/171714",
    ),
    Patch(
        "compound-sizes",
        Releases("2.3", "2.6"),
        "If one size is the sum of two others, torch's check fails or freezes the sum.",
        (
            Wrap(
                "torch._export.utils:_check_input_constraints_for_graph",
                "_specs.programs.torch_checks:skip_compound_sizes",
            ),
        ),
    ),
    Patch(
        "guard-paths",
        Releases("2.9"),
        "A guard names an input by a path that is never resolved: `name 'L' is not defined`.",
        EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/172903",
    ),
    Patch(
        "guard-fields",
        Releases("2.9"),
        "The guards are a `SyntaxError` if one field's name begins another's: `k` and `k_scale`.",
        (
            Wrap(
                "torch.export._unlift:_convert_guards_code_to_fn",
                "_specs.programs.torch_checks:delimit_fields",
            ),
        ),
    ),
    Patch(
        "onnx-refusals",
        Releases("2.5"),
        "The ONNX exporter buries a refusal, or falls back to a static model.",
        (
            Wrap(
                f"{_ONNX}._capture_strategies:CaptureStrategy.__call__",
                "_specs.adapters.onnx:raise_refusal",
            ),
        ),
        upstream="https://github.com/pytorch/pytorch/pull/148627",
    ),
    Patch(
        "onnx-axis-names",
        Releases("2.7"),
        "The ONNX exporter names axes in the order of the spec, not in that of the inputs.",
        (
            Wrap(f"{_ONNX}._compat:export_compat", "_specs.adapters.onnx:spell_out_spec"),
            Read(f"{_ONNX}._compat:_get_torch_export_args"),
        ),
        upstream="https://github.com/pytorch/pytorch/pull/146321",
    ),
    Patch(
        "named-devices",
        SUPPORTED,
        "Turbine's `arg_device` takes only flat indices, and ignores any other key.",
        (
            Wrap(
                f"{AOT}.compiled_module:ExportTargetDef.__init__", "_specs.adapters.turbine:by_name"
            ),
            Wrap(f"{AOT}.exporter:export", "_specs.adapters.turbine:check_export"),
            Wrap(
                f"{AOT}.fx_programs:FxProgramsBuilder.export_program",
                "_specs.adapters.turbine:check_program",
            ),
            Wrap(
                f"{AOT}.support.ir_utils:attributes_from_argument_device_affinities",
                "_specs.adapters.turbine:check_numbers",
            ),
        ),
    ),
    Patch(
        "mlir-isinstance",
        SUPPORTED,
        "Turbine calls the `isinstance` of MLIR's classes, which IREE has removed.",
        (
            Add("iree.compiler.ir:Type.isinstance", "_specs.adapters.mlir:is_instance"),
            Add("iree.compiler.ir:Value.isinstance", "_specs.adapters.mlir:is_instance"),
        ),
        iree=Releases("3.11"),
        upstream="https://github.com/iree-org/iree-turbine/issues/1267",
    ),
    Patch(
        "importer-dtype",
        Releases("2.3", "2.6"),
        "IREE's importer reads `torch.float8_e8m0fnu`, so turbine cannot be imported.",
        (Wrap("torch:__getattr__", "_specs.adapters.mlir:lend_dtype"),),
        iree=Releases("3.12"),
    ),
    Patch(
        "mlir-exit",
        SUPPORTED,
        "Python hangs or crashes on exit, once turbine has exported a model with weights.",
        (
            Wrap(
                f"{AOT}.support.ir_utils:ModuleBuilder.__init__",
                "_specs.adapters.mlir:note_context",
            ),
        ),
        upstream="https://github.com/iree-org/iree/issues/21157",
        iree=Releases("3.3", "3.6"),
    ),
)

READS = (
    Read("torch._subclasses.fake_tensor:is_fake"),
    Read("torch._subclasses.fake_tensor:unset_fake_temporarily"),
    Read("torch.utils._pytree:_get_node_type"),
    Read("torch.export.dynamic_shapes:_DimHint", releases=Releases("2.5")),
    Read("torch.export.dynamic_shapes:_Dim", releases=Releases("2.3", "2.7")),
    Read("torch.export.exported_program:ExportedProgram._check_input_constraints"),
    Read("torch.fx._pytree:register_pytree_flatten_spec"),
    Read("torch._dynamo.source:AttrSource"),
    Read("torch._dynamo.source:GetItemSource"),
    Read("torch._dynamo.source:LocalSource"),
    Read("torch.export._unlift:_force_ep_signature_match", releases=Releases("2.10")),
    Read("torch.export._unlift:_force_gm_signature_match", releases=Releases("2.10")),
    Read("torch.export.exported_program:_convert_guards_to_code", releases=Releases("2.9")),
    Read("torch.nn.modules.module:_global_buffer_registration_hooks"),
    Read("torch.utils._sympy.value_ranges:ValueRanges"),
    Read("torch.fx.experimental.symbolic_shapes:ShapeEnv._set_replacement"),
)
