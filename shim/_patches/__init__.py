"""The table of patches. Gating, `status`, the manual and the tests all read it.

Release numbers stand here and nowhere else in the package. Each mend lives in the module that
its record names, which is imported only when the patch is applied.
"""

from __future__ import annotations

from .._patching.record import Add, Patch, Releases, Wrap

SUPPORTED = Releases("2.3")
NEWEST_TESTED = "2.16"  # `python -m matrix` raises it when a newer release passes

_TRACE = "torch.export._trace"
_PROGRAM = "torch.export.exported_program:ExportedProgram"
_UNFLATTENED = "torch.export.unflatten:UnflattenedModule"
_DIMS = "torch.export.dynamic_shapes"
_SERDE = "torch._export.serde.serialize"
_WRITER = f"{_SERDE}:GraphModuleSerializer"
_READER = f"{_SERDE}:GraphModuleDeserializer"
_AOT = "iree.turbine.aot"
_ONNX = "torch.onnx._internal.exporter"


def _around_export(mend: str) -> tuple[Wrap, ...]:
    """Every way to export ends in one of these. One calls the other, so a mend may run twice."""
    return (
        Wrap(f"{_TRACE}:_export", mend),
        Wrap(f"{_TRACE}:_export_for_training", mend, Releases("2.5", "2.10")),
    )


