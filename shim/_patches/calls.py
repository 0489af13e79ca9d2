"""The patches of the layer `calls`, which make a program refuse what it would get wrong."""

from .._patching.changes import Hook, HookInPlace, Patch, Read, Releases, Wrap
from .shared import DECOMPOSE, EXPORT, PROGRAM, SHAPES, SUPPORTED, TRACE, in_export

_DECOMPOSITIONS = "torch._decomp.decompositions"
_PROXY = "torch.fx.experimental.proxy_tensor"
_MODULE = Wrap(f"{PROGRAM}.module", "_calls.program.modules:module")
_UNFLATTEN = Wrap(
    "torch.export.unflatten:UnflattenedModule.__init__", "_calls.program.modules:unflatten"
)
_RUN_MODEL = Hook(f"{_PROXY}:dispatch_trace", "_calls.sizes.hooks:run_model")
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
            Hook(f"{_PROXY}:PythonKeyTracer.create_node", "_calls.sizes.lines:note_line"),
            Hook(
                "torch.utils._traceback:_extract_symbolized_tb",
                "_calls.sizes.lines:summarise_frames",
            ),
        ),
    ),
    Patch(
        "size-contract",
        SUPPORTED,
        "A program runs at sizes where it is wrong, and refuses sizes where it is right.",
        (*EXPORT, DECOMPOSE, _MODULE, _UNFLATTEN),
        requires=_ANSWERS,
        probe="_calls.export.probe:probe",
        if_applied="the size contract checks sizes, in place of torch's own guards",
        if_skipped="torch's own guards stay on",
        upstream="https://github.com/pytorch/pytorch/issues/181097",
    ),
    Patch(
        "size-answers",
        SUPPORTED,
        "Torch's guards lack each answer about a size that followed from what it knew already.",
        (
            Hook(f"{SHAPES}:ShapeEnv.evaluate_expr", "_calls.sizes.hooks:evaluate"),
            Hook(
                f"{SHAPES}:ShapeEnv._maybe_evaluate_static",
                "_calls.sizes.hooks:evaluate_statically",
            ),
            Hook(
                f"{SHAPES}:ShapeEnv.defer_runtime_assert",
                "_calls.sizes.hooks:evaluate",
                Releases("2.3", "2.7"),
            ),
            Hook(
                f"{SHAPES}:ShapeEnv.guard_or_defer_runtime_assert",
                "_calls.sizes.hooks:evaluate",
                Releases("2.8"),
            ),
            Hook(f"{SHAPES}:_guard_or", "_calls.sizes.hooks:guess", Releases("2.8")),
        ),
    ),
    Patch(
        "operator-answers",
        SUPPORTED,
        "Torch's guards do not tell an operator's question from the model's.",
        (
            Hook(
                "torch._subclasses.fake_tensor:FakeTensorMode.dispatch",
                "_calls.sizes.hooks:dispatch",
            ),
            Hook(f"{_PROXY}:proxy_call", "_calls.sizes.hooks:record_operator"),
            Hook("torch._dynamo.utils:run_node", "_calls.sizes.hooks:run_dynamo_node"),
            Hook("torch.fx.graph:Graph.erase_node", "_calls.sizes.hooks:erase_node"),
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
                "_calls.sizes.hooks:call_function",
                Releases("2.4"),
            ),
            Hook(
                "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__",
                "_calls.sizes.hooks:functionalize",
            ),
            Hook(
                "torch._dynamo.variables.tensor:TensorVariable.call_method",
                "_calls.sizes.hooks:interpret_method",
            ),
            Hook(
                f"{SHAPES}:_find_user_code_frame",
                "_calls.sizes.hooks:find_user_frame",
                Releases("2.5"),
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
                "_calls.sizes.hooks:interpret_dtype",
            ),
            Hook(
                "torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function",
                "_calls.sizes.hooks:interpret_function",
            ),
            Hook(
                "torch._subclasses.functional_tensor:FunctionalTensor.to_functional",
                "_calls.sizes.hooks:wrap_functional",
            ),
        ),
        requires=("model-code", "size-contract", *_ANSWERS),
        probe="_calls.export.probe:of_read_inputs",
    ),
    Patch(
        "model-code",
        SUPPORTED,
        "Nothing tells which of the model's functions a trace has run, such as one that asks `is`.",
        (
            _RUN_MODEL,
            Hook("torch._dynamo.convert_frame:_compile", "_calls.sizes.code:unwatched"),
            Hook("torch.fx.graph:Graph.python_code", "_calls.sizes.code:unwatched"),
            Hook(f"{_PROXY}:set_meta", "_calls.sizes.code:unwatched"),
            Hook(
                "torch._dynamo.symbolic_convert:InstructionTranslatorBase.__init__",
                "_calls.sizes.hooks:interpret_code",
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
                "_calls.sizes.hooks:interpret_side_effect",
            ),
            Hook("torch:SymInt.__repr__", "_calls.sizes.arithmetic:as_text"),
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
                Hook(target, "_calls.sizes.hooks:discarding_guards")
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
                "_calls.sizes.hooks:make_dry_run",
            ),
            Hook(
                f"{SHAPES}:ShapeEnv.produce_guards_verbose",
                "_calls.sizes.hooks:discarding_guards",
                Releases("2.6"),
            ),
            Hook("torch.nn.utils.stateless:_functional_call", "_calls.sizes.hooks:call_module"),
        ),
    ),
    Patch(
        "empty-sizes",
        SUPPORTED,
        "`n > 0` and `max(n, 1)` fold away unseen, so a program is wrong at a size of 0.",
        tuple(
            Hook(f"torch:SymInt.__{name}__", f"_calls.sizes.arithmetic:compare_{name}")
            for name in ("eq", "ne", "lt", "le", "gt", "ge", "sym_max", "sym_min")
        ),
        requires=_ANSWERS,
        probe="_calls.export.probe:of_empty_sizes",
    ),
    Patch(
        "small-sizes",
        SUPPORTED,
        "A program runs at sizes of 0 and 1, whether its model computes the same there or not.",
        (*EXPORT, DECOMPOSE),
        requires=("size-contract", *_ANSWERS),
        probe="_calls.export.probe:of_small_sizes",
    ),
    Patch(
        "rounded-sizes",
        Releases("2.4", "2.15"),
        "`round(n, -1)` of a dynamic size is traced as `n`.",
        (Hook("torch:SymInt.__round__", "_calls.sizes.arithmetic:round_size"),),
    ),
    Patch(
        "negative-remainders",
        Releases("2.4", "2.9"),
        "`-n % 4` is taken to be negative, so a branch on it is traced the wrong way.",
        (
            Hook(
                "torch.utils._sympy.value_ranges:SymPyValueRangeAnalysis.mod",
                "_calls.sizes.arithmetic:remainder_range",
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
    in_export(
        "small-examples",
        SUPPORTED,
        "An axis whose example has size 0 or 1 cannot be dynamic.",
        upstream="https://github.com/pytorch/pytorch/issues/133653",
    ),
    Patch(
        "lost-writes",
        SUPPORTED,
        "An assignment to `.data`, a change to an input container or a write with gaps is lost.",
        (*EXPORT, DECOMPOSE),
    ),
    Patch(
        "undeclared-views",
        Releases("2.3", "2.5"),
        "A write through the result of `type_as` or `einsum`, or on 2.3 of `dropout`, is lost.",
        (
            *EXPORT,
            HookInPlace(
                f"{_DECOMPOSITIONS}:dropout",
                "_calls.export.undeclared_views:note_dropout",
                Releases("2.3", "2.3"),
            ),
            Hook(
                "torch._subclasses.functional_tensor:return_and_correct_aliasing",
                "_calls.export.undeclared_views:note_writes",
            ),
        ),
    ),
    Patch(
        "old-values",
        Releases("2.4"),
        "A buffer's old value turns into its new one, as a result or on its way to another buffer.",
        (*EXPORT, DECOMPOSE),
    ),
    Patch(
        "decomposed-source",
        SUPPORTED,
        "A decomposition that fixes a size fixes it in the original program too.",
        (DECOMPOSE,),
    ),
    Patch(
        "masked-decomposition",
        Releases("2.3", "2.4"),
        "`run_decompositions` fails on attention that is causal, or has a mask of bools.",
        (DECOMPOSE,),
    ),
    Patch(
        "ignored-factors",
        SUPPORTED,
        "Decomposed upsampling goes by a factor that eager ignores, such as 1.125 at size 7.",
        (
            Hook(f"{_DECOMPOSITIONS}:_upsample_linear", "_calls.export.upsampling:linear"),
            Hook(
                f"{_DECOMPOSITIONS}:_compute_upsample_nearest_indices",
                "_calls.export.upsampling:nearest",
            ),
        ),
    ),
    Patch(
        "lstm-states",
        Releases("2.3", "2.12"),
        "The final states of a decomposed LSTM have an axis too many, unless oneDNN runs it.",
        (Hook(f"{_DECOMPOSITIONS}:one_layer_lstm", "_calls.export.recurrence:one_layer"),),
    ),
    Patch(
        "meta-weights",
        SUPPORTED,
        "A model on the meta device does not export with ordinary inputs.",
        (
            *EXPORT,
            DECOMPOSE,
            Hook(
                "torch._subclasses.fake_tensor:FakeTensorConverter.from_real_tensor",
                "_calls.program.meta_weights:make_fake",
            ),
        ),
    ),
)

READS = (
    Read("torch:_C.DisableTorchFunction"),
    Read("torch:_C.DisableTorchFunctionSubclass"),
    Read("torch:_C._DisableAutocast"),
    Read("torch:_C._DisableFuncTorch"),
    Read("torch:_C._DisableTorchDispatch"),
    Read("torch:_C._dispatch_has_kernel"),
    Read("torch:_from_functional_tensor"),
    Read("torch._dispatch.python:enable_python_dispatcher"),
    Read("torch._dynamo:disable"),
    Read("torch._dynamo.code_context:code_context"),
    Read("torch._dynamo.comptime:comptime"),
    Read("torch._dynamo.eval_frame:skip_code"),
    Read("torch._dynamo.exc:UserError"),
    Read("torch._export.utils:_check_input_constraints_for_graph"),
    Read("torch._guards:TracingContext.extract_stack"),
    Read("torch.distributed.distributed_c10d:_world"),
    Read("torch.export._unlift:_check_input_constraints_pre_hook"),
    Read("torch.fx.experimental.proxy_tensor:make_fx"),
    Read("torch.fx.experimental.symbolic_shapes:ConstraintViolationError"),
    Read("torch.fx.experimental.symbolic_shapes:uninteresting_files"),
    Read("torch.utils._python_dispatch:TorchDispatchMode"),
    Read("torch.utils._python_dispatch:_disable_current_modes"),
    Read("torch.utils._sympy.value_ranges:bound_sympy"),
)
