"""Keep `load` from loading the native libraries that AOTInductor has put into a package."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from . import loading

FOLDER = "data/aotinductor/"


def hide(list_entries: Callable[..., Any], reader: object) -> list[str]:
    """List a package's entries without its libraries, and note the models that have one."""
    names: list[str] = list_entries(reader)
    state = loading.current.get()
    if not (state and state.hides_libraries):
        return names
    compiled = [each.removeprefix(FOLDER) for each in names if each.startswith(FOLDER)]
    state.libraries.update(each.replace("\\", "/").partition("/")[0] for each in compiled)
    return [each for each in names if not each.startswith(FOLDER)]


class Runners(Mapping[str, object]):
    """A package's `aoti_runners`. Their libraries are loaded when the user first takes one."""

    def __init__(self, names: Collection[str], load: Callable[[], Mapping[str, object]]) -> None:
        self._names = names
        self._load = functools.cache(load)

    def __getitem__(self, name: str) -> object:
        return self._load()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
