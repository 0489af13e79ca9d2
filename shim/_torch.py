"""Torch's private names, and what each release can do.

This module is imported while the tracer may be half loaded, so the functions import what they use.
"""

from __future__ import annotations

import copy
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.export import ExportedProgram, dynamic_shapes
from torch.utils import _pytree as pytree

from ._hook.changes import release_of

if TYPE_CHECKING:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

# What a mend wraps. Its signature differs between releases, so a mend forwards the rest.
Original = Callable[..., Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])

RELEASE = release_of(torch.__version__)
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
SHIM_FOLDER = os.path.dirname(__file__) + os.sep

# Specs.
HAS_SHAPES_COLLECTION = RELEASE >= (2, 4)
MATCHES_DICT_SUBCLASS_AS_DICT = RELEASE < (2, 4)
HAS_AUTO = RELEASE >= (2, 5)
MAKES_UP_A_SPEC = RELEASE == (2, 5)
HINTS_MIX_WITH_DIMS = RELEASE >= (2, 6)
TAKES_SIZE_AS_DIM = RELEASE >= (2, 4)
HAS_DYNAMIC_INTS = RELEASE >= (2, 8)
# Programs and files.
MODULE_HAS_GUARDS = RELEASE >= (2, 9)
RESOLVES_STAR_ARGS_IN_GUARDS = RELEASE >= (2, 10)
SAVES_POWERS = RELEASE >= (2, 5)
SAVES_NEGATION = RELEASE >= (2, 6)
SAVES_FLOAT_SIZES = RELEASE >= (2, 6)
LOADS_TRUNCATION = RELEASE >= (2, 8)

NamedDim: type = dynamic_shapes.Dim if RELEASE >= (2, 8) else dynamic_shapes._Dim
HINT_CLASSES: tuple[type, ...] = (dynamic_shapes._DimHint,) if HAS_AUTO else ()
CONSTANT_NODE: type | None = getattr(pytree, "ConstantNode", None)
OpOverload: Any = torch._ops.OpOverload
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# The methods of `ShapeEnv` through which a question about sizes gets its answer.
SIZE_QUESTIONS = (
    "evaluate_expr",
    "guard_or_defer_runtime_assert" if RELEASE >= (2, 8) else "defer_runtime_assert",
)
# Files of torch, by prefix. The first only pass such a question on. The second ask it for the
# model. Any other that is private, or the tracer's, asks for an operator or for itself.
PASSES_QUESTIONS_ON = (
    "__init__.py",
    "fx/experimental/sym_node.py",
    "fx/experimental/symbolic_shapes.py",
    "fx/experimental/recording.py",
)
ASKS_FOR_THE_MODEL = (
    "_tensor.py",
    "_dynamo/polyfill",
    "_dynamo/symbolic_convert.py",
    "_dynamo/utils.py",
    "_dynamo/variables/",
    "_export/non_strict_utils.py",
    "fx/interpreter.py",
)
ASKS_FOR_ITSELF = ("_", "export/", "fx/", "utils/")
WRAPS_TRACED_VALUES = "_dynamo/variables/builder.py"
CALLED_FROM_CPP = "fx/experimental/sym_node.py"
DECOMPOSITIONS = "_decomp/"
HELPS_DECOMPOSITIONS = "functional.py"  # with `broadcast_shapes`, which a model may call too
COMPUTES_SHAPES = "_subclasses/fake_tensor.py"
STARTS_TRACING = ("export/_trace.py", "export/exported_program.py")
HOLDS_MODELS = ("nn/functional.py", "nn/modules/", "_decomp/")  # whose line will do, if no user's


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


def own_expr(size: torch.SymInt) -> sympy.Expr:
    """A size as it was made, before any of its symbols was found equal to something else."""
    return size.node._expr


def replace_symbols(shape_env: ShapeEnv, equal: dict[sympy.Symbol, sympy.Symbol]) -> None:
    """Only one goes the long way, which takes a millisecond and renews torch's caches."""
    *others, last = equal.items()
    shape_env.replacements.update(others)
    shape_env._set_replacement(*last, "one name")


def model_stack() -> list[Any]:
    """The frames of the model's code that dynamo is interpreting, if it is."""
    from torch._guards import TracingContext

    return list(TracingContext.extract_stack())


def hide_from_blame(filename: str) -> None:
    """Torch blames the nearest frame outside these files for a guard."""
    from torch.fx.experimental.symbolic_shapes import uninteresting_files

    uninteresting_files().add(filename)


def constraint_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import UserError
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    return UserError, ConstraintViolationError, ValueError


def fake_mode() -> AbstractContextManager[Any]:
    from torch._subclasses import FakeTensorMode

    mode: AbstractContextManager[Any] = FakeTensorMode(allow_non_fake_inputs=True)
    return mode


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


def input_spec_of(module: torch.fx.GraphModule) -> pytree.TreeSpec | None:
    """The structure that the generated `forward` flattens its arguments by."""
    info = getattr(module.graph._codegen, "pytree_info", None)
    return info and info.in_spec


def print_guards(program: ExportedProgram, shape_env: ShapeEnv) -> None:
    from torch.export.exported_program import _convert_guards_to_code

    source = shape_env if RELEASE < (2, 10) else program.graph_module
    program._guards_code = _convert_guards_to_code(source)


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
    while frame.f_back and frame.f_code.co_filename.startswith((TORCH_FOLDER, SHIM_FOLDER)):
        frame, level = frame.f_back, level + 1
    return level


def set_example_inputs(program: ExportedProgram, inputs: object) -> None:
    program._example_inputs = inputs


def with_graph_module(program: ExportedProgram, module: torch.fx.GraphModule) -> ExportedProgram:
    """Torch's constructor would verify the graph, and run passes on it."""
    copied = copy.copy(program)
    copied._graph_module, copied._constants = module, dict(program.constants)
    signature = copied._graph_signature = copy.copy(program.graph_signature)
    signature.input_specs = list(signature.input_specs)
    signature.output_specs = list(signature.output_specs)
    return copied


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
    return operator._schema
