"""The private names of torch that only this folder needs."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch
from torch.export import ExportedProgram

from ..._compat import MODULE_HAS_GUARDS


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
        """Give the module its own `forward` back, since dynamo counts lines from its start."""
        found = reference()
        if found is None:
            return None
        view = object.__new__(type(found))
        vars(view).update(vars(found), forward=inspect.unwrap(type(found).forward))
        return view

    context: Any = code_context.get_context(forward.__code__)
    context["orig_graphmodule"] = unwrapped


def keep_guards(program: ExportedProgram, source: ExportedProgram) -> None:
    """Give a derived program the guards of its source.

    Torch carries a loaded program's guards into a derived one only by running them.
    """
    if MODULE_HAS_GUARDS:
        program._guards_code = list(dict.fromkeys(program._guards_code + source._guards_code))
