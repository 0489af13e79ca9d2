"""Which functions a file's graph may call. Torch takes any that it can reach from `torch.`."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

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
# Each has the positions of the arguments that it calls.
_HIGHER_ORDER = {
    **dict.fromkeys(
        """associative_scan auto_functionalized auto_functionalized_v2 foreach_map hints_wrapper
        invoke_quant invoke_quant_packed invoke_subgraph map_impl out_dtype run_and_save_rng_state
        scan strict_mode tag_activation_checkpoint wrap wrap_activation_checkpoint""".split(),  # noqa: SIM905
        (0,),
    ),
    "cond": (1, 2),
    "run_with_rng_state": (1,),
    "while_loop": (0, 1),
    "while_loop_stack_output": (0, 1),
    "with_effects": (1,),
    "wrap_with_autocast": (4,),
    "wrap_with_set_grad_enabled": (1,),
}
_CALLED_KEYWORDS = ("context_fn",)  # of the operators that checkpoint
# Operators in these namespaces can read files, or memory that no tensor owns.
_REACH_OUTSIDE = ("debugprims", "inductor")


def check(name: str) -> None:
    """Raise unless it is an operator on tensors or on sizes. Torch refuses an unknown one."""
    if not (_FUNCTIONS.fullmatch(name) or _is_operator(name)):
        raise Unsafe(f"its graph calls {name!r:.200}, which is no operator on tensors or sizes")


def check_callees(name: str, inputs: Sequence[Any]) -> None:
    """Raise unless all that a higher-order operator would call is a subgraph or an operator.

    Torch's own operators call whatever value they are given.
    """
    positions = _positions_of_callees(name)
    if not positions:
        return
    # Releases differ in whether an argument that has a name may count as positional.
    positional = list(itertools.takewhile(lambda each: not each.name, inputs))
    callees = [positional[at].arg if at < len(positional) else None for at in positions]
    callees += [each.arg for each in inputs if each.name in _CALLED_KEYWORDS]
    for callee in callees:
        kind = str(callee.type) if callee else ""
        if callee is None or kind not in ("as_graph", "as_operator"):
            raise Unsafe(f"its graph has {name!r:.200} call what is no subgraph and no operator")
        if kind == "as_operator":
            # It is called with the arguments that follow it, as `with_effects` does.
            is_passed_on = name.endswith((".with_effects", ".wrap"))
            check_callees(callee.value, inputs[max(positions) + 1 :] if is_passed_on else ())


def check_subgraph_name(name: str) -> None:
    """Raise unless `self.NAME` can only be the subgraph, and no method of the module around it."""
    unflatten = sys.modules["torch.export.unflatten"]
    owners = torch.fx.GraphModule, unflatten.InterpreterModule, unflatten.UnflattenedModule
    if not (name.isascii() and name.isidentifier()) or any(hasattr(x, name) for x in owners):
        raise Unsafe(f"it has {name!r:.200} for the name of a subgraph")


def _positions_of_callees(name: str) -> tuple[int, ...]:
    is_higher_order = name.startswith(("torch.ops.higher_order.", "torch._higher_order_ops."))
    return _HIGHER_ORDER.get(name.rpartition(".")[2], ()) if is_higher_order else ()


@functools.lru_cache(4096)
def resolves_quietly(name: str) -> bool:
    """Return whether torch can look a name up without importing a module or running a property."""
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
