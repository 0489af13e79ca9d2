"""Torch's private names, and what each release can do.

This module is imported while the tracer may be half loaded, so the functions import what they use.
"""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import itertools
import os
import pkgutil
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from inspect import Parameter, Signature
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.export import ExportedProgram, dynamic_shapes
from torch.utils import _pytree as pytree

from ._hook.changes import release_of
from ._hook.swap import swap

if TYPE_CHECKING:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

# What a mend wraps. Its signature differs between releases, so a mend forwards the rest.
Original = Callable[..., Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

RELEASE = release_of(torch.__version__)
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
SHIM_FOLDER = os.path.dirname(__file__) + os.sep
HOOK_FILES = (
    os.path.join(SHIM_FOLDER, "_hook", "swap.py"),
    os.path.join(SHIM_FOLDER, "_sizes", "hooks.py"),
)

# Specs.
HAS_SHAPES_COLLECTION = RELEASE >= (2, 4)
MATCHES_DICT_SUBCLASS_AS_DICT = RELEASE < (2, 4)
HAS_AUTO = RELEASE >= (2, 5)
MAKES_UP_A_SPEC = RELEASE == (2, 5)
HINTS_MIX_WITH_DIMS = RELEASE >= (2, 6)
TAKES_SIZE_AS_DIM = RELEASE >= (2, 4)
HAS_DYNAMIC_INTS = RELEASE >= (2, 8)
TRACES_DTENSORS = RELEASE >= (2, 5)
TRACES_DYNAMIC_DTENSORS = RELEASE >= (2, 9)
TRACES_UNSHARDED_FSDP = RELEASE >= (2, 12)
# Programs and files.
MODULE_HAS_GUARDS = RELEASE >= (2, 9)
RESOLVES_STAR_ARGS_IN_GUARDS = RELEASE >= (2, 10)
SAVES_BOOL_INPUTS = RELEASE >= (2, 4)
SAVES_POWERS = RELEASE >= (2, 5)
SAVES_NEGATION = RELEASE >= (2, 6)
SAVES_FLOAT_SIZES = RELEASE >= (2, 6)
LOADS_TRUNCATION = RELEASE >= (2, 8)

NamedDim: type = dynamic_shapes.Dim if RELEASE >= (2, 8) else dynamic_shapes._Dim
HINT_CLASSES: tuple[type, ...] = (dynamic_shapes._DimHint,) if HAS_AUTO else ()
CONSTANT_NODE: type | None = getattr(pytree, "ConstantNode", None)
OpOverload: Any = torch._ops.OpOverload
GUARDS_FN = "_guards_fn"  # the submodule of `module()` that checks its inputs, from 2.9
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

_TURBINE = os.path.join("", "iree", "turbine", "")
_BETWEEN = (TORCH_FOLDER, SHIM_FOLDER, "<eval_with_key")  # a caller and the check of its call
_LIBRARIES = (*_BETWEEN, "<frozen", "<string>")


def child_specs(spec: pytree.TreeSpec) -> list[pytree.TreeSpec]:
    return list(spec.children() if RELEASE >= (2, 10) else spec.children_specs)


def node_type(value: object) -> Any:
    """The key of a value's class in the pytree registry; all namedtuples share one."""
    return pytree._get_node_type(value)


def is_compiled(model: object) -> bool:
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return isinstance(model, getattr(eval_frame, "OptimizedModule", ()))


def is_opaque_type(cls: type) -> bool:
    """Whether the user has told torch to pass the class's instances through a graph unread."""
    registry = sys.modules.get("torch._library.opaque_object")
    return bool(getattr(registry, "is_opaque_type", lambda _: False)(cls))


def traces_small_sizes() -> bool:
    """Whether the user has told torch not to fix sizes of 0 and 1."""
    from torch.fx.experimental import _config

    return bool(getattr(_config, "backed_size_oblivious", False))


def own_expr(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Expr:
    """A size as it was made, before any of its symbols was found equal to something else."""
    return size.node._expr


def shape_env_of(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> ShapeEnv:
    assert size.node.shape_env is not None  # only the size of a nested tensor has none
    return size.node.shape_env


def replace_symbols(shape_env: ShapeEnv, equal: dict[sympy.Symbol, sympy.Symbol]) -> None:
    """Only one goes the long way, which takes a millisecond and renews torch's caches."""
    *others, last = equal.items()
    shape_env.replacements.update(others)
    shape_env._set_replacement(*last, "one name")


def model_stack() -> list[Any]:
    """The frames of the model's code that dynamo is interpreting, if it is."""
    from torch._guards import TracingContext

    return list(TracingContext.extract_stack())


def hide_hooks() -> None:
    """Torch blames the nearest frame outside its own files for a guard, and dynamo compiles any."""
    import torch._dynamo
    from torch.fx.experimental.symbolic_shapes import uninteresting_files

    uninteresting_files().update(HOOK_FILES)
    hooks = vars(importlib.import_module("._sizes.hooks", __package__)).values()
    codes = [*swap.__code__.co_consts, *(getattr(each, "__code__", None) for each in hooks)]
    for code in filter(inspect.iscode, codes):
        if code.co_filename in HOOK_FILES:
            torch._dynamo.eval_frame.skip_code(code)


@functools.lru_cache
def is_users(filename: str) -> bool:
    """Whether the file is neither torch's nor the shim's, nor a wrapper's that they run through."""
    is_standard = os.path.dirname(filename) == os.path.dirname(os.__file__)
    return not (is_standard or _TURBINE in filename or filename.startswith(_LIBRARIES))


def name_of_function(function: Any) -> str:
    """`view` for the method, the operator and its overloads, and `data` for that attribute."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    return str(name).partition(".")[0]


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether a function of this name maps elements one by one, as `add` and `__radd__` do."""
    name = re.sub(r"^__r?(\w+)__$", r"\1", name)
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def is_foreign(frame: FrameType) -> bool:
    """Whether a frame runs other code than torch's, the shim's or Python's own."""
    filename = frame.f_code.co_filename
    if filename == "<string>":  # a method that a dataclass has generated, or `python -c`
        return not str(frame.f_globals.get("__name__")).startswith(("torch.", "namedtuple_"))
    return is_users(filename)


def is_asked_by_dtensor() -> bool:
    """It copies the strides of a shard into its own records."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    distributed = os.path.join(TORCH_FOLDER, "distributed"), os.path.join(SHIM_FOLDER, "_parallel")
    return any(
        x.startswith(distributed) for x in itertools.takewhile(lambda x: not is_users(x), files)
    )


def check_spec(model: Any, args: Any, kwargs: Any, spec: Any) -> None:
    """What torch's export checks of a spec before it traces."""
    if RELEASE < (2, 5):
        process: Original = dynamic_shapes._process_dynamic_shapes
        process(model, args, kwargs, spec)
    else:
        combined = dynamic_shapes._combine_args(model, args, kwargs)
        dynamic_shapes._check_dynamic_shapes(combined, spec)


def is_traced(value: object) -> bool:
    """Whether it is a tracer's stand-in for a tensor or a number."""
    if isinstance(value, torch.Tensor):
        return is_fake(value)
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def constraint_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import UserError
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    return UserError, ConstraintViolationError, ValueError


@contextmanager
def fake_mode() -> Iterator[None]:
    """Alone, so that a tracer, a transform or autocast of the caller's sees nothing."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._python_dispatch import _disable_current_modes

    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        # A fallback would run the real kernel.
        FakeTensorMode(allow_fallback_kernels=False, shape_env=ShapeEnv()),
    ):
        yield


def tracing_mode() -> Any:
    """A fake mode with symbols of its own, set as export sets it."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def as_fake(mode: Any, tensor: torch.Tensor, dynamic: Iterable[int], name: str = "") -> Any:
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    if not (axes := set(dynamic)):
        return mode.from_tensor(tensor.detach())
    kinds = [DimDynamic.DYNAMIC if at in axes else DimDynamic.STATIC for at in range(tensor.dim())]
    options = {"source": LocalSource(name), "symbolic_context": StatelessSymbolicContext(kinds)}
    own = torch.empty_like(tensor.detach())  # a view would bring symbols for its base
    return mode.from_tensor(own, static_shapes=False, **options)


@contextmanager
def tracing_with(mode: Any) -> Iterator[None]:
    """Libraries ask torch whether they are being exported, and then read no values."""
    from torch._dispatch.python import enable_python_dispatcher

    flags = [x for x in ("_is_compiling_flag", "_is_exporting_flag") if hasattr(torch.compiler, x)]
    with mode, enable_python_dispatcher(), ExitStack() as stack:
        for flag in flags:
            stack.callback(setattr, torch.compiler, flag, getattr(torch.compiler, flag))
            setattr(torch.compiler, flag, True)
        yield


def fake_mode_of(graph: torch.fx.Graph) -> Any:
    from torch._subclasses import FakeTensor

    values = (each for node in graph.nodes for each in pytree.tree_leaves(node.meta.get("val")))
    return next(each.fake_mode for each in values if isinstance(each, FakeTensor))


@contextmanager
def without_guards(mode: Any) -> Iterator[None]:
    """Compute with a program's fake tensors, and leave its symbols as they are."""
    from torch._dispatch.python import enable_python_dispatcher

    quietly = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, quietly, enable_python_dispatcher(), torch.no_grad():
        yield


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def address_of(tensor: torch.Tensor) -> int:
    """0 for one without memory of its own, such as what `vmap` passes."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not is_fake(tensor)
    try:
        return tensor.data_ptr() if is_plain else 0
    except RuntimeError:
        return 0


def is_fake(tensor: torch.Tensor) -> bool:
    from torch._subclasses.fake_tensor import is_fake

    return bool(is_fake(tensor))


@contextmanager
def mode_for(tensor: torch.Tensor) -> Iterator[None]:
    """Let a real tensor be computed with, although the caller is under a fake mode."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    if is_fake(tensor):
        yield
    else:
        with unset_fake_temporarily():
            yield


def outside_dynamo(function: _Function) -> _Function:
    import torch._dynamo

    disabled: _Function = torch._dynamo.disable(function)
    return disabled


def only_inline(*functions: Callable[..., Any]) -> None:
    """Let dynamo inline these into a caller, but never compile one as a frame of its own."""
    import torch._dynamo

    for function in functions:
        torch._dynamo.eval_frame.skip_code(function.__code__)


def take_input_check(module: torch.fx.GraphModule) -> Original | None:
    """Remove the pre-hook in which torch checks the inputs of `module()`, and return it."""
    from torch.export._unlift import _check_input_constraints_pre_hook as check

    for key, hook in module._forward_pre_hooks.items():
        if hook is check:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
            found: Original = hook
            return found
    return None


def check_sizes_of_unflattened(module: Any, args: Any, kwargs: Any) -> None:
    """Torch's own check, without the call that follows it."""
    from torch._export.utils import _check_input_constraints_for_graph as check

    inputs = pytree.tree_leaves_with_path((args, kwargs))
    check(module.input_placeholders, inputs, module.range_constraints)


def check_sizes(program: ExportedProgram, leaves: list[Any]) -> None:
    """Torch's own check of a call's flat inputs."""
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    program._check_input_constraints(pytree.tree_leaves_with_path((args, kwargs)))


def show_graph_to_dynamo(module: torch.fx.GraphModule) -> None:
    """Dynamo copies the `meta` of nodes only if it knows whose generated code it interprets."""
    from torch._dynamo.code_context import code_context

    forward, reference = inspect.unwrap(type(module).forward), weakref.ref(module)

    def unwrapped() -> torch.fx.GraphModule | None:
        """Dynamo counts lines from the start of `forward`, which must not be our wrapper."""
        if (found := reference()) is None:
            return None
        view = object.__new__(type(found))
        vars(view).update(vars(found), forward=inspect.unwrap(type(found).forward))
        return view

    context: Any = code_context.get_context(forward.__code__)
    context["orig_graphmodule"] = unwrapped


def buffer_registration_hooks() -> dict[int, Callable[..., Any]]:
    return torch.nn.modules.module._global_buffer_registration_hooks


def input_spec_of(module: torch.fx.GraphModule) -> pytree.TreeSpec | None:
    """The structure that the generated `forward` flattens its arguments by."""
    info = getattr(module.graph._codegen, "pytree_info", None)
    return info and info.in_spec


def print_guards(program: ExportedProgram, shape_env: ShapeEnv) -> None:
    from torch.export.exported_program import _convert_guards_to_code

    source = shape_env if RELEASE < (2, 10) else program.graph_module
    program._guards_code = _convert_guards_to_code(source)


def keep_guards(program: ExportedProgram, source: ExportedProgram) -> None:
    """Torch carries a loaded program's guards into a derived one only by running them."""
    if MODULE_HAS_GUARDS:
        program._guards_code = list(dict.fromkeys(program._guards_code + source._guards_code))


def source_name(source: Any) -> str:
    """How a guard names an input: a method on earlier releases, and a property on later ones."""
    return str(source.name() if callable(source.name) else source.name)


def as_module_resolves(printed: list[str], paths: list[Any], names: Iterable[str]) -> list[str]:
    """The names of inputs after the repairs that `module()` makes to its guards."""
    from torch.export import _unlift

    if not RESOLVES_STAR_ARGS_IN_GUARDS:
        return printed
    signature = Signature([Parameter(name, Parameter.KEYWORD_ONLY) for name in set(names)])
    printed = _unlift._force_ep_signature_match(printed, paths)
    return list(_unlift._force_gm_signature_match(printed, signature))


def stored_argument_names(program: ExportedProgram) -> list[str]:
    stored = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    return list(stored or program.graph_module.meta.get("forward_arg_names") or ())


def composite_kernel(operator: Any) -> Original | None:
    """The function that computes an operator from other operators, if it is a composite."""
    if not operator.has_kernel_for_dispatch_key(COMPOSITE):
        return None
    kernel: Original | None = operator.py_kernels.get(COMPOSITE)
    return kernel or (lambda *args, **kwargs: operator._op_dk(COMPOSITE, *args, **kwargs))


def always_decomposes(operator: Any) -> bool:
    """Whether `run_decompositions` breaks the operator up, whatever table it is given."""
    return bool(operator._schema.is_mutable or torch._C.DispatchKey.Autograd in operator.py_kernels)


def frames_to_caller() -> int:
    """The `stacklevel` that points a warning at the nearest code outside torch and the shim."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_BETWEEN):
        frame, level = frame.f_back, level + 1
    return level


def set_example_inputs(program: ExportedProgram, inputs: Any) -> None:
    program._example_inputs = inputs


def with_graph_module(program: ExportedProgram, module: torch.fx.GraphModule) -> ExportedProgram:
    """Torch's constructor would verify the graph, and run passes on it."""
    copied = copy.copy(program)
    copied._graph_module, copied._constants = module, dict(program.constants)
    signature = copied._graph_signature = copy.copy(program.graph_signature)
    signature.input_specs = list(signature.input_specs)
    signature.output_specs = list(signature.output_specs)
    return copied


def without_tensors(program: ExportedProgram) -> ExportedProgram:
    """A copy that describes the program, and keeps neither its weights nor its example alive."""
    copied = copy.copy(program)
    copied._state_dict, copied._constants, copied._example_inputs = {}, {}, None
    return copied


def tensors_of(program: ExportedProgram) -> dict[str, torch.Tensor]:
    found = program.state_dict | program.constants
    return {name: each for name, each in found.items() if isinstance(each, torch.Tensor)}


def with_weights(
    program: ExportedProgram, change: Callable[[torch.Tensor], torch.Tensor]
) -> ExportedProgram:
    """A copy in which tied weights are still one."""
    changed = {id(each): change(each) for each in tensors_of(program).values()}
    copied = copy.copy(program)
    copied._state_dict, copied._constants = (
        {name: changed.get(id(each), each) for name, each in holder.items()}
        for holder in (program.state_dict, program.constants)
    )
    return copied


def serialize(program: ExportedProgram) -> Any:
    """Without its example, which would be pickled."""
    from torch._export.serde import serialize

    copied = copy.copy(program)
    copied._example_inputs = ((), {})
    return serialize.serialize(copied)


def deserialize_artifact(artifact: Any) -> ExportedProgram:
    from torch._export.serde import serialize

    return serialize.deserialize(artifact)


def holds_constant(value: object) -> bool:
    """Whether a file can hold this argument of a node, which is no plain number or name."""
    is_operator = isinstance(value, torch._ops.OperatorBase | torch.SymInt)
    return is_operator or (isinstance(value, complex) and RELEASE >= (2, 9))


def register_higher_order_operators() -> None:
    """Each is registered when its module is imported, which tracing does and `load` does not."""
    import torch._higher_order_ops as package

    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def schema_version() -> tuple[int, int]:
    from torch._export.serde.schema import SCHEMA_VERSION

    major, minor = SCHEMA_VERSION
    return major, minor


def deserialize(
    graph: bytes, weights: bytes, constants: bytes, examples: bytes, opsets: dict[str, int] | None
) -> ExportedProgram:
    """Load a program from the entries of an archive, on 2.4 or later."""
    from torch._export.serde import serialize

    artifact = serialize.SerializedArtifact(graph, weights, constants, examples)
    return serialize.deserialize(artifact, opsets)


def schema_of(operator: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = operator._schema
    return schema


def arguments_of(node: torch.fx.Node) -> dict[str, Any]:
    """By the names in the operator's schema, with its defaults."""
    schema = schema_of(node.target).arguments
    given = {each.name: value for each, value in zip(schema, node.args, strict=False)}
    return {each.name: each.default_value for each in schema} | given | dict(node.kwargs)


def target_of(node: torch.fx.Node) -> Any:
    """Fx types it as a string or any callable, and so knows nothing of an operator."""
    return node.target


def only_computes_tensors(operator: Any) -> bool:
    """Whether it is one of torch's tensor operators. Others print, seed, send or open files."""
    if operator.namespace == "_c10d_functional":  # whose real kernels no fake tensor reaches
        return bool(operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta))
    schema = operator._schema
    returns = [str(each.type) for each in schema.returns]
    takes = {str(each.type) for each in schema.arguments}
    return bool(
        operator.namespace in ("aten", "prims")
        and torch._C._dispatch_has_kernel(operator.name())  # not a builtin of TorchScript
        and returns
        and all("Tensor" in each for each in returns)
        and ("str" not in takes or "Tensor" in takes)  # a file's name
    )
