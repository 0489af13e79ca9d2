"""Find the line of the user's that a question or an operator stems from."""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from ... import _compat
from . import internals
from .code import unwatched

# The files in which a trace begins. The frames beyond them are the caller's, and not the model's.
_STARTS_OF_A_TRACE = (
    os.path.join(_compat.SHIM_FOLDER, "_specs", "export", "pipeline.py"),
    os.path.join(_compat.SHIM_FOLDER, "_specs", "export", "entries.py"),
    os.path.join(_compat.SHIM_FOLDER, "_calls", "export", "decomposing.py"),
)


def current_line() -> str:
    """Return the user's line that is being interpreted or run, or else the call of export."""
    interpreted = [(each.filename, each.lineno) for each in reversed(internals.model_stack())]
    # A local that held this very frame would make a cycle, with each caller's tensors in it.
    # Collecting that clears their weak references, by which the tracer finds their proxies.
    running = ((each.f_code.co_filename, n) for each, n in traceback.walk_stack(sys._getframe(1)))
    recorded = _frames_in(torch.fx.traceback.get_current_meta().get("stack_trace"))
    return _first_own(interpreted) or _first_own(recorded) or _first_own(running)


def line_of(node: torch.fx.Node) -> str:
    return _first_own(_frames_in(node.meta.get("stack_trace")))


def note_line(create: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Give a new node the line that is running, where torch will find none."""
    node = unwatched(create, *args, **kwargs)
    is_operator = isinstance(node.target, _compat.OpOverload | _compat.HigherOrderOperator)
    if node.op == "call_function" and is_operator and not line_of(node):
        own = list(frames_of_the_model())
        if own and not any(each.f_code.co_name == "forward" for each in own):
            code = own[0].f_code
            line = f'File "{code.co_filename}", line {own[0].f_lineno}, in {code.co_name}\n'
            node.meta["stack_trace"] = line
    return node


def summarise_frames(
    _: Callable[..., Any], frames: Sequence[Mapping[str, Any]], skip: int
) -> traceback.StackSummary:
    """Describe a stack as torch does for each node, but read each line of source only once."""
    places = ((each["filename"], each["line"], each["name"]) for each in reversed(frames[skip:]))
    return traceback.StackSummary(itertools.starmap(_summary_of, places))


@functools.lru_cache(4096)
def _summary_of(filename: str, line: int, name: str) -> traceback.FrameSummary:
    return traceback.FrameSummary(filename, line, name)


forget_lines = _summary_of.cache_clear  # a file may be edited between two traces


def frames_of_the_model() -> Iterator[FrameType]:
    """Yield the user's frames within the trace, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename not in _STARTS_OF_A_TRACE:
        if internals.is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _frames_in(stack_trace: str | None) -> list[tuple[str, str]]:
    return re.findall(r'File "(.+?)", line (\d+)', stack_trace or "")[::-1]


def _first_own(frames: Iterable[tuple[str, object]]) -> str:
    return next((f"{file}:{number}" for file, number in frames if internals.is_users(file)), "")
