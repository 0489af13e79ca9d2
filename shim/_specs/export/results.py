"""Note what the model returns while it is traced. No tracer shows the result that it choked on."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ... import _compat
from ..._patches import is_in_force, patcher
from .state import Export, current


@contextmanager
def noted(export: Export) -> Iterator[None]:
    """Keep in `export.results` what the model returns within the block."""

    def note(module: torch.nn.Module, args: object, result: object) -> None:
        if current.get() is export:
            export.results[:] = [result]

    if not (export.runs_its_hooks() and is_in_force("unknown-results")):
        with patcher.hooked("unknown-results"):
            yield
    else:
        with export.model.register_forward_hook(note):
            yield


def note_outermost(
    finish: Callable[..., Any], graph: object, tx: Any, /, *args: object, **kwargs: object
) -> object:
    """Note the result of the frame that dynamo compiles."""
    _note(tx, lambda: tx.stack[-1])
    return finish(graph, tx, *args, **kwargs)


def note_inlined(run: Callable[..., Any], tx: Any, /) -> None:
    """Note the result of a function that dynamo has inlined."""
    run(tx)
    _note(tx, lambda: tx.symbolic_result)


def _note(tx: Any, result: Callable[[], Any]) -> None:
    export = current.get()
    if export:
        # The result only serves to word another error, so failing to find it is no error.
        with suppress(Exception):
            if tx.f_code is inspect.unwrap(export.model.forward).__code__:
                export.results[:] = [_outline(result())]


def _outline(variable: Any) -> Any:
    """Return the containers and the user's objects that one of dynamo's variables stands for."""
    from torch._dynamo import variables

    if isinstance(variable, variables.ConstDictVariable):
        return {key.vt.as_python_constant(): _outline(each) for key, each in variable.items.items()}
    if isinstance(variable, variables.BaseListVariable):
        return list(map(_outline, variable.items))
    is_object = isinstance(variable, variables.UserDefinedObjectVariable)
    is_node = is_object and _compat.node_type(variable.value) in pytree.SUPPORTED_NODES
    return variable.value if is_object and not is_node else None
