"""Find the forgiven answers that bind after all, because the model can see what they decided.

A replay checks shapes, and not strides or which tensors share their memory. The model sees those
if it reads a layout, or if it writes to a tensor that may be a view or a copy of another.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

import torch

from .code import CodeThatRan
from .shape_env import Answer

# Identifies memory. A traced tensor and its views have the same number.
Storage = int
_COPIES = torch.ops.aten.clone.default, torch.ops.aten._to_copy.default


@dataclass(eq=False, slots=True)
class _Origin:
    """A call that made a storage or a view of it, after the calls that its layout depends on."""

    answers: Sequence[Answer]
    choosing: Sequence[Answer]  # the answers that chose among layouts
    earlier: list[_Origin]
    root: Storage | None = None  # for a storage that no call has made, such as an input's


@dataclass(eq=False)
class _ViewOrCopy:
    """A call, such as `reshape`, whose result is a view or a copy as the layout decides."""

    origin: _Origin
    line: str
    result: list[Storage]
    values: object  # kept alive, so that no other storage gets their addresses


class Layouts:
    """Follows, through one trace, which answers the layout of each storage depends on."""

    def __init__(self, code: CodeThatRan) -> None:
        self._code = code
        self._origins: dict[Storage, _Origin] = {}
        self._of_views: dict[Storage, list[Answer]] = {}
        self._unwritten: dict[Storage, list[_ViewOrCopy]] = {}
        # Copies whose source has been written since. A view would differ, if it is used again.
        self._stale: dict[Storage, list[_ViewOrCopy]] = {}
        self._seen: list[tuple[_Origin, str, bool]] = []  # the line, and whether it was read there
        self._may_be_self: list[tuple[_Origin, str, Sequence[CodeType]]] = []

    def note_call(
        self,
        arguments: object,
        result: object,
        answers: Sequence[Answer],
        *,
        choosing: Sequence[Answer],
        is_contiguous: bool,
    ) -> None:
        """Note what decided a result's layout. With `is_contiguous`, its arguments' did not."""
        given = storages_in(arguments)
        for storage in storages_in(result):
            is_view = storage in given
            if is_contiguous:
                origin = _Origin((), (), self._origins_of([storage] if is_view else []))
            else:
                origin = _Origin(
                    answers, choosing, self._origins_of([storage] if is_view else given)
                )
            self._origins[storage] = origin
            if is_view:
                self._of_views.setdefault(storage, []).extend(answers)
            else:
                self._of_views.pop(storage, None)

    def answers_of_views(self, tensor: object) -> list[Answer]:
        """What was answered when views of a tensor's storage were made."""
        return [x for storage in storages_in(tensor) for x in self._of_views.get(storage, ())]

    def note_view_or_copy(
        self, source: object, result: object, answers: Sequence[Answer], line: str
    ) -> None:
        """Note a call that chose between a view and a copy, which a later write may reveal."""
        origin = _Origin(answers, answers, self._origins_of(storages_in(source)))
        choice = _ViewOrCopy(origin, line, storages_in(result), (source, result))
        for storage in storages_in((source, result)):
            self._unwritten.setdefault(storage, []).append(choice)

    def note_write(self, written: object) -> None:
        """Note a write. Each result that may or may not share the written memory is now stale."""
        for storage in storages_in(written):
            for choice in self._unwritten.pop(storage, ()):
                for each in choice.result:
                    self._stale.setdefault(each, []).append(choice)
        self.note_use(written)

    def note_use(self, tensors: object) -> None:
        """Note a use of tensors, which shows the model the choice behind each stale one."""
        if not self._stale:  # as in most traces, which are spared the search for storages
            return
        for storage in storages_in(tensors):
            self._see(self._stale.pop(storage, ()))

    def note_results(self, nodes: Sequence[torch.fx.Node]) -> None:
        """Take each stale copy as used if the graph returns a copy, which may be that one."""
        if not self._stale:
            return
        copies = [node.meta.get("val") for node in nodes if node.target in _COPIES]
        outputs = [node for node in nodes if node.op == "output"]
        results = [each.meta.get("val") for node in outputs for each in node.all_input_nodes]
        if not set(storages_in(copies)).isdisjoint(storages_in(results)):
            self._see(choice for each in self._stale.values() for choice in each)

    def _see(self, choices: Iterable[_ViewOrCopy]) -> None:
        self._seen += [(each.origin, each.line, False) for each in choices]

    def note_read(self, tensor: object, line: str) -> None:
        """Note that the model reads a tensor's layout."""
        self._seen.append((_Origin((), (), self._origins_of(storages_in(tensor))), line, True))

    def note_may_be_self(
        self, tensor: object, line: str, answers: Sequence[Answer], running: Sequence[CodeType]
    ) -> None:
        """Note a call that returns this tensor itself in some layouts, and the running code."""
        origin = _Origin(answers, answers, self._origins_of(storages_in(tensor)))
        self._may_be_self.append((origin, line, running))

    @property
    def _suspected(self) -> list[tuple[_Origin, str, bool]]:
        """Those calls whose code went on to ask `a is b`, which tells a layout past every hook."""
        calls = self._may_be_self
        return [(x, line, True) for x, line, code in calls if self._code.compares_identities(code)]

    def visible_answers(self) -> Iterator[tuple[Answer, str]]:
        """The forgiven answers that a read of a layout or a write can see.

        A read sees all that went into a layout. A write sees only the choices of one.
        """
        for origin, line, is_read in _behind([*self._seen, *self._suspected]):
            visible = origin.answers if is_read else origin.choosing
            yield from ((answer, line) for answer in visible)

    def visible_roots(self, *, suspected: bool = False) -> dict[Storage, str]:
        """The storages from outside the trace whose layout the model sees, or is suspected to."""
        origins = _behind(self._suspected if suspected else self._seen)
        return dict(reversed([(x.root, line) for x, line, _ in origins if x.root is not None]))

    def _origins_of(self, storages: Sequence[Storage]) -> list[_Origin]:
        return [self._origins.get(each) or _Origin((), (), [], each) for each in storages]


def _behind(seen: Iterable[tuple[_Origin, str, bool]]) -> Iterator[tuple[_Origin, str, bool]]:
    """Each origin that was seen, and all the earlier ones that it depends on."""
    visited: set[tuple[_Origin, bool]] = set()
    for last, line, is_read in seen:
        pending = [last]
        while pending:
            origin = pending.pop()
            if (origin, is_read) not in visited:
                visited.add((origin, is_read))
                pending += origin.earlier
                yield origin, line, is_read


def storages_in(value: object) -> list[Storage]:
    return list(map(storage_of, tensors_in(value)))


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors in containers, in dynamo's nodes and in tensor subclasses."""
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
