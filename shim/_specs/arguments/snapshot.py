"""Put the caller's objects back as they were, whatever ran in between."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_MUTABLE = (dict, list, set, deque)


class Snapshot:
    """A copy of some objects' attributes, and of the plain containers that they hold."""

    def __init__(self, objects: Iterable[object]) -> None:
        containers = list(_containers(objects))
        self._filled = [(each, _contents(each)) for each in containers if len(each)]
        # Most containers of a module are empty, and these need no copy.
        self._empty = [each for each in containers if not len(each)]

    def restore(self, only_if: Callable[[Any], bool] = lambda _: True) -> None:
        """Restore all of them. With `only_if`, do so only if it holds for some new value."""
        changed = [(each, before) for each, before in self._filled if _differs(each, before)]
        changed += [(each, []) for each in filter(len, self._empty)]
        stored = [value for each, before in changed for value in _added(each, before)]
        if any(map(only_if, [None, *stored])):
            for container, before in changed:
                pairs = zip(before[::2], before[1::2], strict=False)
                refill(container, pairs if isinstance(container, dict) else before)


@contextmanager
def preserved(
    objects: Iterable[object], only_if: Callable[[Any], bool] = lambda _: True
) -> Iterator[None]:
    """Restore a snapshot of these objects after the block."""
    snapshot = Snapshot(objects)
    try:
        yield
    finally:
        snapshot.restore(only_if)


def contents_of(objects: Iterable[object]) -> Iterator[Any]:
    """Return the attributes of these objects, and what the lists and dicts among them hold."""
    return (value for container in _containers(objects) for value in _contents(container))


def refill(container: Any, contents: Iterable[Any]) -> None:
    """Make these the contents of a container. For a mapping they are pairs."""
    contents = list(contents)
    container.clear()
    if isinstance(container, Mapping):
        for key, value in contents:
            operator.setitem(container, key, value)  # type: ignore[call-overload]
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _differs(container: object, before: list[Any]) -> bool:
    now = _contents(container)
    return len(now) != len(before) or not all(map(operator.is_, now, before))


def _added(container: object, before: list[Any]) -> list[Any]:
    known = set(map(id, before))
    return [value for value in _contents(container) if id(value) not in known]


def _containers(objects: Iterable[Any]) -> Iterator[Any]:
    pending = [part for each in objects for part in (each, getattr(each, "__dict__", None))]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, (*_MUTABLE, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += _contents(value) if len(value) else ()
            if isinstance(value, _MUTABLE):
                yield value


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        items = list(container.items())  # at once, since another thread may add to it
        return list(itertools.chain.from_iterable(items))
    return list(container)
