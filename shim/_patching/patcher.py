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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from .changes import Change, Hook, Patch, Read, Release, Releases, iree_release, release_of
from .swap import Undo, find, swap
from .table import Switches, Table

_log = logging.getLogger("shim")


class Patcher:
    """Holds the state of one table: which changes are made, and which patches have failed."""

    def __init__(self, table: Table, supported: Releases, package: str, newest_tested: str) -> None:
        self.table = table
        self.switches = Switches()
        self.supported = supported
        self.newest_tested = newest_tested
        self.active = False
        self.failures: dict[str, str] = {}  # why a patch or a layer is skipped, by its name
        self._package = package  # where the mends live
        self._watched: set[str] = set()
        self._chosen: dict[str, Patch] = {}
        self._requires: dict[str, tuple[str, ...]] = {}  # of each chosen patch and layer
        self._release: Release | None = None  # known once a supported torch is imported
        self._imported: set[str] = set()
        self._needed: dict[str, list[Change]] = {}  # by patch and by layer, on that release
        self._unprobed: set[str] = set()
        self._probed: set[str] = set()
        self._undos: dict[Change, Undo] = {}
        self._hooked: set[Change] = set()
        self._thread = threading.local()
        self._lock = threading.RLock()
        # A forked child lacks the thread that may hold the lock, so it gets a new lock.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def install(self, switches: Switches | None = None) -> None:
        """Apply the patches that the switches choose. Without switches, the last ones hold."""
        with self._lock:
            self._choose(switches or self.switches)
            self.active = True
            new = [each for each in self.modules() if each not in {*self._watched, "torch"}]
            new += {"torch"} - self._watched
            self._watched.update(new)
        for name in new:
            register_post_import_hook(functools.partial(self._on_import, name), name)
        self._apply()

    def uninstall(self) -> None:
        with self._lock:
            self.active = False
            while self._undos:
                _, undo = self._undos.popitem()
                undo()

    @contextmanager
    def disabled(self, *names: str) -> Iterator[None]:
        """Leave out these layers and patches within the block, or all if none is named."""
        was_active = self.active
        before = self.switches
        narrower = Switches(before.only, before.without + names)
        self.table.chosen(narrower)  # an unknown name must leave all as it is
        self.uninstall()
        try:
            if was_active and names:
                self.install(narrower)
            yield
        finally:
            if was_active:
                self.install(before)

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
                undo.callback(swap(hook, self.resolve(hook.mend)))
            except Exception as error:
                self._give_up(id, f"{hook.target}: {error}")
            self._hooked.add(hook)
            undo.callback(self._hooked.discard, hook)

    def run_probes(self) -> None:
        """Run the probes that patches wait for, on a torch newer than the tested ones."""
        waiting = [patch for patch in self._chosen.values() if patch.id in self._unprobed]
        if not (self.active and waiting):
            return
        # A probe exports, and needs all patches in force for that.
        self._probed |= self._unprobed
        self._unprobed = set()
        for patch in waiting:
            try:
                if patch.probe and self.is_in_force(patch.id):
                    self.resolve(patch.probe)()
            except Exception as error:
                self._give_up(patch.id, f"its probe fails on this torch: {error}")

    def modules(self) -> list[str]:
        """Return the names of all modules that a chosen patch changes, or its layer reads."""
        reads = [self.table.reads_of(x) for x in self.table.layers if x in self._requires]
        changes = [patch.changes for patch in self._chosen.values()]
        return sorted({each.module for each in itertools.chain(*reads, *changes)})

    def is_in_force(self, id: str) -> bool:
        """Return whether a patch is chosen, and this torch both needs it and can take it."""
        is_needed = self.active and bool(self._needed.get(id))
        return is_needed and not (id in self._unprobed or self.why_skipped(id))

    def has_layer(self, name: str) -> bool:
        """Return whether some patch of a layer is chosen, and this torch can take the layer."""
        return self.active and name in self._requires and not self.why_skipped(name)

    def is_left_out(self, patch: Patch) -> bool:
        """Return whether the user's switches leave a patch out."""
        return self.switches != Switches() and patch.id not in self._chosen

    def why_skipped(self, id: str) -> str | None:
        for each in self._with_required(id):
            if each in self.failures:
                return self.failures[id] if each == id else f"it requires {each!r}"
        return None

    def is_applied(self, id: str) -> bool:
        return self.is_in_force(id) and any(change in self._undos for change in self._needed[id])

    def _with_required(self, id: str) -> tuple[str, ...]:
        return id, *self._requires.get(id, ())

    def _choose(self, switches: Switches) -> None:
        """Take the patches that the switches choose, and undo the changes of the others."""
        chosen = self.table.chosen(switches)
        self.switches = switches
        self._chosen = {patch.id: patch for patch in chosen}
        # Layers come first, so that their private names are found before their patches apply.
        self._requires = {layer.name: layer.needs for layer in chosen.values()}
        for patch, layer in chosen.items():
            self._requires[patch.id] = (*patch.requires, layer.name, *layer.needs)
        self._select()
        self._undo_unneeded()

    def _on_import(self, name: str, module: ModuleType) -> None:
        try:
            importlib.import_module(name)  # waits for another thread that is still running it
        except Exception:
            # The import has failed, and the thread that began it raises the error.
            return
        self._imported.add(name)
        if name == "torch":
            # Some targets load while torch is half initialised, so all of them wait for this.
            self._release = self._supported_release(str(getattr(module, "__version__", None)))
            self._select()
        self._apply()

    def _supported_release(self, version: str) -> Release | None:
        with suppress(ValueError):
            if release_of(version) in self.supported:
                return release_of(version)
        _log.warning("shim supports torch %s and leaves torch %s alone", self.supported, version)
        return None

    def _select(self) -> None:
        """Find the changes that each chosen layer and patch needs on the imported torch."""
        release = self._release
        if release is None:
            return
        reads = {x: self.table.reads_of(x) for x in self.table.layers if x in self._requires}
        needed: dict[str, list[Change]] = {
            layer: [each for each in reads[layer] if each.is_on(release)] for layer in reads
        }
        iree = iree_release()
        self._needed = needed | {id: x.changes_on(release, iree) for id, x in self._chosen.items()}
        if release > release_of(self.newest_tested):
            self._unprobed = {id for id, x in self._chosen.items() if x.probe} - self._probed

    def _apply(self) -> None:
        """Make each needed change whose module has been imported."""
        # Importing a mend may import a further target, while that mend is only half initialised.
        if getattr(self._thread, "is_applying", False):
            return
        self._thread.is_applying = True
        try:
            known = None
            while known != self._imported:
                known = set(self._imported)
                self._make_changes()
        finally:
            self._thread.is_applying = False

    def _make_changes(self) -> None:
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
        if isinstance(change, Hook | Read):
            find(change)
            self._undos[change] = lambda: None
            return
        mend = self.resolve(change.mend)
        # The mend is imported before this lock is taken, since importing takes locks of its own.
        with self._lock:
            if self.active and change not in self._undos:
                self._undos[change] = swap(change, mend)

    def resolve(self, name: str) -> Any:
        """Import what the table names as `module:attribute`."""
        module, _, attribute = name.partition(":")
        return getattr(importlib.import_module(f".{module}", self._package), attribute)

    def _give_up(self, id: str, reason: str) -> None:
        """Skip a patch or a layer and all that require it, with one warning."""
        with self._lock:
            working = [each for each in self._chosen.values() if not self.why_skipped(each.id)]
            self.failures[id] = reason
            self._undo_unneeded()
        lost = [each for each in working if self.why_skipped(each.id)]
        consequences = "".join(f"; {patch.if_skipped}" for patch in lost if patch.if_skipped)
        kind = "layer" if id in self.table.layers else "patch"
        _log.warning("shim skipped its %s %r: %s%s", kind, id, reason, consequences)

    def _undo_unneeded(self) -> None:
        working = (changes for id, changes in self._needed.items() if not self.why_skipped(id))
        needed = set(itertools.chain.from_iterable(working))
        for change in reversed([each for each in self._undos if each not in needed]):
            self._undos.pop(change)()


def _has_moved(module: str) -> bool:
    """Return whether a loaded package lacks this module, whose hook would then wait for ever."""
    path = getattr(sys.modules.get(module.rpartition(".")[0]), "__path__", None)
    if module in sys.modules or not path or not all(map(os.path.isdir, path)):
        return False
    return importlib.machinery.PathFinder.find_spec(module, path) is None
