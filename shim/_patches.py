"""The table of patches. Gating, `status`, the manual and the tests all read it.

A row names the changes that its mend needs. Rows may share a change, such as the one wrapper of
export, whose steps then ask `mends`. No target has two mends, so the order of rows is free.
"""

from __future__ import annotations

from ._hook.changes import Add, Hook, HookInPlace, Patch, Redirect, Releases, Wrap
from ._hook.patcher import Patcher

VERSION = "0.2.0"  # the shim's own
SUPPORTED = Releases("2.3")
NEWEST_TESTED = "2.16"  # `python -m matrix` raises it when a newer release passes

NOTES = {
    Releases("2.3", "2.7"): "export is strict by default here and not from 2.8: pass `strict`",
    Releases("2.8"): "export is not strict by default here and was up to 2.7: pass `strict`",
}

_TRACE = "torch.export._trace"
_PROGRAM = "torch.export.exported_program:ExportedProgram"
_DIMS = "torch.export.dynamic_shapes"
_SERDE = "torch._export.serde.serialize"
_PACKAGE = "torch.export.pt2_archive._package"
_WRITER = f"{_SERDE}:GraphModuleSerializer"
_READER = f"{_SERDE}:GraphModuleDeserializer"
_SHAPES = "torch.fx.experimental.symbolic_shapes"
_PROXY = "torch.fx.experimental.proxy_tensor"
_AOT = "iree.turbine.aot"
_ONNX = "torch.onnx._internal.exporter"
_C10D = "torch.distributed.distributed_c10d"
_COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "reduce_scatter",
    "reduce_scatter_tensor",
)

_EXPORT = (
    Wrap(f"{_TRACE}:_export", "_export.pipeline:export"),
    Wrap(f"{_TRACE}:_export_for_training", "_export.pipeline:export", Releases("2.5", "2.10")),
)
_DECOMPOSE = Wrap(f"{_PROGRAM}.run_decompositions", "_export.decomposing:decompose")
_NEW_PROGRAM = Wrap(f"{_PROGRAM}.__init__", "_program.registry:complete_first")
_MODULE = Wrap(f"{_PROGRAM}.module", "_program.modules:module")
_UNFLATTEN = Wrap("torch.export.unflatten:UnflattenedModule.__init__", "_program.modules:unflatten")
_SAVE = Redirect("torch.export:save", "_files.archive:save")
_LOAD = Redirect("torch.export:load", "_files.archive:load")
_READ_GRAPH = Wrap(f"{_READER}.deserialize", "_files.graphs:read")
_OLD_ENTRIES = (
    Redirect("torch._export:aot_compile", "_export.entries:read_hints"),
    Redirect(
        "torch._export:capture_pre_autograd_graph",
        "_export.entries:read_hints",
        Releases("2.3", "2.5"),
    ),
)
_IMPORT_PROGRAM = Wrap(
    f"{_AOT}.support.procedural.exported_program:import_exported_program",
    "_backends.lowering:import_program",
)
_CREATE_GLOBAL = Wrap(
    f"{_AOT}.support.ir_utils:ModuleBuilder.create_tensor_global", "_backends.weights:create_global"
)

