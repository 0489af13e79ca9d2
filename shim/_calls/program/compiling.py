"""Run a program's check where dynamo may be tracing the caller.

Dynamo cannot trace the check. So a correct call is checked once for each compilation, on dynamo's
fake tensors, and any other is a graph break.
"""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ... import _compat
from ..._errors import StructureError, with_torchs_words
from ..._specs.arguments.call import Arguments
from ..._specs.arguments.tree import Kind
from ..sizes import capture
from . import groups
from .calls import CallCheck

_CHECKS: weakref.WeakValueDictionary[str, CallCheck] = weakref.WeakValueDictionary()


class TraceableCheck:
    """A `CallCheck` that can be called from code that dynamo traces."""

    def __init__(self, check: CallCheck) -> None:
        from torch._dynamo.comptime import comptime

        self.check = check
        self.key = uuid.uuid4().hex
        self.comptime = comptime
        self.is_sized = [leaf.kind is Kind.TENSOR for leaf in check.leaves]
        self.outside_dynamo = _compat.outside_dynamo(check.check)
        _CHECKS[self.key] = check
        _compat.never_compile(_call_passes.__code__, leaves_pass.__code__)

    def __call__(
        self, args: tuple[object, ...], kwargs: dict[str, object], sizes: bool, *for_words: Any
    ) -> Arguments:
        if torch.compiler.is_dynamo_compiling() and _call_passes(self, args, kwargs, sizes):
            return args, kwargs
        return self.outside_dynamo(args, kwargs, sizes, *for_words)


def _call_passes(
    traceable: TraceableCheck, args: tuple[object, ...], kwargs: dict[str, object], sizes: bool
) -> bool:
    leaves = traceable.check.leaves_of(args, kwargs)
    return leaves is not None and leaves_pass(traceable, leaves, sizes)


def leaves_pass(traceable: TraceableCheck, leaves: Sequence[object], sizes: bool) -> bool:
    """Return whether the leaves pass while dynamo traces this. After a graph break it says no."""
    if not (torch.compiler.is_dynamo_compiling() and traceable.check.has_constants(leaves)):
        return False
    if sizes and traceable.check.is_whole:
        key = traceable.key  # noqa: F841
        sized = [leaf if traceable.is_sized[at] else None for at, leaf in enumerate(leaves)]  # noqa: F841
        traceable.comptime(_check_traced_leaves)
    return True


def _check_traced_leaves(frame: Any) -> None:
    """Check the leaves among the locals of the frame that dynamo is tracing."""
    check = _CHECKS[frame.get_local("key").as_python_constant()]
    leaves = [
        each.node.meta["example_value"] if isinstance(each, torch.fx.Proxy) else each
        for each in frame.get_local("sized").as_proxy()
    ]
    try:
        names = groups.find(check.rank) if check.rank and not capture.current.get() else {}
        if any(old != new for old, new in names.items()):
            frame.graph_break("the program's process groups have other names here")
        check.check_aliases(leaves)
        check.check_leaves(leaves, is_plain=True)
    except StructureError as refusal:
        torch_check = functools.partial(_compat.check_sizes, check.program, leaves)
        frame.graph_break(str(with_torchs_words(refusal, torch_check)))
