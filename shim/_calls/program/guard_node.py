"""The check of sizes as a node of `module()`'s graph, where an fx pass keeps it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _compat
from ..._errors import StructureError
from .calls import has_proxy
from .compiling import TraceableCheck, leaves_pass
from .standalone import StandaloneCheck


class GuardsFn(torch.nn.Module):
    """Takes the place of torch's module of this name, and is called with the flat inputs."""

    _is_impure = True  # it returns nothing, and must outlive dead code elimination

    def __init__(self, traceable: TraceableCheck, torch_guards: Callable[..., Any]) -> None:
        super().__init__()
        self.traceable = traceable
        self.torch_guards = torch_guards
        self.outside_dynamo = _compat.outside_dynamo(_check)

    def forward(self, *leaves: object) -> None:
        if not (torch.compiler.is_dynamo_compiling() and leaves_pass(self.traceable, leaves, True)):
            self.outside_dynamo(self, leaves)
        if not self.traceable.check.replaces_torch_checks:
            self.torch_guards(*leaves)

    def __deepcopy__(self, memo: dict[int, Any]) -> GuardsFn:
        return GuardsFn(self.traceable, self.torch_guards)

    def __reduce__(self) -> tuple[Any, ...]:
        text = StandaloneCheck.text_of(self.traceable.check)
        return StandaloneCheck, (text,)


class _Unchecked(torch.nn.Module):
    """What stands for the check in the pickles that format version 4 and earlier ones wrote."""

    def forward(self, *leaves: object) -> None:
        pass


def _check(node: GuardsFn, leaves: Sequence[object]) -> None:
    if has_proxy(leaves):  # only torch's guards can be written into a graph
        node.torch_guards(*leaves)
        return
    check = node.traceable.check
    try:
        check.check_leaves(leaves)
    except StructureError as refusal:
        raise check.with_torchs_words(refusal, lambda: node.torch_guards(*leaves), leaves) from None