# A later patch wraps an earlier one, so a call of `export` passes through these from the bottom up.
PATCHES = (
    Patch(
        "compiled-module",
        Releases("2.3", "2.10"),
        "Non-strict export cannot trace the result of `torch.compile`.",
        _around_export("compiled:bypass_compiler"),
    ),
    Patch(
        "keyword-bounds",
        Releases("2.4", "2.13"),
        "Keywords out of signature order get each other's bounds, and `**kwargs` are miscounted.",
        (*_around_export("bounds:note_call"), Wrap(f"{_TRACE}:make_constraints", "bounds:reorder")),
    ),
    Patch(
        "unread-inputs",
        Releases("2.3", "2.9"),
        "Strict export silently makes a shard static if `forward` does not read it.",
        (
            *_around_export("unread:note_axes"),
            Wrap(
                "torch._dynamo.eval_frame:FlattenInputOutputSignature.__init__", "unread:add_axes"
            ),
        ),
    ),
    Patch(
        "guard-paths",
        Releases("2.9"),
        "A guard names an input by a path that is never resolved: `name 'L' is not defined`.",
        _around_export("guards:rename_inputs"),
        upstream="https://github.com/pytorch/pytorch/issues/172903",
    ),
    Patch(
        "guard-fields",
        Releases("2.9"),
        "`module()` is a `SyntaxError` if one field's name begins another's, as `k` and `k_scale`.",
        (Wrap("torch.export._unlift:_convert_guards_code_to_fn", "guards:delimit_fields"),),
    ),
    Patch(
        "default-spec",
        Releases("2.5", "2.5"),
        "Without a spec, a node that flattens to a tuple dies with `Node type mismatch`.",
        _around_export("spec:fill_in_default"),
        upstream="https://github.com/nod-ai/amd-shark-ai/issues/683",
    ),
    Patch(
        "named-axes",
        SUPPORTED,
        "A string cannot name a dim, and older releases cannot read the newer hints.",
        _around_export("axes:translate"),
    ),
    Patch(
        "tensor-marks",
        Releases("2.5"),
        "Export rewrites dynamo's marks on the caller's tensors, which changes later exports.",
        _around_export("examples:keep_marks"),
    ),
    Patch(
        "aliased-examples",
        SUPPORTED,
        "One tensor passed as two examples becomes one input: `a - b` exports as `b - b`.",
        _around_export("examples:separate"),
        upstream="https://github.com/pytorch/pytorch/issues/144683",
    ),
    Patch(
        "parameter-names",
        SUPPORTED,
        "A program forgets the order of the model's parameters, which binding a later call needs.",
        _around_export("calls:record_signature"),
    ),
    Patch(
        "spec-structure",
        SUPPORTED,
        "The spec must mirror the arguments down to list versus tuple; a wrong axis is ignored.",
        _around_export("spec:normalize_spec"),
    ),
    Patch(
        "keyless-nodes",
        SUPPORTED,
        "A node registered without `flatten_with_keys_fn` can be neither exported nor passed.",
        (*_around_export("registry:add_keys"), Wrap(f"{_PROGRAM}.__init__", "registry:add_keys")),
    ),
    Patch(
        "threads",
        SUPPORTED,
        "Tracing keeps its state in globals, so concurrent exports corrupt each other.",
        (
            *_around_export("threads:one_at_a_time"),
            Wrap(f"{_PROGRAM}.run_decompositions", "threads:one_at_a_time"),
        ),
    ),
    Patch(
        "mutated-containers",
        Releases("2.3", "2.7"),
        "Strict export replays the model's changes on the caller's containers, with fake tensors.",
        (Wrap(f"{_TRACE}:_export_to_torch_ir", "examples:keep_containers"),),
    ),
    Patch(
        "node-attributes",
        Releases("2.4", "2.7"),
        "Non-strict export rebuilds the nodes among a module's attributes with `None` for tensors.",
        (Wrap("torch._functorch.aot_autograd:_detect_attribute_assignment", "attributes:watch"),),
    ),
    Patch(
        "dim-hints",
        Releases("2.3", "2.5"),
        "`Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC` are missing, or do not mix with named dims.",
        (
            Add(f"{_DIMS}:Dim.AUTO", "hints:AUTO"),
            Add(f"{_DIMS}:Dim.DYNAMIC", "hints:DYNAMIC"),
            Add(f"{_DIMS}:Dim.STATIC", "hints:STATIC"),
            Wrap("torch.fx.experimental.symbolic_shapes:ShapeEnv.produce_guards", "hints:relax"),
            Wrap(f"{_TRACE}:_process_constraints", "hints:skip_fixed_axes", Releases("2.3", "2.3")),
        ),
    ),
    Patch(
        "hint-bounds",
        Releases("2.5", "2.7"),
        "A hint takes no bounds, as in `Dim.AUTO(max=64)`.",
        (Add(f"{_DIMS}:_DimHint.__call__", "hints:with_bounds"),),
    ),
    Patch(
        "compound-sizes",
        Releases("2.3", "2.6"),
        "If one size is the sum of two others, a call fails or freezes the sum for later calls.",
        (
            Wrap(
                "torch._export.utils:_check_input_constraints_for_graph", "sums:skip_compound_sizes"
            ),
        ),
    ),
    Patch(
        "flatten-specs",
        Releases("2.3", "2.6"),
        "A program cannot take a registered node, a dataclass or an `OrderedDict`.",
        (Wrap(f"{_PROGRAM}.__init__", "registry:add_flatten_specs"),),
    ),
    Patch(
        "module-calls",
        SUPPORTED,
        "`module()` refuses a list for a tuple, and a deep copy of it drops surplus elements.",
        (
            Wrap(f"{_PROGRAM}.module", "calls:check_module"),
            Wrap("torch.export._unlift:_StatefulGraphModule.__deepcopy__", "calls:check_copy"),
        ),
        upstream="https://github.com/pytorch/pytorch/pull/109679",
    ),
    Patch(
        "unflattened-calls",
        SUPPORTED,
        "`unflatten` refuses a list for a tuple, and dict keys in another order.",
        (Wrap(f"{_UNFLATTENED}.__init__", "calls:check_unflattened"),),
    ),
    Patch(
        "adapter-signature",
        SUPPORTED,
        "`FlatArgsAdapter.adapt` is called with other arguments from release to release.",
        (Wrap(f"{_UNFLATTENED}.__init__", "adapter:bridge"),),
    ),
    Patch(
        "unflatten-meta",
        Releases("2.7", "2.15"),
        "Once a program has been unflattened, its `module()` cannot be deep-copied.",
        (Wrap(f"{_UNFLATTENED}.__init__", "adapter:unshare_metadata"),),
    ),
    Patch(
        "saved-types",
        SUPPORTED,
        "`save` refuses a class with no serialised name, and turns tuples in a context to lists.",
        (
            Wrap(f"{_WRITER}.serialize_module_call_signature", "saving:write"),
            Wrap(f"{_READER}.deserialize", "saving:resolve_first"),
            Wrap(f"{_READER}.deserialize_module_call_signature", "saving:read"),
        ),
    ),
    Patch(
        "load-warning",
        Releases("2.10", "2.14"),
        "`load` logs a malformed warning for an input of a user's class, which fails under pytest.",
        (Wrap(f"{_SERDE}:deserialize_torch_artifact", "saving:complete_warning"),),
    ),
    Patch(
        "whole-files",
        Releases("2.8"),
        "A `save` that fails has already destroyed the file that it was to replace.",
        (Wrap("torch.export.pt2_archive._package:package_pt2", "saving:replace_when_done"),),
    ),
    Patch(
        "onnx-refusals",
        Releases("2.5"),
        "The ONNX exporter buries a refusal, or falls back to a static model.",
        (Wrap(f"{_ONNX}._capture_strategies:CaptureStrategy.__call__", "onnx:raise_refusal"),),
    ),
    Patch(
        "onnx-axis-names",
        Releases("2.7"),
        "The ONNX exporter names axes in the order of the spec, not in that of the inputs.",
        (Wrap(f"{_ONNX}._compat:export_compat", "onnx:spell_out_spec"),),
    ),
    Patch(
        "compiled-checks",
        Releases("2.3", "2.8"),
        "IREE cannot compile the checks on sizes that `named-axes` writes into the graph.",
        (Wrap(f"{_AOT}.compiled_module:ExportTargetDef.__init__", "conditions:hide_from_turbine"),),
    ),
    Patch(
        "named-devices",
        SUPPORTED,
        "Turbine's `arg_device` takes only flat indices, and ignores any other key.",
        (
            Wrap(f"{_AOT}.compiled_module:ExportTargetDef.__init__", "devices:by_name"),
            Wrap(f"{_AOT}.exporter:export", "devices:check_export"),
            Wrap(f"{_AOT}.fx_programs:FxProgramsBuilder.export_program", "devices:check_program"),
        ),
    ),
)
