"""The private names of torch that only this folder needs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree


def take_input_check(module: torch.fx.GraphModule) -> Callable[..., Any] | None:
    """Remove the pre-hook in which torch checks the inputs of `module()`, and return it."""
    from torch.export._unlift import _check_input_constraints_pre_hook as check

    for key, hook in module._forward_pre_hooks.items():
        if hook is check:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
            found: Callable[..., Any] = hook
            return found
    return None


def check_sizes_of_unflattened(module: Any, args: object, kwargs: object) -> None:
    """Run torch's own check of an unflattened module, without the call that follows it."""
    from torch._export.utils import _check_input_constraints_for_graph as check

    inputs = pytree.tree_leaves_with_path((args, kwargs))
    check(module.input_placeholders, inputs, module.range_constraints)


def without_tensors(program: ExportedProgram) -> ExportedProgram:
    """Copy a program's description, which keeps neither its weights nor its example alive."""
    copied = copy.copy(program)
    copied._state_dict = {}
    copied._constants = {}
    copied._example_inputs = None
    return copied


def with_values(
    program: ExportedProgram, state_dict: dict[str, Any], constants: dict[str, Any]
) -> ExportedProgram:
    """Return a copy of a program that holds other weights and constants."""
    copied = copy.copy(program)
    copied._state_dict = state_dict
    copied._constants = constants
    return copied
