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

from wrapt import register_post_import_hook

from .changes import Change, Patch, Releases, release_of
from .swap import Undo, swap

_log = logging.getLogger("shim")


class Patcher:
    def __init__(self, patches: Sequence[Patch], supported: Releases, package: str) -> None:
        self.patches = patches
        self.supported = supported
        self.active = False
        self.failures: dict[str, str] = {}  # why a fault is not mended, by its id
        self._package = package  # where the mends live
        self._hooked = False
        self._imported: set[str] = set()
        self._needed: dict[str, list[Change]] = {}  # by id; known once torch is imported
        self._undos: dict[Change, Undo] = {}
        self._lock = threading.RLock()

    def install(self) -> None:
        with self._lock:
            self.active = True
            hooked, self._hooked = self._hooked, True
        if hooked:
            return self._apply()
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

    def mends(self, patch: str) -> bool:
        """Whether this torch has the fault, and a step that mends it is to run."""
        return bool(self._needed.get(patch)) and patch not in self.failures

    def is_applied(self, patch: str) -> bool:
        return self.mends(patch) and any(change in self._undos for change in self._needed[patch])

    def _on_import(self, name: str, module: ModuleType) -> None:
        try:
            importlib.import_module(name)  # waits for another thread that is still running it
        except Exception:  # that thread reports it
            return
        self._imported.add(name)
        if name == "torch":
            # Some targets load while torch is half initialised, so all of them wait for this.
            self._needed = self._select(str(getattr(module, "__version__", None)))
        self._apply()

    def _select(self, version: str) -> dict[str, list[Change]]:
        with suppress(ValueError):
            if (release := release_of(version)) in self.supported:
                return {patch.id: patch.changes_on(release) for patch in self.patches}
        _log.warning("shim supports torch %s and leaves torch %s alone", self.supported, version)
        return {}

    def _apply(self) -> None:
        for patch, changes in self._needed.items():
            for change in changes:
                if not self.active or patch in self.failures or change in self._undos:
                    continue
                try:
                    if change.module in self._imported:
                        self._make(change)
                    elif _has_moved(change.module):
                        raise ModuleNotFoundError("no such module")
                except Exception as error:  # never break the import that called us
                    self._give_up(patch, f"{change.target}: {error}")

    def _make(self, change: Change) -> None:
        module, _, name = change.mend.partition(":")
        mend = getattr(importlib.import_module(f".{module}", self._package), name)
        with self._lock:  # not while importing, which takes locks of its own
            if self.active and change not in self._undos:
                self._undos[change] = swap(change, mend)

    def _give_up(self, patch: str, reason: str) -> None:
        with self._lock:
            self.failures[patch] = reason
            kept = {each for id in self._needed if self.mends(id) for each in self._needed[id]}
            for change in self._undos.keys() - kept:
                self._undos.pop(change)()
        _log.warning("shim skipped its patch %r: %s", patch, reason)


def _has_moved(module: str) -> bool:
    """Whether a module's package is loaded and lacks it, so that its hook would wait for ever."""
    path = getattr(sys.modules.get(module.rpartition(".")[0]), "__path__", None)
    if module in sys.modules or not path or not all(map(os.path.isdir, path)):
        return False
    return importlib.machinery.PathFinder.find_spec(module, path) is None
