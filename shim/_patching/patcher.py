"""Apply a table of patches as their targets are imported, and undo them."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from .record import Patch, Releases, Wrap, release_of
from .swap import Undo, swap

_log = logging.getLogger("shim")


class Patcher:
    """Patches that share a target wrap it in the table's order, so the last one is called first."""

    def __init__(self, patches: Sequence[Patch], supported: Releases, package: str) -> None:
        self.patches = patches
        self.supported = supported
        self.active = False
        self.failures: dict[Patch, str] = {}
        self._package = package  # where the mends live
        self._hooked = False
        self._imported: set[str] = set()
        self._changes: dict[Patch, list[Wrap]] = {}  # known once torch is imported
        self._undos: dict[tuple[Patch, Wrap], Undo] = {}
        self._lock = threading.RLock()

    def install(self) -> None:
        with self._lock:
            self.active = True
            hooked, self._hooked = self._hooked, True
        if hooked:
            return self._apply(list(self._imported))
        modules = {change.module for patch in self.patches for change in patch.changes}
        for name in [*sorted(modules), "torch"]:
            register_post_import_hook(functools.partial(self._on_import, name), name)

    def uninstall(self) -> None:
        with self._lock:
            self.active = False
            while self._undos:
                self._undos.popitem()[1]()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        was_active = self.active
        self.uninstall()
        try:
            yield
        finally:
            if was_active:
                self.install()

    def is_applied(self, patch: Patch) -> bool:
        return any((patch, change) in self._undos for change in patch.changes)

    def _on_import(self, name: str, module: ModuleType) -> None:
        self._imported.add(name)
        if name == "torch":
            # Some targets load while torch is half initialised, so all of them wait for this.
            self._changes = self._select(str(getattr(module, "__version__", None)))
        self._apply(list(self._imported) if name == "torch" else [name])

    def _select(self, version: str) -> dict[Patch, list[Wrap]]:
        with suppress(ValueError):
            if (release := release_of(version)) in self.supported:
                return {patch: patch.changes_on(release) for patch in self.patches}
        _log.warning("shim supports torch %s and leaves torch %s alone", self.supported, version)
        return {}

    def _apply(self, modules: list[str]) -> None:
        for patch, changes in self._changes.items():
            for change in changes:
                if not self.active or patch in self.failures:
                    break
                try:
                    if change.module in modules:
                        self._make(patch, change)
                    elif _has_moved(change.module):
                        raise ModuleNotFoundError("no such module")
                except Exception as error:  # never break the import that called us
                    self._give_up(patch, f"{change.target}: {error}")

    def _make(self, patch: Patch, change: Wrap) -> None:
        mend = self._load(change.mend)  # imports, so it must not hold the lock
        with self._lock:
            if self.active and (patch, change) not in self._undos:
                self._undos[patch, change] = swap(change, mend)

    def _load(self, mend: str) -> Any:
        module, _, name = mend.partition(":")
        return getattr(importlib.import_module(f".{module}", self._package), name)

    def _give_up(self, patch: Patch, reason: str) -> None:
        with self._lock:
            self.failures[patch] = reason
            for key in reversed([key for key in self._undos if key[0] is patch]):
                self._undos.pop(key)()
        _log.warning("shim skipped its patch %r: %s", patch.id, reason)


def _has_moved(module: str) -> bool:
    """Whether a module's package is loaded and lacks it, so that its hook would wait for ever."""
    path = getattr(sys.modules.get(module.rpartition(".")[0]), "__path__", None)
    if module in sys.modules or not path or not all(map(os.path.isdir, path)):
        return False
    return importlib.machinery.PathFinder.find_spec(module, path) is None
