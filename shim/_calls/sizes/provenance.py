"""Follow what the tensors of a trace were made from, by their storages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import torch

# Identifies memory. A traced tensor and its views have the same number.
Storage = int

_Note = TypeVar("_Note")


@dataclass(eq=False, slots=True)
class Origin(Generic[_Note]):
    """A node of a graph of provenance: what is noted of a tensor, and what that follows from."""

    note: _Note
    # Each source has a flag that says whether an exact read of this tensor is one of the source.
    sources: list[tuple[Origin[_Note], bool]] = field(default_factory=list)


class Read(NamedTuple):
    """How the model has seen a dtype or a layout: exactly or only in part, and on which line."""

    is_exact: bool
    line: str


def reached_by(reads: Iterable[tuple[Origin[_Note], Read]]) -> Iterator[tuple[_Note, Read]]:
    """Yield the note of each origin that a read depends on, and how much it sees there."""
    visited: set[tuple[Origin[_Note], bool]] = set()
    for last, read in reads:
        pending = [(last, read.is_exact)]
        while pending:
            origin, is_exact = pending.pop()
            if (origin, is_exact) not in visited:
                visited.add((origin, is_exact))
                pending += [(each, is_exact and exactly) for each, exactly in origin.sources]
                yield origin.note, Read(is_exact, read.line)


def storages_in(value: object) -> list[Storage]:
    return list(map(storage_of, tensors_in(value)))


def tensors_in(value: object) -> list[torch.Tensor]:
    """Return the tensors in containers, in dynamo's nodes and in tensor subclasses."""
    if isinstance(value, torch.fx.Node):
        return tensors_in(value.meta.get("example_value"))
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for each in items for tensor in tensors_in(each)]
    if not isinstance(value, torch.Tensor):
        return []
    if not hasattr(value, "__tensor_flatten__"):
        return [value]
    # With torch functions enabled, the tracer would record the reads of inner tensors.
    with torch._C.DisableTorchFunction():
        return tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])


def storage_of(tensor: torch.Tensor) -> Storage:
    with torch._C.DisableTorchFunction():
        try:
            return int(getattr(tensor, "elem", tensor).untyped_storage()._cdata)
        except (RuntimeError, NotImplementedError):  # a sparse or a batched tensor has none
            return 0
