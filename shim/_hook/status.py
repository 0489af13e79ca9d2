"""Report the versions found and the state of each patch. Imports no torch."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from .changes import Patch, Release, Releases, release_of
from .patcher import Patcher

_DISTRIBUTIONS = ("torch", "iree-turbine", "iree-base-compiler", "iree-base-runtime")


@dataclass(frozen=True)
class PatchStatus:
    id: str
    state: str  # "applied", "waiting", "not needed" or "failed"
    releases: str
    detail: str  # why it failed, or else what it is for


@dataclass(frozen=True, repr=False)
class Status:
    active: bool
    versions: dict[str, str | None]
    support: str  # of the torch found: "tested", "untested", "unsupported" or "not installed"
    patches: tuple[PatchStatus, ...]
    notes: tuple[str, ...] = ()  # what differs on this release, and who checks sizes

    def __repr__(self) -> str:
        found = {name: version or "not installed" for name, version in self.versions.items()}
        if self.versions["torch"]:
            found["torch"] += f" ({self.support})"
        lines = [f"shim is {'active' if self.active else 'off'}"]
        lines += [f"{name:<20}{version}" for name, version in found.items()]
        lines += [*self.notes, ""]
        for patch in self.patches:
            line = f"{patch.id:<20}{patch.state:<12}{patch.releases:<14}"
            lines.append((line + patch.detail if patch.state == "failed" else line).rstrip())
        return "\n".join(lines)


def report(patcher: Patcher, notes: Mapping[Releases, str]) -> Status:
    versions = {"python": platform.python_version(), **{d: _version(d) for d in _DISTRIBUTIONS}}
    version = versions["torch"]
    support = support_of(version, patcher)
    release = release_of(version) if version and support != "unsupported" else ()
    noted = [note for releases, note in notes.items() if release in releases]
    patches = []
    for patch in patcher.patches.values():
        state, detail = _state(patcher, patch, release), patcher.why_skipped(patch.id)
        patches.append(PatchStatus(patch.id, state, str(patch.releases), detail or patch.reason))
        if patch.if_skipped and patcher.active and state != "not needed":
            if state == "waiting" and support == "untested":
                noted.append(f"{patch.if_skipped} until a probe passes, at first use")
            else:
                noted.append(patch.if_skipped if state == "failed" else patch.if_applied)
    return Status(patcher.active, versions, support, tuple(patches), tuple(noted))


def support_of(version: str | None, patcher: Patcher) -> str:
    if version is None:
        return "not installed"
    with suppress(ValueError):
        if (release := release_of(version)) in patcher.supported:
            return "tested" if release <= release_of(patcher.newest_tested) else "untested"
    return "unsupported"


def _version(distribution: str) -> str | None:
    if imported := getattr(sys.modules.get(distribution), "__version__", None):
        return str(imported)
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _state(patcher: Patcher, patch: Patch, release: Release) -> str:
    if patcher.why_skipped(patch.id):
        return "failed"
    if patcher.is_applied(patch.id):
        return "applied"
    return "waiting" if release in patch.releases else "not needed"
