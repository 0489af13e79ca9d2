"""Put the caller's objects back as they were, whatever ran in between."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_MUTABLE = (dict, list, set, deque)


@contextmanager
def preserved(objects: Iterable[Any]) -> Iterator[None]:
    """Restore, in place, these objects' attributes and the plain containers that they hold."""
    saved = [(container, _contents(container)) for container in _containers(objects)]
    try:
        yield
    finally:
        for container, before in saved:
            now = _contents(container)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                _refill(container, before)


def _containers(objects: Iterable[Any]) -> Iterator[Any]:
    pending = [part for each in objects for part in (each, getattr(each, "__dict__", None))]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, (*_MUTABLE, tuple)) and id(value) not in seen:
            seen.add(id(value))
            pending += _contents(value)
            if isinstance(value, _MUTABLE):
                yield value


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
