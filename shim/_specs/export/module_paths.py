"""Mend the module paths that strict export leaves as Python source, such as `L['fn'].body`.

Torch rewrites them only where `forward` is the user's own and calls its module `self`.
"""

from __future__ import annotations

import re

import torch
from torch.export import ExportedProgram

from ..._compat import nodes_in
from ..._patches.steps import step


@step("module-paths")
def normalise(program: ExportedProgram, model: torch.nn.Module) -> None:
    """Rewrite each node's `nn_module_stack` with dotted paths."""
    modules = None
    for node in nodes_in(program.graph_module):
        stack = node.meta.get("nn_module_stack") or {}
        if any("L[" in path for path, _ in stack.values()):
            modules = modules or dict(model.named_modules(remove_duplicate=False))
            by_path: dict[str, tuple[str, object]] = {}
            for key, (path, cls) in stack.items():
                # What is not found in the model is a module among the inputs.
                found = type(modules.get(dotted(path)))
                is_own = cls in (found, f"{found.__module__}.{found.__qualname__}")
                by_path.setdefault(dotted(path) if is_own else path, (key, cls))
            node.meta["nn_module_stack"] = {key: (at, cls) for at, (key, cls) in by_path.items()}


def dotted(path: str) -> str:
    """Turn `getattr(L['fn'].body, '0')` into `body.0`."""
    _, found, below = path.partition("L[")
    names = re.findall(r"\w+", below)[1:]
    return ".".join(name for name in names if name != "_modules") if found else path
