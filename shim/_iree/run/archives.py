"""Parameter archives, compared with what a module reads from them. IREE compares only lengths."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from iree.turbine import aot
from iree.turbine.aot.params import ParameterArchiveEntry

from ..._calls.trials.tolerance import outline
from ..._errors import Problems, StructureError
from .module import Global

File = str | os.PathLike[str]
Parameters = File | Sequence[File] | Mapping[str, File | Sequence[File]]
_Key = tuple[str, str]  # a scope and a name


class Archives:
    """The parameter archives of one module."""

    def __init__(
        self, parameters: Parameters, globals: Sequence[Global], *, are_copies: bool = False
    ) -> None:
        """Open the archives, and raise unless they hold each external global as its type says."""
        # True if the archives were written from the programs' weights, so a check need not read
        # them.
        self.are_copies = are_copies
        # A temporary folder that holds the archives, and is removed with this object.
        self.folder: object = None
        scopes = parameters if isinstance(parameters, Mapping) else {"model": parameters}
        self.files = {scope: list(_paths(each)) for scope, each in scopes.items() if each}
        self._globals = [each for each in globals if each.external]
        self._wanted = {each.external: each for each in globals if each.external}
        by_file = dict(self._open())
        self._stamps = {file: _stamp(file) for _, file in by_file}
        self._refuse_misfits(_first_of_each(by_file))
        for (_, file), entries in by_file.items():
            if entries.keys().isdisjoint(self._wanted):
                raise _ArchiveError(
                    f"nothing reads {file}, since the program has its own weights. Call "
                    "aot.externalize_module_parameters before aot.export; `save` and `load` lose "
                    "its marks, so for a loaded program call it on `program.module()`."
                )

    def changed_file(self) -> str | None:
        """Name an archive that has been replaced or removed since it was first read."""
        return next((file for file, stamp in self._stamps.items() if _stamp(file) != stamp), None)

    def values(self) -> dict[str, torch.Tensor]:
        """Return each external global by its symbol, as a view of the mapped file."""
        entries = _first_of_each(dict(self._open()))
        by_key = {key: as_tensor(entries[key], each.like) for key, each in self._wanted.items()}
        return {each.symbol: by_key[each.external] for each in self._globals if each.external}

    def _open(self) -> Iterator[tuple[tuple[str, str], dict[_Key, ParameterArchiveEntry]]]:
        for scope, files in self.files.items():
            for file in files:
                items = reversed(aot.ParameterArchive(file).items())
                yield (scope, file), {(scope, name): entry for name, entry in items}

    def _refuse_misfits(self, entries: Mapping[_Key, ParameterArchiveEntry]) -> None:
        problems = Problems()
        for (scope, name), wanted in self._wanted.items():
            if scope not in self.files:
                problems.add(name, f"is external, and `parameters` has no scope {scope!r}")
            elif (scope, name) not in entries:
                known = [other for its_scope, other in entries if its_scope == scope]
                problems.add_unknown(name, "entry", name, known)
            else:
                found = _misfit(entries[scope, name], wanted)
                taken = outline(wanted.like)
                if found:
                    problems.add(name, f"the program takes {taken}, the archive has {found}")
        problems.raise_any("the archives are missing weights, or have others", _ArchiveError)


class _ArchiveError(StructureError, RuntimeError):
    """IREE raises a `RuntimeError` for an entry that it cannot find."""


def _first_of_each(
    by_file: Mapping[tuple[str, str], Mapping[_Key, ParameterArchiveEntry]],
) -> dict[_Key, ParameterArchiveEntry]:
    """Merge the files' entries. Of two with one key the first stays, since IREE runs that."""
    return {key: x for entries in reversed(list(by_file.values())) for key, x in entries.items()}


def _misfit(entry: ParameterArchiveEntry, wanted: Global) -> str | None:
    """Describe an entry that does not fit. Other writers than turbine record only a length."""
    with contextlib.suppress(ValueError, RuntimeError, TypeError), warnings.catch_warnings():
        # Torch warns that the mapped file is not writable.
        warnings.simplefilter("ignore")
        found = entry.as_tensor()
        if found.dtype not in wanted.dtypes or found.shape != wanted.like.shape:
            return outline(found)
    return None if entry.raw.length == wanted.like.nbytes else f"{entry.raw.length} bytes"


def as_tensor(entry: ParameterArchiveEntry, like: torch.Tensor) -> torch.Tensor:
    if entry.raw.is_splat:
        pattern = torch.tensor(list(bytes(entry.raw.splat_pattern)), dtype=torch.uint8)
        data = pattern.repeat(entry.raw.length // len(pattern))
    else:
        with warnings.catch_warnings():
            # Torch warns that the mapped file is not writable.
            warnings.simplefilter("ignore")
            data = entry.as_flat_tensor().view(torch.uint8)
    aligned = data.clone() if data.data_ptr() % like.element_size() else data
    return aligned.view(like.dtype).view(like.shape)


def _paths(files: File | Sequence[File]) -> Iterator[str]:
    return map(os.path.abspath, [files] if isinstance(files, str | os.PathLike) else files)


def _stamp(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns
    return None
