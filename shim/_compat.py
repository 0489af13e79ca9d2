"""What each release of torch can do, and the private names that several folders need.

This module is imported while the tracer may be half loaded, so the functions import what they use.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any, TypeAlias, TypeVar

import torch
from torch.export import ExportedProgram, dynamic_shapes
from torch.utils import _pytree as pytree

from ._patching.changes import release_of

Json = dict[str, Any]  # an object of a record, or of a file of torch's
_Function = TypeVar("_Function", bound=Callable[..., Any])

RELEASE = release_of(torch.__version__)
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
SHIM_FOLDER = os.path.dirname(__file__) + os.sep

# What each release takes in `dynamic_shapes`.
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
INDEXING_REACHES_MODES = RELEASE >= (2, 4)
# What each release's programs and files have.
MODULE_HAS_GUARDS = RELEASE >= (2, 9)
RESOLVES_STAR_ARGS_IN_GUARDS = RELEASE >= (2, 10)
SAVES_BOOL_INPUTS = RELEASE >= (2, 4)
SAVES_POWERS = RELEASE >= (2, 5)
SAVES_NEGATION = RELEASE >= (2, 6)
SAVES_FLOAT_SIZES = RELEASE >= (2, 6)
PARSES_COMMON_SIZES = RELEASE >= (2, 6)
LOADS_TRUNCATION = RELEASE >= (2, 8)

NamedDim: type = dynamic_shapes.Dim if RELEASE >= (2, 8) else dynamic_shapes._Dim
HINT_CLASSES: tuple[type, ...] = (dynamic_shapes._DimHint,) if HAS_AUTO else ()
CONSTANT_NODE: type | None = getattr(pytree, "ConstantNode", None)
OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
Operator: TypeAlias = "torch._ops.OpOverload[..., Any]"
GUARDS_FN = "_guards_fn"  # the submodule of `module()` that checks its inputs, from 2.9

# The files of the frames that lie between a user's call and our check of it.
_BETWEEN = (TORCH_FOLDER, SHIM_FOLDER, "<eval_with_key")


def child_specs(spec: pytree.TreeSpec) -> list[pytree.TreeSpec]:
    return list(spec.children() if RELEASE >= (2, 10) else spec.children_specs)


def node_type(value: object) -> Any:
    """Return the key of a value's class in the pytree registry; all namedtuples share one."""
    return pytree._get_node_type(value)


def is_additional_inputs(spec: object) -> bool:
    return isinstance(spec, getattr(torch.export, "AdditionalInputs", ()))


def examples_in(additional_inputs: Any) -> list[tuple[Any, Any]]:
    return list(additional_inputs._examples)


def is_compiled(model: object) -> bool:
    eval_frame = sys.modules.get("torch._dynamo.eval_frame")
    return isinstance(model, getattr(eval_frame, "OptimizedModule", ()))


def traces_small_sizes() -> bool:
    """Return whether the user has told torch not to fix sizes of 0 and 1."""
    from torch.fx.experimental import _config

    return bool(getattr(_config, "backed_size_oblivious", False))


def name_of_function(function: Any) -> str:
    """Return the bare name of a function: `view` for the method, the operator and its overloads."""
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    return str(name).partition(".")[0]


@functools.cache
def is_pointwise(name: str) -> bool:
    """Return whether a function of this name works element by element, as `__radd__` does."""
    name = re.sub(r"^__r?(\w+)__$", r"\1", name)
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def is_traced(value: object) -> bool:
    """Return whether a value is a fake tensor or a symbolic number."""
    if isinstance(value, torch.Tensor):
        return is_fake(value)
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


@contextmanager
def without_tracers() -> Iterator[None]:
    """Compute on real tensors, unseen by any fake mode or tracer of the caller's."""
    from torch.utils._python_dispatch import _disable_current_modes

    with _disable_current_modes():
        yield


@contextmanager
def flagged_as_exporting() -> Iterator[None]:
    """Set torch's flags as export sets them. Libraries ask for those, and then read no values."""
    from torch._export import utils

    with ExitStack() as stack:
        if hasattr(utils, "_compiling_state_context"):
            stack.enter_context(utils._compiling_state_context())
        else:
            for flag in {"_is_compiling_flag", "_is_exporting_flag"} & vars(torch.compiler).keys():
                stack.callback(setattr, torch.compiler, flag, getattr(torch.compiler, flag))
                setattr(torch.compiler, flag, True)
        yield


def address_of(tensor: torch.Tensor) -> int:
    """Return where a tensor's data starts, or 0 if it has no memory of its own, as under `vmap`."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not is_fake(tensor)
    try:
        return tensor.data_ptr() if is_plain else 0
    except RuntimeError:
        return 0


def is_fake(tensor: torch.Tensor) -> bool:
    from torch._subclasses.fake_tensor import is_fake

    return bool(is_fake(tensor))


def has_values(*values: object) -> bool:
    """Return whether the tensors among them can be computed with, as fake and meta ones cannot."""
    return not any(x.is_meta or is_fake(x) for x in values if isinstance(x, torch.Tensor))


def dtensor_like(tensor: Any, shard: torch.Tensor) -> torch.Tensor:
    """Wrap a shard as a DTensor with the placements of `tensor`, if that is one."""
    if not hasattr(tensor, "to_local"):
        return shard
    whole = {"shape": tensor.shape, "stride": tensor.stride()}  # shards may be uneven
    mesh = tensor.device_mesh
    wrapped: torch.Tensor = tensor.from_local(
        shard, mesh, tensor.placements, run_check=False, **whole
    )
    return wrapped


def outside_dynamo(function: _Function) -> _Function:
    """Wrap a function so that dynamo runs it, and does not trace it."""
    import torch._dynamo

    disabled: _Function = torch._dynamo.disable(function)
    return disabled


def never_compile(*codes: CodeType) -> None:
    """Keep dynamo from compiling these as frames of their own. It may still inline them."""
    import torch._dynamo

    for code in codes:
        torch._dynamo.eval_frame.skip_code(code)


def check_sizes(program: ExportedProgram, leaves: list[Any]) -> None:
    """Run torch's own check on a call's flat inputs."""
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    program._check_input_constraints(pytree.tree_leaves_with_path((args, kwargs)))


def input_spec_of(module: torch.fx.GraphModule) -> pytree.TreeSpec | None:
    """Return the structure that the generated `forward` flattens its arguments by."""
    info = getattr(module.graph._codegen, "pytree_info", None)
    return info and info.in_spec


def source_name(source: Any) -> str:
    """Return an input's name in a guard. Releases have it as a method or as a property."""
    return str(source.name() if callable(source.name) else source.name)


def stored_argument_names(program: ExportedProgram) -> list[str]:
    """Return the names of the arguments, from wherever this release keeps them."""
    stored = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    return list(stored or program.graph_module.meta.get("forward_arg_names") or ())


def frames_to_caller() -> int:
    """Return the `stacklevel` that points a warning at the code that called torch or the shim."""
    frame = sys._getframe(1)
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(_BETWEEN):
        frame = frame.f_back
        level += 1
    return level


def set_example_inputs(program: ExportedProgram, inputs: Any) -> None:
    program._example_inputs = inputs


def schema_of(operator: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = operator._schema
    return schema


def is_dtensor(value: object) -> bool:
    """Return whether it is a DTensor, without importing that class for a user who has none."""
    return type(value).__name__ == "DTensor" and hasattr(value, "to_local")


def nodes_in(root: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """Yield all nodes, also within `cond` and its kin. The caller may add and erase nodes."""
    for module in root.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from list(module.graph.nodes)
