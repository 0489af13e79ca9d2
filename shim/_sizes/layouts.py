"""Find the forgiven answers that bind after all, because the model can see what they decided.

A replay checks shapes, and not strides or which tensors share their memory. The model sees those
if it reads a layout, or if it writes to a tensor that may be a view or a copy of another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from .shape_env import Answer

Storage = int  # the same for a traced tensor and its views


@dataclass(eq=False, slots=True)
class _Origin:
    """A call that made a storage or a view of it, after the calls that its layout depends on."""

    answers: Sequence[Answer]
    chooses_a_layout: bool
    earlier: list[_Origin]


@dataclass(eq=False)
class _ViewOrCopy:
    origin: _Origin
    line: str
    values: object  # kept alive, so that no other storage gets their addresses


class Layouts:
    def __init__(self) -> None:
        self._origins: dict[Storage, _Origin] = {}
        self._unwritten: dict[Storage, list[_ViewOrCopy]] = {}
        self._seen: list[tuple[_Origin, str, bool]] = []  # the line, and whether it was read there

    def note_call(
        self,
        arguments: object,
        result: object,
        answers: Sequence[Answer],
        *,
        chooses_a_layout: bool,
        is_contiguous: bool,
    ) -> None:
        """Note what decided a result's layout. With `is_contiguous`, its arguments' did not."""
        given = storages_in(arguments)
        for storage in storages_in(result):
            sources = [storage] if storage in given else [] if is_contiguous else given
            own = [] if is_contiguous else answers
            self._origins[storage] = _Origin(own, chooses_a_layout, self._origins_of(sources))

    def note_view_or_copy(
        self, source: object, result: object, answers: Sequence[Answer], line: str
    ) -> None:
        origin = _Origin(answers, True, self._origins_of(storages_in(source)))
        for storage in storages_in((source, result)):
            self._unwritten.setdefault(storage, []).append(
                _ViewOrCopy(origin, line, (source, result))
            )

    def note_write(self, written: object) -> None:
        for storage in storages_in(written):
            self._seen += [(x.origin, x.line, False) for x in self._unwritten.pop(storage, ())]

    def note_read(self, tensor: object, line: str, answers: Sequence[Answer] = ()) -> None:
        origin = _Origin(answers, True, self._origins_of(storages_in(tensor)))
        self._seen.append((origin, line, True))

    def visible_answers(self) -> Iterator[tuple[Answer, str]]:
        """The forgiven answers that a read of a layout or a write can see.

        A read sees all that went into a layout. A write sees only the choices of one.
        """
        visited: set[tuple[_Origin, bool]] = set()
        for last, line, is_read in self._seen:
            pending = [last]
            while pending:
                origin = pending.pop()
                if (origin, is_read) not in visited:
                    visited.add((origin, is_read))
                    pending += origin.earlier
                    if is_read or origin.chooses_a_layout:
                        yield from ((answer, line) for answer in origin.answers)

    def _origins_of(self, storages: Sequence[Storage]) -> list[_Origin]:
        return [self._origins[each] for each in storages if each in self._origins]


def storages_in(value: object) -> list[Storage]:
    """The storages of the tensors in containers, in dynamo's nodes and in tensor subclasses."""
    if isinstance(value, torch.fx.Node):
        return storages_in(value.meta.get("example_value"))
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [storage for each in items for storage in storages_in(each)]
    if not isinstance(value, torch.Tensor):
        return []
    if hasattr(value, "__tensor_flatten__"):
        return storages_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    with torch._C.DisableTorchFunction():
        try:
            return [getattr(value, "elem", value).untyped_storage()._cdata]
        except (RuntimeError, NotImplementedError):  # a sparse or a batched tensor has none
            return [0]
