"""The private names of torch that only this folder needs."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.export import ExportedProgram, dynamic_shapes

from .._compat import MODULE_HAS_GUARDS, RELEASE, RESOLVES_STAR_ARGS_IN_GUARDS


def check_spec(model: Any, args: Any, kwargs: Any, spec: Any) -> None:
    """Run the checks that torch's export makes of a spec before it traces."""
    if RELEASE < (2, 5):
        process: Callable[..., Any] = dynamic_shapes._process_dynamic_shapes
        process(model, args, kwargs, spec)
    else:
        combined = dynamic_shapes._combine_args(model, args, kwargs)
        dynamic_shapes._check_dynamic_shapes(combined, spec)


def constraint_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import UserError
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    return UserError, ConstraintViolationError, ValueError


def show_graph_to_dynamo(module: torch.fx.GraphModule) -> None:
    """Tell dynamo which graph module a `forward` belongs to.

    Dynamo copies the `meta` of nodes only if it knows whose generated code it interprets.
    """
    from torch._dynamo.code_context import code_context

    forward = inspect.unwrap(type(module).forward)
    reference = weakref.ref(module)

    def unwrapped() -> torch.fx.GraphModule | None:
        """The module with its own `forward`, since dynamo counts lines from the start of that."""
        found = reference()
        if found is None:
            return None
        view = object.__new__(type(found))
        vars(view).update(vars(found), forward=inspect.unwrap(type(found).forward))
        return view

    context: Any = code_context.get_context(forward.__code__)
    context["orig_graphmodule"] = unwrapped


def buffer_registration_hooks() -> dict[int, Callable[..., Any]]:
    return torch.nn.modules.module._global_buffer_registration_hooks


def keep_guards(program: ExportedProgram, source: ExportedProgram) -> None:
    """Give a derived program the guards of its source.

    Torch carries a loaded program's guards into a derived one only by running them.
    """
    if MODULE_HAS_GUARDS:
        program._guards_code = list(dict.fromkeys(program._guards_code + source._guards_code))


def as_module_resolves(printed: list[str], paths: list[Any], names: Iterable[str]) -> list[str]:
    """The names of inputs after the repairs that `module()` makes to its guards."""
    from torch.export import _unlift

    if not RESOLVES_STAR_ARGS_IN_GUARDS:
        return printed
    signature = Signature([Parameter(name, Parameter.KEYWORD_ONLY) for name in set(names)])
    printed = _unlift._force_ep_signature_match(printed, paths)
    return list(_unlift._force_gm_signature_match(printed, signature))
