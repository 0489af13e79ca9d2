"""Find the line of the user's that a question or an operator stems from."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable

import torch

from .. import _torch


def current_line() -> str:
    """Of the code that is being interpreted, or else run. At worst it is the call of export."""
    interpreted = [(each.filename, each.lineno) for each in reversed(_torch.model_stack())]
    running = ((each.f_code.co_filename, n) for each, n in traceback.walk_stack(sys._getframe()))
    recorded = _frames_in(torch.fx.traceback.get_current_meta().get("stack_trace"))
    return _first_own(interpreted) or _first_own(recorded) or _first_own(running)


def line_of(node: torch.fx.Node) -> str:
    return _first_own(_frames_in(node.meta.get("stack_trace")))


def _frames_in(stack_trace: str | None) -> list[tuple[str, str]]:
    return re.findall(r'File "(.+?)", line (\d+)', stack_trace or "")[::-1]


def _first_own(frames: Iterable[tuple[str, object]]) -> str:
    return next((f"{file}:{number}" for file, number in frames if _torch.is_users(file)), "")
