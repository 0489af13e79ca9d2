"""Export the module inside a compiled one, under the names that strict export gives its weights."""

from __future__ import annotations

from typing import Any

import torch

from .._structure.call import is_compiled
from ._types import Original


class _Uncompiled(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._orig_mod = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)


def bypass_compiler(export: Original, mod: Any, *rest: Any, **options: Any) -> Any:
    if is_compiled(mod) and not options.get("strict", True):
        mod = _Uncompiled(mod._orig_mod)
    return export(mod, *rest, **options)
