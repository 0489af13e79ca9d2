"""Let a program be called the way that its model can be, and never drop part of a call."""

from __future__ import annotations

import logging
from collections import namedtuple
from typing import Any

import torch
from torch.export import ExportedProgram

from .._structure.call import bind
from .._structure.conform import Arguments, conform_or_raise
from .._structure.errors import CallError
from .._structure.outline import fits, outline
from .._structure.program import exported_call, has_call, remember_signature
from ._types import Original

_log = logging.getLogger("shim")

_PLAIN = (None, list, tuple, namedtuple, dict)


def record_signature(
    export: Original, mod: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    program = export(mod, args, kwargs, *rest, **options)
    remember_signature(program, bind(mod, args, kwargs).signatures[-1])
    return program


def check_module(
    module_of: Original, program: ExportedProgram, /, *args: Any, **kwargs: Any
) -> Any:
    module = module_of(program, *args, **kwargs)
    if has_call(program):
        _check_first(module, _CallCheck(program))
    return module


def check_copy(deepcopy: Original, module: Any, memo: dict[int, Any]) -> Any:
    copy = deepcopy(module, memo)
    if check := getattr(type(module), "_shim_check", None):
        _check_first(copy, check)
    return copy


def check_unflattened(
    init: Original, module: Any, export_module: ExportedProgram, *args: Any, **kwargs: Any
) -> None:
    init(module, export_module, *args, **kwargs)
    if has_call(export_module):
        module.register_forward_pre_hook(_CallCheck(export_module), with_kwargs=True)


def _check_first(module: torch.fx.GraphModule, check: _CallCheck) -> None:
    """Each graph module has a class of its own. A pre-hook would cost a bare copy twice as much."""
    cls: Any = type(module)
    cls._shim_check, cls._call_impl = check, _checked_call


def _checked_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if repaired := module._shim_check(module, args, kwargs):
        args, kwargs = repaired
    return torch.nn.Module._call_impl(module, *args, **kwargs)


class _CallCheck:
    """Returns repaired arguments, as a forward pre-hook does, or None for a call that is right."""

    def __init__(self, program: ExportedProgram) -> None:
        import torch._dynamo

        self.call = exported_call(program)
        self.in_spec = program.call_spec.in_spec
        self.count = len(self.call.arguments) - len(self.call.keywords)
        self.keywords = list(self.call.keywords)
        self.outline = outline(self.call.arguments)
        # Dynamo may inline the check into a caller, but must not compile any of it as a frame of
        # its own. A node's `flatten_fn` is not ours to mark, so that takes the slower `disable`.
        for function in (_checked_call, _CallCheck.__call__, _CallCheck._fits, fits):
            torch._dynamo.eval_frame.skip_code(function.__code__)
        self.plain = all(node.type in _PLAIN for node in self.call.nodes())
        self.check_outside_dynamo = torch._dynamo.disable(self._check)

    def __deepcopy__(self, memo: dict[int, Any]) -> _CallCheck:
        return self

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (self.plain or torch.compiler.is_dynamo_compiling()) and self._fits(args, kwargs):
            return None
        return self.check_outside_dynamo(module, args, kwargs)

    def _fits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            len(args) == self.count
            and list(kwargs) == self.keywords
            and fits(self.outline, (*args, *kwargs.values()))
        )

    def _check(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._fits(args, kwargs):
            return None
        if not getattr(module, "validate_inputs", True):
            return None
        if isinstance(module, torch.fx.GraphModule):
            info = getattr(module.graph._codegen, "pytree_info", None)
            if info is None or info.in_spec != self.in_spec:  # a pass has given it other inputs
                return None
        try:
            repaired = conform_or_raise(self.call, args, kwargs)
        except CallError:
            if getattr(module, "flat_args_adapter", None) is None:
                raise
            return None
        _log.debug("brought a call into the structure of the exported program")
        return repaired
