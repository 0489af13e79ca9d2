"""Report the versions found and the state of each patch. Imports no torch."""

from __future__ import annotations

import itertools
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from .changes import Patch, Release, Releases, installed, iree_release, release_of
from .patcher import Patcher

_DISTRIBUTIONS = ("torch", "iree-turbine", "iree-base-compiler", "iree-base-runtime")


@dataclass(frozen=True)
class PatchStatus:
    """The state of one patch in this process."""

    id: str
    state: str  # "applied", "waiting", "not needed", "left out" or "failed"
    releases: str
    detail: str  # why it failed, or else what it is for
    iree_releases: str = ""  # where only some of IREE's releases need it
    layer: str = ""

    def __str__(self) -> str:
        iree = f"IREE {self.iree_releases}  " if self.iree_releases else ""
        line = f"{self.id:<22}{self.state:<12}{self.releases:<14}{iree}"
        return (line + self.detail if self.state == "failed" else line).rstrip()


@dataclass(frozen=True, repr=False)
class Status:
    """What `shim.status` returns."""

    active: bool
    versions: dict[str, str | None]
    # Whether the installed torch is "tested", "untested", "unsupported" or "not installed".
    support: str
    patches: tuple[PatchStatus, ...]
    notes: tuple[str, ...] = ()  # what differs on this release, and who checks sizes

    def __repr__(self) -> str:
        found = {name: version or "not installed" for name, version in self.versions.items()}
        if self.versions["torch"]:
            found["torch"] += f" ({self.support})"
        lines = [f"shim is {'active' if self.active else 'off'}"]
        lines += [f"{name:<20}{version}" for name, version in found.items()]
        lines += self.notes
        for layer, patches in itertools.groupby(self.patches, lambda patch: patch.layer):
            lines += ["", f"layer {layer}", *map(str, patches)]
        return "\n".join(lines)


def report(patcher: Patcher, notes: Mapping[Releases, str], own_version: str) -> Status:
    """Collect the versions found and the state of each patch. `notes` are by torch release."""
    versions = {"python": platform.python_version(), **{d: _version(d) for d in _DISTRIBUTIONS}}
    versions = {"torch-export-shim": own_version, **versions}
    version = versions["torch"]
    support = support_of(version, patcher)
    release = release_of(version) if version and support != "unsupported" else ()
    noted = [note for releases, note in notes.items() if release in releases]
    patches = []
    iree = iree_release()
    table = patcher.table
    for layer, patch in ((x, each) for x in table.layers for each in table.patches_of(x)):
        state = _state(patcher, patch, release, iree)
        detail = patcher.why_skipped(patch.id) or patch.reason
        patches.append(
            PatchStatus(patch.id, state, str(patch.releases), detail, str(patch.iree or ""), layer)
        )
        if patch.if_skipped and patcher.active and state not in ("not needed", "left out"):
            if state == "waiting" and support == "untested":
                noted.append(f"{patch.if_skipped} until a probe passes, at first use")
            else:
                noted.append(patch.if_skipped if state == "failed" else patch.if_applied)
    return Status(patcher.active, versions, support, tuple(patches), tuple(noted))


def support_of(version: str | None, patcher: Patcher) -> str:
    """Say whether a version of torch is tested, untested, unsupported or not installed."""
    if version is None:
        return "not installed"
    with suppress(ValueError):
        release = release_of(version)
        if release in patcher.supported:
            return "tested" if release <= release_of(patcher.newest_tested) else "untested"
    return "unsupported"


def _version(distribution: str) -> str | None:
    imported = getattr(sys.modules.get(distribution), "__version__", None)
    if imported:
        return str(imported)
    return installed(distribution)


def _state(patcher: Patcher, patch: Patch, release: Release, iree: Release | None) -> str:
    if patcher.is_left_out(patch):
        return "left out"
    if patcher.why_skipped(patch.id):
        return "failed"
    if patcher.is_applied(patch.id):
        return "applied"
    return "waiting" if patch.is_for(release, iree) else "not needed"
