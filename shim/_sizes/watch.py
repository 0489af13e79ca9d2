"""Note what is asked about sizes while a model is traced, and who asks.

Torch's guards are no substitute: they mix the model's questions with those of operators, and
lack whatever torch can answer from its assumption that no size is 1.
"""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .. import _torch
from .._torch import SHIM_FOLDER, TORCH_FOLDER, Original
from .contract import Contract
from .expressions import Shapes

if TYPE_CHECKING:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv


class Question(NamedTuple):
    shape_env: ShapeEnv
    expr: sympy.Basic
    answer: Any


@dataclass
class Watch:
    is_decomposing: bool = False
    decided: dict[Question, str] = field(default_factory=dict)  # with the model's line
    replaced: dict[sympy.Symbol, str] = field(default_factory=dict)  # with the model's line
    fixed: dict[tuple[str, int], str] = field(default_factory=dict)  # by torch's name and value
    dropped: list[tuple[torch.fx.Node, Any, Any]] = field(default_factory=list)  # args, kwargs
    called: list[tuple[Contract, Shapes]] = field(default_factory=list)  # programs in the model

    def note_unused(self, nodes: Iterable[torch.fx.Node]) -> None:
        """These count as dropped already, since saving or unflattening may drop them."""
        unused: set[torch.fx.Node] = set()
        for node in reversed(list(nodes)):
            if (
                node.op == "call_function"
                and unused.issuperset(node.users)
                and not node.is_impure()
            ):
                unused.add(node)
                self.dropped.append((node, node.args, node.kwargs))


current: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """The hooks exist only meanwhile, so that they cost `torch.compile` nothing."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    _torch.hide_from_blame(__file__)
    with ExitStack() as undo:
        if current.get() is None:
            for name in _torch.SIZE_QUESTIONS:
                _hook(ShapeEnv, name, _noting_questions, undo)
            _hook(torch.fx.Graph, "erase_node", _noting_dropped_nodes, undo)
        undo.callback(current.reset, current.set(watch))
        yield


def _hook(owner: type, name: str, wrap: Callable[[Original], Original], undo: ExitStack) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(wrap(original)))
    undo.callback(setattr, owner, name, original)


def _noting_questions(ask: Original) -> Original:
    def noted(shape_env: ShapeEnv, orig_expr: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        replaced = len(shape_env.replacements)
        answer = ask(shape_env, orig_expr, *args, **kwargs)
        if (orig_expr.args or orig_expr.is_Symbol) and (watch := current.get()):
            frame = sys._getframe(1)
            if _binds(watch, orig_expr, frame):
                question = Question(shape_env, orig_expr, answer)
                if question not in watch.decided:
                    watch.decided[question] = _model_line(frame)
            if len(shape_env.replacements) > replaced:
                _note_replacements(watch, shape_env, replaced, _model_line(frame))
        return answer

    return noted


def _noting_dropped_nodes(erase: Original) -> Original:
    def noted(graph: torch.fx.Graph, to_erase: torch.fx.Node) -> Any:
        if (watch := current.get()) and to_erase.op == "call_function":
            watch.dropped.append((to_erase, to_erase.args, to_erase.kwargs))  # erasing clears them
        return erase(graph, to_erase)

    return noted


def _note_replacements(watch: Watch, shape_env: ShapeEnv, known: int, line: str) -> None:
    for symbol in list(shape_env.replacements)[known:]:
        watch.replaced[symbol] = line
        if (value := shape_env.replacements[symbol]).is_Integer:
            for source in shape_env.var_to_sources.get(symbol, [])[:1]:
                watch.fixed[_torch.source_name(source), int(value)] = line


def _binds(watch: Watch, expr: sympy.Basic, frame: Any) -> bool:
    """Whether the answer gets built into the graph. An operator in it will ask again."""
    relay = None
    while (file := _in_torch(frame.f_code.co_filename)) in _RELAYS:
        relay, frame = file, frame.f_back
    if (caller := frame.f_back) and file == _torch.HELPS_DECOMPOSITIONS:
        above = _in_torch(caller.f_code.co_filename)
        file = above if above.startswith(_torch.DECOMPOSITIONS) else file
    if not (expr.is_Relational or expr.is_Boolean) or expr.is_Symbol:
        binds = True  # a plain number was made of a size, and may end up anywhere
    elif relay == _torch.CALLED_FROM_CPP:
        binds = False
    else:
        binds = _is_traced_code(file, watch.is_decomposing)
    return binds and not _is_computing_shapes(frame)


_RELAYS = frozenset([*_torch.PASSES_QUESTIONS_ON, __file__])


@functools.cache
def _in_torch(filename: str) -> str:
    """The path below torch's folder. Any other file keeps its whole path."""
    return (
        filename[len(TORCH_FOLDER) :].replace(os.sep, "/")
        if filename.startswith(TORCH_FOLDER)
        else filename
    )


@functools.cache
def _is_traced_code(file: str, is_decomposing: bool) -> bool:
    if file.startswith(_torch.ASKS_FOR_THE_MODEL):
        return file != _torch.WRAPS_TRACED_VALUES
    if is_decomposing and file.startswith(_torch.DECOMPOSITIONS):
        return True
    return not file.startswith(_torch.ASKS_FOR_ITSELF)


def _is_computing_shapes(frame: FrameType | None) -> bool:
    """Even a user's code is an operator's, if a fake tensor is running it."""
    while frame and _in_torch(frame.f_code.co_filename) != _torch.COMPUTES_SHAPES:
        frame = frame.f_back
    return frame is not None


def _model_line(frame: FrameType) -> str:
    interpreted = [(each.filename, each.lineno) for each in reversed(_torch.model_stack())]
    for filename, number in interpreted:
        if not filename.startswith((TORCH_FOLDER, SHIM_FOLDER)):
            return f"{filename}:{number}"
    nearest = interpreted[:1]
    for each, number in traceback.walk_stack(frame):
        filename = each.f_code.co_filename
        if interpreted or _in_torch(filename) in _torch.STARTS_TRACING:
            break
        if not filename.startswith((TORCH_FOLDER, SHIM_FOLDER, "<eval_with_key")):
            return f"{filename}:{number}"
        if _in_torch(filename).startswith(_torch.HOLDS_MODELS):
            nearest.append((filename, number))
    return ":".join(map(str, nearest[0])) if nearest else ""
