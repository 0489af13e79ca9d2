"""Which classes can be a leaf of a program's inputs or results, and what to do about the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import torch

from ..._errors import Problems
from . import internals
from .tree import Kind, TreeNode


def refuse_unregistered(leaves: Iterable[TreeNode], problems: Problems) -> None:
    """Add a problem for each leaf whose class has to be registered as a pytree node."""
    for leaf in leaves:
        if leaf.kind is Kind.CONSTANT and not _is_exportable(leaf.value):
            cls = type(leaf.value)
            problems.add(
                leaf.path, f"{cls.__qualname__} is not registered; {_how_to_register(cls)}"
            )


def _is_exportable(value: object) -> bool:
    if value is None or isinstance(value, int | float | str | torch.nn.Module):
        return True
    # Torch decides about its own classes.
    return _library(type(value)) == "torch" or internals.is_opaque_type(type(value))


def _how_to_register(cls: type) -> str:
    name = cls.__qualname__
    if dataclasses.is_dataclass(cls):
        return f"call torch.export.register_dataclass({name})"
    if _library(cls) != "transformers":
        return f"call torch.utils._pytree.register_pytree_node({name}, flatten_fn, unflatten_fn)"
    if name == "DynamicCache":
        return "call transformers.integrations.executorch.register_dynamic_cache_export_support()"
    return f"call transformers.exporters.exporter_dynamo.register_pytree_node({name})"


def _library(cls: type) -> str:
    return cls.__module__.partition(".")[0]
