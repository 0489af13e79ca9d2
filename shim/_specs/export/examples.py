"""What torch is given in place of the caller's tensors and model."""

from __future__ import annotations

import logging
from typing import Any

import torch

from ..._patches.steps import step, unchanged
from ..arguments.tensors import resized, tensors_in, twin
from ..arguments.tree import TreeNode
from .state import Export

_log = logging.getLogger("shim")


def replacements(export: Export) -> dict[TreeNode, torch.Tensor]:
    """Return tensors to trace in place of the caller's: enlarged ones, and copies of repeats."""
    sizes: dict[TreeNode, dict[int, int]] = {}
    for axis, size in export.enlarged.items():
        sizes.setdefault(axis.node, {})[axis.index] = size
    new = {node: resized(node.value, sizes[node]) for node in sizes}
    return _with_copies_of_repeated(new, export)


@step("aliased-examples", otherwise=unchanged)
def _with_copies_of_repeated(
    replaced: dict[TreeNode, torch.Tensor], export: Export
) -> dict[TreeNode, torch.Tensor]:
    """Add a copy of each example that is also an earlier example or a weight of the model.

    The tracers tell tensors apart by identity, and would make one input of the two.
    """
    new = dict(replaced)
    seen = set(map(id, tensors_in(export.model)))
    for node in export.call.tensors():
        if id(node.value) in seen and node not in new:
            _log.debug("%s: %s: copied, because it is used twice", export.call.title, node.path)
            new[node] = twin(node.value)
        seen.add(id(node.value))
    return new


class _Uncompiled(torch.nn.Module):
    """Calls a module that it holds under the name that `torch.compile` gives it."""

    _orig_mod: Any

    def forward(self, *args: object, **kwargs: object) -> Any:
        return self._orig_mod(*args, **kwargs)


@step("compiled-module", otherwise=unchanged)
def uncompiled(compiled: torch.nn.Module) -> torch.nn.Module:
    """Unwrap a compiled module, but keep its hooks and the names that strict export would give."""
    module = _Uncompiled()
    module._orig_mod = compiled._orig_mod
    module.__dict__ |= {name: each for name, each in vars(compiled).items() if "_hook" in name}
    return module
