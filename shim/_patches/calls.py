"""The patches for calling a program, and for the sizes that it takes."""

from .._patching.changes import Hook, Patch, Releases, Wrap
from .shared import DECOMPOSE, EXPORT, NEW_PROGRAM, PROGRAM, SHAPES, SUPPORTED, TRACE

_PROXY = "torch.fx.experimental.proxy_tensor"
_MODULE = Wrap(f"{PROGRAM}.module", "_program.modules:module")
_UNFLATTEN = Wrap("torch.export.unflatten:UnflattenedModule.__init__", "_program.modules:unflatten")
_RUN_MODEL = Hook(f"{_PROXY}:dispatch_trace", "_sizes.hooks:run_model")
_ANSWERS = ("size-answers", "operator-answers", "layout-answers", "tracer-answers")

PATCHES = (
    Patch(
        "parameter-names",
        SUPPORTED,
        "A program forgets its model's signature, which a later call or export needs.",
        EXPORT,
        upstream="https://github.com/pytorch/pytorch/issues/171964",
    ),
    Patch(
        "model-lines",
        SUPPORTED,
        "Non-strict export keeps an operator's line only if it is in a function called `forward`.",
        (
            *EXPORT,
            Hook(f"{_PROXY}:PythonKeyTracer.create_node", "_sizes.lines:note_line"),
            Hook("torch.utils._traceback:_extract_symbolized_tb", "_sizes.lines:summarise_frames"),
        ),
    ),
    Patch(
        "size-contract",
        SUPPORTED,
        "A program runs at sizes where it is wrong, and refuses sizes where it is right.",
        (*EXPORT, DECOMPOSE, _MODULE, _UNFLATTEN),
        requires=_ANSWERS,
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
            Hook(f"{SHAPES}:ShapeEnv.evaluate_expr", "_sizes.hooks:evaluate"),
            Hook(f"{SHAPES}:ShapeEnv._maybe_evaluate_static", "_sizes.hooks:evaluate_statically"),
            Hook(
                f"{SHAPES}:ShapeEnv.defer_runtime_assert",
                "_sizes.hooks:evaluate",
                Releases("2.3", "2.7"),
            ),
            Hook(
                f"{SHAPES}:ShapeEnv.guard_or_defer_runtime_assert",
                "_sizes.hooks:evaluate",
                Releases("2.8"),
            ),
            Hook(f"{SHAPES}:_guard_or", "_sizes.hooks:guess", Releases("2.8")),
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
        "Torch's guards do not tell whether a layout decided anything but a view or a copy.",
        (
            _RUN_MODEL,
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
                f"{SHAPES}:_find_user_code_frame", "_sizes.hooks:find_user_frame", Releases("2.5")
            ),
        ),
    ),
    Patch(
        "read-inputs",
        SUPPORTED,
        "A program takes another dtype, layout or container, though its model has read the first.",
        (
            *EXPORT,
            DECOMPOSE,
            Hook(
                "torch._dynamo.variables.tensor:TensorVariable.method_attr_dtype",
                "_sizes.hooks:interpret_dtype",
            ),
            Hook(
                "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function",
                "_sizes.hooks:interpret_function",
            ),
            Hook(
                "torch._subclasses.functional_tensor:FunctionalTensor.to_functional",
                "_sizes.hooks:wrap_functional",
            ),
        ),
        requires=("model-code", "size-contract", *_ANSWERS),
    ),
    Patch(
        "model-code",
        SUPPORTED,
        "Nothing tells which of the model's functions a trace has run, such as one that asks `is`.",
        (
            _RUN_MODEL,
            Hook("torch._dynamo.convert_frame:_compile", "_sizes.code:unwatched"),
            Hook("torch.fx.graph:Graph.python_code", "_sizes.code:unwatched"),
            Hook(f"{_PROXY}:set_meta", "_sizes.code:unwatched"),
            Hook(
                "torch._dynamo.symbolic_convert:InstructionTranslatorBase.__init__",
                "_sizes.hooks:interpret_code",
            ),
        ),
    ),
    Patch(
        "python-state",
        SUPPORTED,
        "A position, a random number or a size's text that the model has in Python is a constant.",
        (
            *EXPORT,
            Hook(
                "torch._dynamo.side_effects:SideEffects.check_allowed_side_effect",
                "_sizes.hooks:interpret_side_effect",
            ),
            Hook("torch:SymInt.__repr__", "_sizes.arithmetic:as_text"),
        ),
        requires=("model-code", "size-contract", *_ANSWERS),
    ),
    Patch(
        "dropped-fields",
        SUPPORTED,
        "A field that flattening drops, such as a cache's length, is traced as its default.",
        (*EXPORT, _MODULE, _UNFLATTEN),
        requires=("model-code", "size-contract", *_ANSWERS),
    ),
    Patch(
        "strided-inputs",
        SUPPORTED,
        "A `contiguous()` that the example did not need is lost, so `view` fails on other strides.",
        (_MODULE, _UNFLATTEN),
    ),
    Patch(
        "single-hits",
        SUPPORTED,
        "`nonzero().squeeze()` is traced for several hits, and its program is wrong for one.",
        EXPORT,
    ),
    Patch(
        "tracer-answers",
        SUPPORTED,
        "Torch's guards do not tell what the tracer asked only for its own bookkeeping.",
        (
            *(
                Hook(target, "_sizes.hooks:discarding_guards")
                for target in (
                    f"{_PROXY}:track_tensor_tree",
                    "torch.fx.passes.shape_prop:_extract_tensor_metadata",
                    "torch._subclasses.functional_tensor:FunctionalTensor.__new__",
                    "torch.utils._python_dispatch:_correct_storage_aliasing",
                    f"{SHAPES}:ShapeEnv.produce_guards",
                    f"{TRACE}:make_constraints",
                )
            ),
            Hook(
                "torch._functorch.aot_autograd:run_functionalized_fw_and_collect_metadata",
                "_sizes.hooks:make_dry_run",
            ),
            Hook(
                f"{SHAPES}:ShapeEnv.produce_guards_verbose",
                "_sizes.hooks:discarding_guards",
                Releases("2.6"),
            ),
            Hook("torch.nn.utils.stateless:_functional_call", "_sizes.hooks:call_module"),
        ),
    ),
    Patch(
        "empty-sizes",
        SUPPORTED,
        "`n > 0` and `max(n, 1)` fold away unseen, so a program is wrong at a size of 0.",
        tuple(
            Hook(f"torch:SymInt.__{name}__", f"_sizes.arithmetic:compare_{name}")
            for name in ("eq", "ne", "lt", "le", "gt", "ge", "sym_max", "sym_min")
        ),
        requires=_ANSWERS,
    ),
    Patch(
        "small-sizes",
        SUPPORTED,
        "A program runs at sizes of 0 and 1, whether its model computes the same there or not.",
        (*EXPORT, DECOMPOSE),
        requires=("size-contract", *_ANSWERS),
    ),
    Patch(
        "rounded-sizes",
        Releases("2.4", "2.15"),
        "`round(n, -1)` of a dynamic size is traced as `n`.",
        (Hook("torch:SymInt.__round__", "_sizes.arithmetic:round_size"),),
    ),
    Patch(
        "negative-remainders",
        Releases("2.4", "2.9"),
        "`-n % 4` is taken to be negative, so a branch on it is traced the wrong way.",
        (
            Hook(
                "torch.utils._sympy.value_ranges:SymPyValueRangeAnalysis.mod",
                "_sizes.arithmetic:remainder_range",
            ),
        ),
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
        (NEW_PROGRAM,),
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
                "_program.torch_checks:delimit_fields",
            ),
        ),
    ),
)
