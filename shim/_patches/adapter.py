"""What a `FlatArgsAdapter` is given: the arguments that it was written for, and its metadata."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram, FlatArgsAdapter
from torch.utils import _pytree as pytree

from ._types import Original

_LATER_ARGUMENTS = frozenset({"metadata", "obj"})


def bridge(
    init: Original, module: Any, export_module: ExportedProgram, *args: Any, **kwargs: Any
) -> None:
    init(module, export_module, *args, **kwargs)
    adapter = module.flat_args_adapter
    if adapter is not None and _takes(adapter.adapt) not in (None, _takes(FlatArgsAdapter.adapt)):
        module.flat_args_adapter = _Bridge(adapter, export_module.graph_module.meta)


def unshare_metadata(
    init: Original, module: Any, export_module: ExportedProgram, *args: Any, **kwargs: Any
) -> None:
    """Torch offers the module to its adapter by storing it in the program's own `meta`."""
    init(module, export_module, *args, **kwargs)
    module.meta = dict(module.meta)
    export_module.graph_module.meta.pop("unflattened_module", None)


def _takes(adapt: Original) -> frozenset[str] | None:
    """Which of the later arguments it takes, or None if it takes whatever it gets."""
    parameters = inspect.signature(adapt).parameters
    named = _LATER_ARGUMENTS.intersection(parameters)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any and not named else named


@dataclass
class _Bridge:
    adapter: Any
    metadata: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name == "adapter" or name.startswith("__"):  # asked for while it is being copied
            raise AttributeError(name)
        return getattr(self.adapter, name)

    def adapt(self, target_spec: Any, input_spec: Any, input_args: list[Any], **later: Any) -> Any:
        later.setdefault("metadata", self.metadata)
        if "obj" not in later:
            later["obj"], _ = pytree.tree_unflatten(input_args, input_spec)
        wanted = {name: later[name] for name in _takes(self.adapter.adapt) or ()}
        return self.adapter.adapt(target_spec, input_spec, input_args, **wanted)
