"""Find the forgiven answers that are required after all, since the model can see their effect.

A replay checks shapes, and not strides or which tensors share their memory. The model sees those
if it reads a layout, or if it writes to a tensor that may be a view or a copy of another.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

import torch

from .code import CodeThatRan
from .provenance import Origin, Read, Storage, reached_by, storages_in
from .shape_env import Answer

_COPIES = torch.ops.aten.clone.default, torch.ops.aten._to_copy.default


class _Call(NamedTuple):
    """The answers of a call that made a storage, or a view of it."""

    answers: Sequence[Answer] = ()
    choosing: Sequence[Answer] = ()  # those that chose among layouts
    root: Storage | None = None  # for a storage that no call has made, such as an input's


_Origin = Origin[_Call]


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
        self._seen: list[tuple[_Origin, Read]] = []  # a write is a read that is not exact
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
            call = _Call() if is_contiguous else _Call(answers, choosing)
            sources = [storage] if is_view else [] if is_contiguous else given
            self._origins[storage] = self._origin(call, sources)
            if is_view:
                self._of_views.setdefault(storage, []).extend(answers)
            else:
                self._of_views.pop(storage, None)

    def answers_of_views(self, tensor: object) -> list[Answer]:
        """Return what was answered when views of a tensor's storage were made."""
        return [x for storage in storages_in(tensor) for x in self._of_views.get(storage, ())]

    def note_view_or_copy(
        self, source: object, result: object, answers: Sequence[Answer], line: str
    ) -> None:
        """Note a call that chose between a view and a copy, which a later write may reveal."""
        origin = self._origin(_Call(answers, answers), storages_in(source))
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
        self._seen += [(each.origin, Read(False, each.line)) for each in choices]

    def note_read(self, tensor: object, line: str) -> None:
        """Note that the model reads a tensor's layout."""
        self._seen.append((self._origin(_Call(), storages_in(tensor)), Read(True, line)))

    def note_may_be_self(
        self, tensor: object, line: str, answers: Sequence[Answer], running: Sequence[CodeType]
    ) -> None:
        """Note a call that returns this tensor itself in some layouts, and the running code."""
        origin = self._origin(_Call(answers, answers), storages_in(tensor))
        self._may_be_self.append((origin, line, running))

    @property
    def _suspected(self) -> list[tuple[_Origin, Read]]:
        """Those calls whose code went on to ask `a is b`, which tells a layout past every hook."""
        calls = self._may_be_self
        asks = self._code.compares_identities
        return [(origin, Read(True, line)) for origin, line, code in calls if asks(code)]

    def visible_answers(self) -> Iterator[tuple[Answer, str]]:
        """Yield the forgiven answers that a read of a layout or a write can see.

        A read sees all that went into a layout. A write sees only the choices of one.
        """
        for call, read in reached_by([*self._seen, *self._suspected]):
            visible = call.answers if read.is_exact else call.choosing
            yield from ((answer, read.line) for answer in visible)

    def visible_roots(self, *, suspected: bool = False) -> dict[Storage, str]:
        """Return the storages from outside the trace whose layout the model may see."""
        calls = reached_by(self._suspected if suspected else self._seen)
        return dict(reversed([(x.root, read.line) for x, read in calls if x.root is not None]))

    def _origin(self, call: _Call, sources: Sequence[Storage]) -> _Origin:
        earlier = (self._origins.get(each) or Origin(_Call(root=each)) for each in sources)
        return Origin(call, [(each, True) for each in earlier])
