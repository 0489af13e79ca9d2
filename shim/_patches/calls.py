"""Let a program be called the way that its model can be, and never drop part of a call."""

from __future__ import annotations

import logging
from collections import namedtuple
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._structure.call import bind
from .._structure.conform import Arguments, conform_or_raise, is_opaque, was_none
from .._structure.errors import CallError
from .._structure.program import exported_call, remember_signature
from .._structure.tree import Node
from ._types import Original

_log = logging.getLogger("shim")

# A node's class, its length, its context, and the outline of each child that needs a look.
_Outline = tuple[Any, int, Any, tuple[tuple[int, Any], ...]]


def record_signature(
    export: Original, mod: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    program = export(mod, args, kwargs, *rest, **options)
    remember_signature(program, bind(mod, args, kwargs).signatures[-1])
    return program


def check_module(
    module_of: Original, program: ExportedProgram, /, *args: Any, **kwargs: Any
) -> Any:
    return _hooked(module_of(program, *args, **kwargs), _CallCheck(program))


def check_copy(deepcopy: Original, module: Any, memo: dict[int, Any]) -> Any:
    copy = deepcopy(module, memo)
    hooks = [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _CallCheck)]
    return _hooked(copy, hooks[0]) if hooks else copy


def check_unflattened(
    init: Original, module: Any, export_module: ExportedProgram, *args: Any, **kwargs: Any
) -> None:
    init(module, export_module, *args, **kwargs)
    _hooked(module, _CallCheck(export_module))


def _hooked(module: Any, check: _CallCheck) -> Any:
    module.register_forward_pre_hook(check, prepend=True, with_kwargs=True)
    return module


class _CallCheck:
    """A forward pre-hook. A call that is already right only pays for a look at its containers."""

    def __init__(self, program: ExportedProgram) -> None:
        import torch._dynamo

        self.call = exported_call(program)
        self.in_spec = program.call_spec.in_spec
        self.count = len(self.call.arguments) - len(self.call.keywords)
        self.keywords = list(self.call.keywords)
        self.branches = _branches(self.call.arguments)
        # Dynamo may inline the hook into a caller, but must not compile it as a frame of its own.
        torch._dynamo.eval_frame.skip_code(_CallCheck.__call__.__code__)
        self.check_outside_dynamo = torch._dynamo.disable(self._check)

    def __deepcopy__(self, memo: dict[int, Any]) -> _CallCheck:
        return self

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() and self._fits(args, kwargs):
            return None
        return self.check_outside_dynamo(module, args, kwargs)

    def _fits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            len(args) == self.count
            and list(kwargs) == self.keywords
            and _all_fit(self.branches, (*args, *kwargs.values()))
        )

    def _check(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._fits(args, kwargs):
            return None
        if isinstance(module, torch.fx.GraphModule):
            # A pass may have given the graph other inputs, or the user turned the checks off.
            info = getattr(module.graph._codegen, "pytree_info", None)
            if not (
                info and info.in_spec == self.in_spec and getattr(module, "validate_inputs", True)
            ):
                return None
        try:
            repaired = conform_or_raise(self.call, args, kwargs)
        except CallError:
            if getattr(module, "flat_args_adapter", None) is None:
                raise
            return None
        _log.debug("brought a call into the structure of the exported program")
        return repaired


def _branches(nodes: tuple[Node, ...]) -> tuple[tuple[int, Any], ...]:
    return tuple(
        (index, _outline(node))
        for index, node in enumerate(nodes)
        if was_none(node) or not (node.type is None or is_opaque(node))
    )


def _outline(node: Node) -> _Outline:
    cls = (
        type(None) if node.type is None else node.context if node.type is namedtuple else node.type
    )
    return cls, len(node.children), node.context, _branches(node.children)


def _all_fit(branches: tuple[tuple[int, _Outline], ...], values: Any) -> bool:
    for index, (cls, count, context, below) in branches:
        value = values[index]
        if type(value) is not cls:
            return False
        if value is None:
            continue
        if cls is dict:
            if list(value) != context:
                return False
            value = list(value.values())
        elif cls is not tuple and cls is not list and cls is not context:
            value, found = pytree.SUPPORTED_NODES[cls].flatten_fn(value)
            value = list(value)
            if found != context:
                return False
        if len(value) != count or (below and not _all_fit(below, value)):
            return False
    return True
