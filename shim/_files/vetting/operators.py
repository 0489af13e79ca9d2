"""Which functions a file's graph may call. Torch takes any that it can reach from `torch.`."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from types import ModuleType

import torch

from ... import _compat
from .loading import Unsafe

_FUNCTIONS = re.compile(
    r"""_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge
        |and_|or_|xor|not_|lshift|rshift)
    |math\.(ceil|floor|trunc)
    |torch\._?sym_[a-z2]+
    |torch\._C\._set_grad_enabled
    |torch\.amp\.autocast_mode\._(enter|exit)_autocast
    |torch\.fx\.experimental\.symbolic_shapes\.cast_symbool_to_symint_guardless
    |torch\._functorch\.predispatch\.(lazy_load_decompositions|_(add|remove)_batch_dim
        |_(vmap|jvp)_(in|de)crement_nesting|_(enter|exit)_dual_level|_(make|unpack)_dual
        |_unwrap_for_grad)
    |\#\w+:[\w.:]+  # of an extension, which the user has registered
    """,
    re.VERBOSE,
)
# These only run the graphs and the operators that they are given. Others run kernels or Python.
_HIGHER_ORDER = frozenset(
    """associative_scan auto_functionalized auto_functionalized_v2 cond flex_attention
    flex_attention_backward foreach_map hints_wrapper invoke_quant invoke_quant_packed
    invoke_subgraph map_impl out_dtype run_and_save_rng_state run_with_rng_state scan strict_mode
    switch tag_activation_checkpoint while_loop while_loop_stack_output with_effects wrap
    wrap_activation_checkpoint wrap_with_autocast wrap_with_set_grad_enabled""".split()  # noqa: SIM905
)
# Operators in these namespaces can read files, or memory that no tensor owns.
_REACH_OUTSIDE = ("debugprims", "inductor")


def check(name: str) -> None:
    """Raise unless it is an operator on tensors or on sizes. Torch refuses an unknown one."""
    if not (_FUNCTIONS.fullmatch(name) or _is_operator(name)):
        raise Unsafe(f"its graph calls {name!r:.200}, which is no operator on tensors or sizes")


@functools.lru_cache(4096)
def resolves_quietly(name: str) -> bool:
    """Whether torch can look a name up without importing a module or running a property."""
    root, *parts = name.split(".")
    if not root.startswith(("torch", "math", "_operator")):
        return not root.startswith("#")
    if root != "torch":
        return len(parts) <= 1
    if parts[:1] == ["ops"]:
        return len(parts) <= 4 and not any(each.startswith("__") for each in parts)
    found: object = torch
    for part in parts:
        if not isinstance(found, ModuleType | type):
            return False
        found = inspect.getattr_static(found, part, None)
    return found is not None


def _is_operator(name: str) -> bool:
    match name.split("."):
        case "torch", "ops", "higher_order", operator:
            return operator in _HIGHER_ORDER
        case "torch", "_higher_order_ops", module, operator:  # as torch 2.4 names some of them
            held = getattr(sys.modules.get(f"torch._higher_order_ops.{module}"), operator, None)
            return operator in _HIGHER_ORDER and isinstance(held, _compat.HigherOrderOperator)
        case "torch", "ops", namespace, packet, overload if namespace not in _REACH_OUTSIDE:
            found = torch.ops
            for part in namespace, packet, overload:
                found = getattr(found, part, None) if part.isidentifier() else None  # type: ignore[assignment]
                if found is None:
                    return True
            return isinstance(found, _compat.OpOverload) and not _opens_a_file(found)
    return False


def _opens_a_file(operator: _compat.Operator) -> bool:
    names = [each.name for each in _compat.schema_of(operator).arguments]
    return operator.namespace in ("aten", "prim") and "filename" in names