PATCHES = (
    # Export.
    Patch(
        "spec-structure",
        SUPPORTED,
        "The spec must mirror the arguments down to list versus tuple; a wrong axis is ignored.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/148564",
    ),
    Patch(
        "default-spec",
        Releases("2.5", "2.5"),
        "Without a spec, a node that flattens to a tuple dies with `Node type mismatch`.",
        _EXPORT,
        upstream="https://github.com/nod-ai/amd-shark-ai/issues/683",
    ),
    Patch(
        "named-axes",
        SUPPORTED,
        "A string cannot name a dim, and older releases cannot read the newer hints.",
        _EXPORT,
    ),
    Patch(
        "dim-hints",
        Releases("2.3", "2.5"),
        "`Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC` are missing, or do not mix with named dims.",
        (
            Add(f"{_DIMS}:Dim.AUTO", "_export.hints:AUTO"),
            Add(f"{_DIMS}:Dim.DYNAMIC", "_export.hints:DYNAMIC"),
            Add(f"{_DIMS}:Dim.STATIC", "_export.hints:STATIC"),
            Wrap(f"{_SHAPES}:ShapeEnv.produce_guards", "_export.hints:relax"),
            Wrap(
                f"{_TRACE}:_process_constraints",
                "_export.hints:skip_fixed_axes",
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
        (Add(f"{_DIMS}:_DimHint.__call__", "_export.hints:with_bounds"), *_OLD_ENTRIES),
        upstream="https://github.com/pytorch/pytorch/issues/147483",
    ),
    Patch(
        "small-examples",
        SUPPORTED,
        "An axis whose example has size 0 or 1 cannot be dynamic.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/133653",
    ),
    Patch(
        "keyword-bounds",
        Releases("2.4", "2.13"),
        "Keywords out of signature order get each other's bounds, and `**kwargs` are miscounted.",
        (*_EXPORT, Wrap(f"{_TRACE}:make_constraints", "_export.tracer:order_constraints")),
        upstream="https://github.com/pytorch/pytorch/issues/150022",
    ),
    Patch(
        "unread-inputs",
        Releases("2.3", "2.9"),
        "Strict export silently makes a shard static if `forward` does not read it.",
        (
            *_EXPORT,
            Wrap(
                "torch._dynamo.eval_frame:FlattenInputOutputSignature.__init__",
                "_export.tracer:keep_unread_axes",
            ),
        ),
    ),
    Patch(
        "aliased-examples",
        SUPPORTED,
        "One tensor passed as two examples becomes one input: `a - b` exports as `b - b`.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/144683",
    ),
    Patch(
        "tensor-marks",
        Releases("2.5"),
        "Export rewrites dynamo's marks on the caller's tensors, which changes later exports.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/pull/137230",
    ),
    Patch(
        "mutated-containers",
        Releases("2.3", "2.7"),
        "Strict export replays the model's changes on the caller's containers, with fake tensors.",
        (*_EXPORT, Wrap(f"{_TRACE}:_export_to_torch_ir", "_export.tracer:keep_containers")),
        upstream="https://github.com/pytorch/pytorch/issues/147213",
    ),
    Patch(
        "keyless-nodes",
        SUPPORTED,
        "A node registered without `flatten_with_keys_fn` can be neither exported nor passed.",
        (*_EXPORT, _NEW_PROGRAM),
    ),
    Patch(
        "node-attributes",
        Releases("2.4", "2.7"),
        "Non-strict export rebuilds the nodes among a module's attributes with `None` for tensors.",
        (
            Wrap(
                "torch._functorch.aot_autograd:_detect_attribute_assignment",
                "_export.attributes:watch",
            ),
        ),
    ),
    Patch(
        "compiled-module",
        Releases("2.3", "2.10"),
        "Non-strict export cannot trace the result of `torch.compile`.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/150926",
    ),
    Patch(
        "module-paths",
        Releases("2.3", "2.9"),
        "After strict export of a `Sequential`, `unflatten` cannot read the paths of its modules.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/130931",
    ),
    Patch(
        "unknown-results",
        SUPPORTED,
        "A result of an unregistered class fails without its path, or with a bare assertion.",
        (
            *_EXPORT,
            Hook(
                "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
                "_export.results:note_outermost",
            ),
            Hook(
                "torch._dynamo.symbolic_convert:InliningInstructionTranslator.run",
                "_export.results:note_inlined",
            ),
        ),
    ),
    Patch(
        "leaked-tracing",
        SUPPORTED,
        "An export leaves fake tensors in the model, or a hook that makes it fail in eager.",
        (*_EXPORT, _DECOMPOSE),
        upstream="https://github.com/pytorch/pytorch/issues/155114",
    ),
    Patch(
        "threads",
        SUPPORTED,
        "Tracing keeps its state in globals, so concurrent exports corrupt each other.",
        (*_EXPORT, _DECOMPOSE),
    ),
    Patch(
        "early-training",
        Releases("2.3", "2.4"),
        "`export_for_training` does not exist yet.",
        (Add("torch.export:export_for_training", "_export.entries:export_for_training"),),
        upstream="https://github.com/pytorch/pytorch/pull/134677",
    ),
    Patch(
        "late-training",
        Releases("2.11"),
        "`export_for_training` has been removed.",
        (Add("torch.export:export_for_training", "_export.entries:export_for_training"),),
        upstream="https://github.com/pytorch/pytorch/pull/171714",
    ),
    Patch(
        "tensor-parallel",
        SUPPORTED,
        "A module from `parallelize_module` cannot be exported.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/147172",
    ),
    Patch(
        "short-axes",
        Releases("2.9"),
        "DTensor's search for a strategy rules out each size that is smaller than the mesh.",
        (
            Hook(
                "torch.distributed.tensor._ops.utils:is_tensor_shardable",
                "_sizes.hooks:keep_records",
            ),
        ),
    ),
    Patch(
        "plain-collectives",
        Releases("2.5"),
        "Without dynamo, `dist.broadcast` cannot be traced, nor up to 2.6 any plain collective.",
        (
            *(
                HookInPlace(f"{_C10D}:{name}", f"_parallel.collectives:{name}")
                for name in _COLLECTIVES
            ),
            HookInPlace(
                f"{_C10D}:all_gather_single",
                "_parallel.collectives:all_gather_into_tensor",
                Releases("2.13"),
            ),
            HookInPlace(
                f"{_C10D}:reduce_scatter_single",
                "_parallel.collectives:reduce_scatter_tensor",
                Releases("2.13"),
            ),
        ),
    ),
    Patch(
        "rank-record",
        SUPPORTED,
        "A program with a collective runs on any rank, with wrong numbers.",
        _EXPORT,
    ),
    Patch(
        "data-parallel",
        SUPPORTED,
        "`DistributedDataParallel` fails without a way out, and `fully_shard` breaks the model.",
        _EXPORT,
    ),
    # Calling a program.
    Patch(
        "parameter-names",
        SUPPORTED,
        "A program forgets its model's signature, which a later call or export needs.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/171964",
    ),
    Patch(
        "model-lines",
        SUPPORTED,
        "Non-strict export keeps an operator's line only if it is in a function called `forward`.",
        (*_EXPORT, Hook(f"{_PROXY}:PythonKeyTracer.create_node", "_sizes.lines:note_line")),
    ),
    Patch(
        "size-contract",
        SUPPORTED,
        "A program runs at sizes where it is wrong, and refuses sizes where it is right.",
        (*_EXPORT, _DECOMPOSE, _MODULE, _UNFLATTEN),
        requires=("size-answers", "operator-answers", "layout-answers", "tracer-answers"),
        probe="_export.probe:probe",
        if_applied="the size contract checks sizes, in place of torch's own guards",
        if_skipped="torch's own guards stay on",
        upstream="https://github.com/pytorch/pytorch/issues/181097",
    ),
    Patch(
        "size-answers",
        SUPPORTED,
        "Torch's guards lack each answer about a size that followed from what it knew already.",
        (
            Hook(f"{_SHAPES}:ShapeEnv.evaluate_expr", "_sizes.hooks:evaluate"),
            Hook(f"{_SHAPES}:ShapeEnv._maybe_evaluate_static", "_sizes.hooks:evaluate_statically"),
            Hook(
                f"{_SHAPES}:ShapeEnv.defer_runtime_assert",
                "_sizes.hooks:evaluate",
                Releases("2.3", "2.7"),
            ),
            Hook(
                f"{_SHAPES}:ShapeEnv.guard_or_defer_runtime_assert",
                "_sizes.hooks:evaluate",
                Releases("2.8"),
            ),
            Hook(f"{_SHAPES}:_guard_or", "_sizes.hooks:guess", Releases("2.8")),
        ),
    ),
    Patch(
        "operator-answers",
        SUPPORTED,
        "Torch's guards do not tell an operator's question from the model's.",
        (
            Hook("torch._subclasses.fake_tensor:FakeTensorMode.dispatch", "_sizes.hooks:dispatch"),
            Hook(f"{_PROXY}:proxy_call", "_sizes.hooks:record_operator"),
            Hook("torch._dynamo.utils:run_node", "_sizes.hooks:run_dynamo_node"),
            Hook("torch.fx.graph:Graph.erase_node", "_sizes.hooks:erase_node"),
        ),
    ),
    Patch(
        "layout-answers",
        SUPPORTED,
        "Nor do they tell whether a layout decided anything but a view or a copy.",
        (
            Hook(
                f"{_PROXY}:dispatch_trace", "_sizes.hooks:add_function_mode", Releases("2.3", "2.3")
            ),
            Hook(
                f"{_PROXY}:TorchFunctionMetadataMode.__torch_function__",
                "_sizes.hooks:call_function",
                Releases("2.4"),
            ),
            Hook(
                "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__",
                "_sizes.hooks:functionalize",
            ),
            Hook(
                "torch._dynamo.variables.tensor:TensorVariable.call_method",
                "_sizes.hooks:interpret_method",
            ),
            Hook(
                f"{_SHAPES}:_find_user_code_frame", "_sizes.hooks:find_user_frame", Releases("2.5")
            ),
        ),
    ),
    Patch(
        "tracer-answers",
        SUPPORTED,
        "Nor do they tell what the tracer asked for its own records.",
        (
            *(
                Hook(target, "_sizes.hooks:keep_records")
                for target in (
                    f"{_PROXY}:track_tensor_tree",
                    "torch.fx.passes.shape_prop:_extract_tensor_metadata",
                    "torch._subclasses.functional_tensor:FunctionalTensor.__new__",
                    "torch.utils._python_dispatch:_correct_storage_aliasing",
                    f"{_SHAPES}:ShapeEnv.produce_guards",
                    f"{_TRACE}:make_constraints",
                )
            ),
            Hook(
                "torch._functorch.aot_autograd:run_functionalized_fw_and_collect_metadata",
                "_sizes.hooks:make_dry_run",
            ),
            Hook(
                f"{_SHAPES}:ShapeEnv.produce_guards_verbose",
                "_sizes.hooks:keep_records",
                Releases("2.6"),
            ),
            Hook("torch.nn.utils.stateless:_functional_call", "_sizes.hooks:call_module"),
        ),
    ),
    Patch(
        "empty-examples",
        SUPPORTED,
        "`n > 0` folds away unseen, so a program may be wrong on the empty example that it had.",
        tuple(
            Hook(f"torch:SymInt.__{name}__", f"_sizes.hooks:compare_{name}")
            for name in ("eq", "ne", "lt", "le", "gt", "ge")
        ),
        requires=("size-answers", "operator-answers", "layout-answers", "tracer-answers"),
    ),
    Patch(
        "module-calls",
        SUPPORTED,
        "`module()` refuses a list for a tuple, and a copy of it drops surplus elements.",
        (_MODULE,),
        upstream="https://github.com/pytorch/pytorch/pull/109679",
    ),
    Patch(
        "unflattened-calls",
        SUPPORTED,
        "`unflatten` refuses a list for a tuple, and dict keys in another order.",
        (_UNFLATTEN,),
    ),
    Patch(
        "adapter-signature",
        SUPPORTED,
        "`FlatArgsAdapter.adapt` is called with other arguments from release to release.",
        (_UNFLATTEN,),
    ),
    Patch(
        "unflatten-meta",
        Releases("2.7", "2.15"),
        "Once a program has been unflattened, its `module()` cannot be deep-copied.",
        (_UNFLATTEN,),
    ),
    Patch(
        "flatten-specs",
        Releases("2.3", "2.6"),
        "A program cannot take a registered node, a dataclass or an `OrderedDict`.",
        (_NEW_PROGRAM,),
        upstream="https://github.com/pytorch/pytorch/pull/118505",
    ),
    # Torch's own size checks, which a program without a record keeps.
    Patch(
        "compound-sizes",
        Releases("2.3", "2.6"),
        "If one size is the sum of two others, torch's check fails or freezes the sum.",
        (
            Wrap(
                "torch._export.utils:_check_input_constraints_for_graph",
                "_program.torch_checks:skip_compound_sizes",
            ),
        ),
    ),
    Patch(
        "guard-paths",
        Releases("2.9"),
        "A guard names an input by a path that is never resolved: `name 'L' is not defined`.",
        _EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/172903",
    ),
    Patch(
        "guard-fields",
        Releases("2.9"),
        "The guards are a `SyntaxError` if one field's name begins another's: `k` and `k_scale`.",
        (
            Wrap(
                "torch.export._unlift:_convert_guards_code_to_fn",
                "_program.torch_checks:delimit_fields",
            ),
        ),
    ),
    # Files.
    Patch(
        "saved-record",
        SUPPORTED,
        "A file holds neither the model's signature nor what its sizes must meet.",
        (_SAVE, _LOAD),
    ),
    Patch(
        "packaged-record",
        Releases("2.8"),
        "Nor does a package of several programs.",
        (
            Redirect(f"{_PACKAGE}:package_pt2", "_files.archive:package"),
            Redirect(f"{_PACKAGE}:load_pt2", "_files.archive:load_package"),
        ),
    ),
    Patch(
        "saved-views",
        Releases("2.9"),
        "A weight that is a conjugated or negated view loads with other values.",
        (_SAVE,),
    ),
    Patch(
        "loaded-weights",
        SUPPORTED,
        "Tied weights load as two, and a frozen one may load as trainable.",
        (_SAVE, _LOAD),
    ),
    Patch(
        "frozen-parameters",
        Releases("2.9", "2.9"),
        "Every parameter is loaded as trainable, which fails for one of integers.",
        (
            Wrap(f"{_PACKAGE}:_load_payload_config", "_files.weights:read_as_tensors"),
            Wrap(f"{_PACKAGE}:_load_state_dict", "_files.weights:make_parameters"),
        ),
        upstream="https://github.com/pytorch/pytorch/pull/164290",
    ),
    Patch(
        "saved-names",
        SUPPORTED,
        "A module with a comma in its name is saved, and does not load.",
        (
            Wrap(f"{_WRITER}.serialize_metadata", "_files.graphs:write_module_stack"),
            Wrap(f"{_READER}.deserialize_metadata", "_files.graphs:read_module_stack"),
        ),
        upstream="https://github.com/pytorch/pytorch/issues/126063",
    ),
    Patch(
        "unheld-programs",
        SUPPORTED,
        "What a file cannot hold fails without its name, or is saved and does not load.",
        (_SAVE,),
        upstream="https://github.com/pytorch/pytorch/issues/131654",
    ),
    Patch(
        "damaged-files",
        Releases("2.8"),
        "A file with a flipped bit loads, since torch reads no checksum.",
        (_LOAD,),
        upstream="https://github.com/pytorch/pytorch/issues/126952",
    ),
    Patch(
        "other-files",
        SUPPORTED,
        "A checkpoint, or a file from before 2.3, fails without saying what it is.",
        (_LOAD,),
        upstream="https://github.com/pytorch/pytorch/pull/156361",
    ),
    Patch(
        "saved-types",
        SUPPORTED,
        "`save` refuses a class with no serialised name, and turns tuples in a context to lists.",
        (
            Wrap(f"{_WRITER}.serialize_module_call_signature", "_files.structures:write"),
            Wrap(f"{_READER}.deserialize_module_call_signature", "_files.structures:read"),
            _READ_GRAPH,
        ),
        upstream="https://github.com/pytorch/pytorch/issues/109460",
    ),
    Patch(
        "saved-arithmetic",
        SUPPORTED,
        "`save` refuses arithmetic on sizes that export takes, such as `-n` and `math.ceil`.",
        (
            _SAVE,
            Wrap(
                f"{_READER}.deserialize_graph",
                "_files.graphs:know_functions",
                Releases("2.4", "2.4"),
            ),
        ),
        upstream="https://github.com/pytorch/pytorch/issues/136113",
    ),
    Patch(
        "saved-nan",
        Releases("2.7", "2.8"),
        "`save` refuses a program that has a NaN among its numbers.",
        (Wrap(f"{_SERDE}:_dataclass_to_dict", "_files.arithmetic:write_nan"),),
        upstream="https://github.com/pytorch/pytorch/pull/155359",
    ),
    Patch(
        "whole-files",
        SUPPORTED,
        "A `save` that fails may already have destroyed the file that it was to replace.",
        (_SAVE,),
    ),
    Patch(
        "older-files",
        Releases("2.4"),
        "A file from 2.3, 2.4 or 2.5 loads on no later release, nor one from 2.6 with `cond`.",
        (_LOAD,),
        upstream="https://github.com/chaidiscovery/chai-lab/issues/132",
    ),
    Patch(
        "newer-files",
        SUPPORTED,
        "A file from a later release fails without naming either release.",
        (_LOAD,),
    ),
    Patch(
        "loaded-blocks",
        Releases("2.3", "2.6"),
        "A new process cannot load a program with a loop, or with a `no_grad` or `autocast` block.",
        (_LOAD,),
    ),
    Patch(
        "slow-loading",
        SUPPORTED,
        "`load` parses the same sizes and resolves the same type hints for each node.",
        (
            _LOAD,
            Hook("typing:get_type_hints", "_files.parsing:type_hints"),
            Wrap(f"{_READER}._parse_sym_expr", "_files.parsing:size_expression", Releases("2.6")),
        ),
    ),
    Patch(
        "loaded-loops",
        Releases("2.3", "2.6"),
        "A loaded `while_loop` is given lists, and takes only tuples.",
        (_READ_GRAPH,),
        upstream="https://github.com/pytorch/pytorch/issues/145785",
    ),
    Patch(
        "loaded-derived-dims",
        Releases("2.7"),
        "A loaded program with a derived dim cannot be decomposed.",
        (_READ_GRAPH,),
    ),
    Patch(
        "loaded-classes",
        Releases("2.10"),
        "For an input of a user's class, `load` logs tracebacks and unpickles without restriction.",
        (_READ_GRAPH,),
    ),
    Patch(
        "load-warning",
        Releases("2.10", "2.14"),
        "The warning of that fallback is malformed, which fails under pytest.",
        (Wrap(f"{_SERDE}:deserialize_torch_artifact", "_files.graphs:complete_warning"),),
        upstream="https://github.com/pytorch/pytorch/pull/189679",
    ),
    # Backends.
    Patch(
        "mlir-isinstance",
        SUPPORTED,
        "Turbine calls the `isinstance` of MLIR's classes, which IREE has removed.",
        (
            Add("iree.compiler.ir:Type.isinstance", "_backends.bindings:is_instance"),
            Add("iree.compiler.ir:Value.isinstance", "_backends.bindings:is_instance"),
        ),
        iree=Releases("3.11"),
        upstream="https://github.com/iree-org/iree-turbine/issues/1267",
    ),
    Patch(
        "importer-dtype",
        Releases("2.3", "2.6"),
        "IREE's importer reads `torch.float8_e8m0fnu`, so turbine cannot be imported.",
        (Wrap("torch:__getattr__", "_backends.bindings:lend_dtype"),),
        iree=Releases("3.12"),
    ),
    Patch(
        "mlir-exit",
        SUPPORTED,
        "Python hangs or crashes on exit, once turbine has exported a model with weights.",
        (
            Wrap(
                f"{_AOT}.support.ir_utils:ModuleBuilder.__init__", "_backends.bindings:note_context"
            ),
        ),
        upstream="https://github.com/iree-org/iree/issues/21157",
        iree=Releases("3.3", "3.6"),
    ),
    Patch(
        "iree-operators",
        SUPPORTED,
        "Composite operators that IREE cannot take reach it whole.",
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
                "_backends.operators:with_splits_as_slices",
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
        "So do `linear` and some other products.",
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
        "Turbine takes a large weight in bfloat16 only if it is external.",
        (_CREATE_GLOBAL,),
        upstream="https://github.com/iree-org/iree-turbine/issues/1127",
    ),
    Patch(
        "named-devices",
        SUPPORTED,
        "Turbine's `arg_device` takes only flat indices, and ignores any other key.",
        (
            Wrap(f"{_AOT}.compiled_module:ExportTargetDef.__init__", "_backends.devices:by_name"),
            Wrap(f"{_AOT}.exporter:export", "_backends.devices:check_export"),
            Wrap(
                f"{_AOT}.fx_programs:FxProgramsBuilder.export_program",
                "_backends.devices:check_program",
            ),
            Wrap(
                f"{_AOT}.support.ir_utils:attributes_from_argument_device_affinities",
                "_backends.devices:check_numbers",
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
                "_backends.onnx:raise_refusal",
            ),
        ),
        upstream="https://github.com/pytorch/pytorch/pull/148627",
    ),
    Patch(
        "onnx-axis-names",
        Releases("2.7"),
        "The ONNX exporter names axes in the order of the spec, not in that of the inputs.",
        (Wrap(f"{_ONNX}._compat:export_compat", "_backends.onnx:spell_out_spec"),),
        upstream="https://github.com/pytorch/pytorch/pull/146321",
    ),
    Patch(
        "inductor-calls",
        Releases("2.6"),
        "A package from AOTInductor swaps the entries of a dict that is passed in another order.",
        (
            Wrap(
                "torch._inductor.package.package:AOTICompiledModel.__call__",
                "_backends.inductor:call",
                Releases("2.6", "2.7"),
            ),
            Wrap(
                "torch.export.pt2_archive._package:AOTICompiledModel.__call__",
                "_backends.inductor:call",
                Releases("2.8"),
            ),
        ),
    ),
    Patch(
        "inductor-types",
        Releases("2.6"),
        "AOTInductor refuses a class with no serialised name.",
        (
            Wrap(
                "torch._inductor.compile_fx:_aoti_flatten_inputs", "_backends.inductor:write_specs"
            ),
        ),
        upstream="https://github.com/pytorch/pytorch/issues/197104",
    ),
)

patcher = Patcher(PATCHES, SUPPORTED, __name__.rpartition(".")[0], NEWEST_TESTED)
mends = patcher.mends
