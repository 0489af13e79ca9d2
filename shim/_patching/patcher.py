"""Apply a table of patches as their targets are imported, and undo them."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import itertools
import logging
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from .changes import Change, Hook, Patch, Releases, iree_release, release_of
from .swap import Undo, find, swap

_log = logging.getLogger("shim")


class Patcher:
    """Holds the state of one table: which changes are made, and which patches have failed."""

    def __init__(
        self, patches: Sequence[Patch], supported: Releases, package: str, newest_tested: str
    ) -> None:
        self.patches = {patch.id: patch for patch in patches}
        self.supported = supported
        self.newest_tested = newest_tested
        self.active = False
        self.failures: dict[str, str] = {}  # why a patch is skipped, by its id
        self._package = package  # where the mends live
        self._watches_imports = False
        self._imported: set[str] = set()
        self._needed: dict[str, list[Change]] = {}  # by id; known once torch is imported
        self._unprobed: set[str] = set()
        self._undos: dict[Change, Undo] = {}
        self._hooked: set[Change] = set()
        self._lock = threading.RLock()
        # A forked child lacks the thread that may hold the lock, so it gets a new lock.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def install(self) -> None:
        with self._lock:
            self.active = True
            is_watching = self._watches_imports
            self._watches_imports = True
        if is_watching:
            return self._apply()
        for name in [*(each for each in self.modules() if each != "torch"), "torch"]:
            register_post_import_hook(functools.partial(self._on_import, name), name)

    def uninstall(self) -> None:
        with self._lock:
            self.active = False
            while self._undos:
                _, undo = self._undos.popitem()
                undo()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        was_active = self.active
        self.uninstall()
        try:
            yield
        finally:
            if was_active:
                self.install()

    @contextmanager
    def hooked(self, *ids: str) -> Iterator[None]:
        """Put in place the hooks of these patches, and of those that they require."""
        with ExitStack() as undo:
            in_force = list(filter(self.is_in_force, ids))
            for id in itertools.chain.from_iterable(map(self._with_required, in_force)):
                self._hook(id, undo)
            yield

    def _hook(self, id: str, undo: ExitStack) -> None:
        """Put in place those hooks of one patch that are not yet, until `undo` closes."""
        for hook in self._needed[id]:
            if not isinstance(hook, Hook) or hook in self._hooked or not self.is_in_force(id):
                continue
            try:
                importlib.import_module(hook.module)
                undo.callback(swap(hook, self._import(hook.mend)))
            except Exception as error:
                self._give_up(id, f"{hook.target}: {error}")
            self._hooked.add(hook)
            undo.callback(self._hooked.discard, hook)

    def run_probes(self) -> None:
        """Run the probes that patches wait for, on a torch newer than the tested ones."""
        while self.active and self._unprobed:
            patch = self.patches[self._unprobed.pop()]
            try:
                if patch.probe and self.is_in_force(patch.id):
                    self._import(patch.probe)()
            except Exception as error:
                self._give_up(patch.id, f"its probe fails on this torch: {error}")

    def modules(self) -> list[str]:
        """The names of all modules that have a target."""
        return sorted({each.module for patch in self.patches.values() for each in patch.changes})

    def is_in_force(self, id: str) -> bool:
        """Whether a patch is in force: the shim is on, and this torch needs it and can take it."""
        if id not in self.patches:
            raise KeyError(f"there is no patch {id!r}")
        is_needed = self.active and bool(self._needed.get(id))
        return is_needed and not (id in self._unprobed or self.why_skipped(id))

    def why_skipped(self, id: str) -> str | None:
        for each in self._with_required(id):
            if each in self.failures:
                return self.failures[id] if each == id else f"it requires {each!r}"
        return None

    def is_applied(self, id: str) -> bool:
        return self.is_in_force(id) and any(change in self._undos for change in self._needed[id])

    def _with_required(self, id: str) -> tuple[str, ...]:
        return id, *self.patches[id].requires

    def _on_import(self, name: str, module: ModuleType) -> None:
        try:
            importlib.import_module(name)  # waits for another thread that is still running it
        except Exception:
            # The import has failed, and the thread that began it raises the error.
            return
        self._imported.add(name)
        if name == "torch":
            # Some targets load while torch is half initialised, so all of them wait for this.
            self._needed = self._select(str(getattr(module, "__version__", None)))
        self._apply()

    def _select(self, version: str) -> dict[str, list[Change]]:
        """The changes that each patch needs on this version of torch."""
        with suppress(ValueError):
            release = release_of(version)
            if release in self.supported:
                if release > release_of(self.newest_tested):
                    self._unprobed = {id for id, patch in self.patches.items() if patch.probe}
                iree = iree_release()
                return {id: patch.changes_on(release, iree) for id, patch in self.patches.items()}
        _log.warning("shim supports torch %s and leaves torch %s alone", self.supported, version)
        return {}

    def _apply(self) -> None:
        """Make each needed change whose module has been imported."""
        for id, changes in self._needed.items():
            for change in changes:
                if not self.active or change in self._undos or self.why_skipped(id):
                    continue
                try:
                    if change.module in self._imported:
                        self._make(change)
                    elif _has_moved(change.module):
                        raise ModuleNotFoundError("no such module")
                except Exception as error:  # never break the import that called us
                    self._give_up(id, f"{change.target}: {error}")

    def _make(self, change: Change) -> None:
        if isinstance(change, Hook):
            find(change)
            self._undos[change] = lambda: None
            return
        mend = self._import(change.mend)
        # The mend is imported before this lock is taken, since importing takes locks of its own.
        with self._lock:
            if self.active and change not in self._undos:
                self._undos[change] = swap(change, mend)

    def _import(self, name: str) -> Any:
        module, _, attribute = name.partition(":")
        return getattr(importlib.import_module(f".{module}", self._package), attribute)

    def _give_up(self, id: str, reason: str) -> None:
        """Skip a patch and those that require it, and undo the changes that only they need."""
        with self._lock:
            working = [each for each in self._needed if not self.why_skipped(each)]
            self.failures[id] = reason
            lost = [self.patches[each] for each in working if self.why_skipped(each)]
            kept = [each for each in working if self.patches[each] not in lost]
            still_needed = {change for each in kept for change in self._needed[each]}
            for change in self._undos.keys() - still_needed:
                self._undos.pop(change)()
        consequences = "".join(f"; {patch.if_skipped}" for patch in lost if patch.if_skipped)
        _log.warning("shim skipped its patch %r: %s%s", id, reason, consequences)


def _has_moved(module: str) -> bool:
    """Whether a module's package is loaded and lacks it, so that its hook would wait for ever."""
    path = getattr(sys.modules.get(module.rpartition(".")[0]), "__path__", None)
    if module in sys.modules or not path or not all(map(os.path.isdir, path)):
        return False
    return importlib.machinery.PathFinder.find_spec(module, path) is None
