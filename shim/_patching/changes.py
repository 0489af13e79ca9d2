"""The declared form of a patch. Holds only names, so reading it imports no torch."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from importlib import metadata

from packaging.version import Version

Release = tuple[int, ...]
_NEWEST = (9999,)  # what an IREE of unknown release counts as, such as one built from source


def release_of(version: str) -> Release:
    """Return the minor release that a build belongs to: `2.5.0a0+872d972e41.nv24.08` is a 2.5."""
    return Version(version.partition("+")[0]).release[:2]


def installed(distribution: str) -> str | None:
    """Return the version of a distribution, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def iree_release() -> Release | None:
    """Return the release of IREE's compiler, or None if it is not installed as a package."""
    version = installed("iree-base-compiler")
    return release_of(version) if version else None


@dataclass(frozen=True)
class Releases:
    """Minor releases from `first` to `last`. Without a `last`, every later one too."""

    first: str
    last: str | None = None

    def __contains__(self, release: Release) -> bool:
        return release_of(self.first) <= release <= release_of(self.last or "9999")

    def has_installed_iree(self) -> bool:
        """Return whether the installed IREE is among them."""
        return (iree_release() or _NEWEST) in self

    def __str__(self) -> str:
        if self.last is None:
            return f"{self.first}+"
        return self.first if self.first == self.last else f"{self.first} to {self.last}"


@dataclass(frozen=True)
class Change:
    """A change to one target. Names are `module:attribute`, and patches may share a change."""

    target: str
    mend: str
    releases: Releases | None = None  # where only some of the patch's releases need it

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def is_on(self, release: Release) -> bool:
        return self.releases is None or release in self.releases


class Wrap(Change):
    """Route the calls of `target` through `mend(original, *args, **kwargs)`."""


class Hook(Wrap):
    """Wrap `target` only within `Patcher.hooked`, so that its other callers pay nothing."""


class Redirect(Change):
    """Wrap a public function in place, so that a user's earlier `from ... import` is reached."""


class HookInPlace(Hook, Redirect):
    """A hook for a public function, which a user may have imported by name."""


class Add(Change):
    """Set `target` to `mend`, unless it exists."""


@dataclass(frozen=True)
class Read(Change):
    """A private name that is only used. If torch lacks it, its layer or its patch is skipped."""

    mend: str = ""


@dataclass(frozen=True)
class Patch:
    """One fault of torch or IREE: the releases that have it, and the changes that fix it."""

    id: str
    releases: Releases
    reason: str
    changes: tuple[Change, ...]
    upstream: str | None = None
    iree: Releases | None = None  # where only some of IREE's releases have the fault
    requires: tuple[str, ...] = ()  # all the patches, direct or not, that it is skipped with
    probe: str | None = None  # a function that raises if the patch does not work on this torch
    # `status` prints one of these two, where a user has to know whether the patch is in force.
    if_applied: str = ""
    if_skipped: str = ""

    def is_for(self, release: Release, iree: Release | None) -> bool:
        """Return whether these releases have the fault."""
        return release in self.releases and (not self.iree or (iree or _NEWEST) in self.iree)

    def changes_on(self, release: Release, iree: Release | None) -> list[Change]:
        """Return the changes that these releases of torch and IREE need."""
        if not self.is_for(release, iree):
            return []
        return [each for each in self.changes if each.is_on(release)]
