"""Look into torch's archive without torch: its entries, its checksums, and what else a file is."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from .._calls.program import record
from .._errors import LoadError, with_article, with_patch

File = str | os.PathLike[str] | IO[bytes]

MAIN = "model"  # the name of the program that `save` writes
FLAT_GRAPH = "serialized_exported_program.json"  # up to 2.7
_LARGE = 2**22


class Archive:
    """An open zip file of torch's, in its earlier layout or its later one."""

    def __init__(self, entries: zipfile.ZipFile, position: int = 0) -> None:
        """Read the names. `position` is where a stream stood before it was looked into."""
        self.entries = entries
        self.position = position
        names = entries.namelist()
        # Torch's later archives keep all entries in one folder, of any name.
        self.top = "" if not names or "version" in names else names[0].partition("/")[0] + "/"
        self.names = [name.removeprefix(self.top) for name in names]

    def graphs(self) -> dict[str, str]:
        """Return the entry of each program's graph, by the program's name."""
        if FLAT_GRAPH in self.names:
            return {MAIN: FLAT_GRAPH}
        found = (re.fullmatch(r"models/(.+)\.json", name) for name in self.names)
        return {each[1]: each[0] for each in found if each}

    def read(self, name: str, most: int = -1) -> bytes:
        with self.entries.open(self.top + name) as entry:
            return entry.read(most)

    def record_of(self, program: str) -> bytes | None:
        name = record_entry(program)
        return self.read(name, record.MOST_BYTES + 1) if name in self.names else None

    def add_record(self, program: str, text: bytes) -> None:
        name = record_entry(program)
        if name not in self.names:
            self.entries.writestr(zipfile.ZipInfo(self.top + name), text)

    @contextlib.contextmanager
    def checksums_checked(self, *, meanwhile: bool) -> Iterator[None]:
        """Check all checksums. With `meanwhile`, large entries are checked while the block runs."""
        # Under `set_crc32_options(False)` torch writes none.
        entries = [each for each in self.entries.infolist() if each.CRC] if self.top else []
        later = [each for each in entries if meanwhile and each.file_size > _LARGE]
        for entry in set(entries).difference(later):
            self._check(entry)
        with ThreadPoolExecutor(4) as pool:
            checks = [pool.submit(self._check, each) for each in later]
            try:
                yield
            finally:
                for each in checks:
                    each.result()

    def _check(self, entry: zipfile.ZipInfo) -> None:
        with self.entries.open(entry) as data:
            while data.read(_LARGE):
                pass


def record_entry(program: str) -> str:
    return "shim/record.json" if program == MAIN else f"shim/{program}/record.json"


def name_of(f: File) -> str:
    name = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "this file"


@contextlib.contextmanager
def opened(f: File) -> Iterator[Archive | None]:
    """Open a file as an archive, or yield None if it is none. A stream is left where it was."""
    position = 0
    with contextlib.ExitStack() as stack:
        try:
            if not isinstance(f, str | os.PathLike):
                position = f.tell()
                stack.callback(f.seek, position)
            archive = Archive(stack.enter_context(zipfile.ZipFile(f)), position)
        except (OSError, zipfile.BadZipFile, AttributeError):
            archive = None
            stack.close()
        try:
            yield archive
        except LoadError:
            raise
        except zipfile.BadZipFile as error:
            refusal = LoadError(f"{name_of(f)} is damaged: {error}. Get another copy.")
            # Torch reads an archive with a top folder itself, and ignores its checksums.
            is_ours = archive and archive.top
            raise (with_patch(refusal, "damaged-files") if is_ours else refusal) from error


def why_it_is_no_program(f: File) -> str | None:
    """Return what the file is and what to do, if it is of a kind that is often taken for one."""
    if not (isinstance(f, str | os.PathLike) or hasattr(f, "read")):
        return f"is no file, but {with_article(f)}. Give a path, or an open binary file."
    if isinstance(f, io.TextIOBase):
        return 'is open as text. Open it with "rb".'
    if isinstance(f, str | os.PathLike):
        try:
            open(f, "rb").close()
        except OSError as error:
            return f"cannot be read: {error.strerror}"
    with opened(f) as archive:
        names = []
        start = b""
        if archive and _begins_the_file(archive):
            names = archive.names
        else:
            start = _start_of(f)
        has_graphs = bool(archive and archive.graphs())
        if archive and FLAT_GRAPH in names and is_from_before_2_3(_head_of(archive)):
            return "was saved by a torch before 2.3. Export the model again with 2.3 or later."
    if "constants.pkl" in names:
        return "is a TorchScript module. Load it with torch.jit.load, or export its model."
    if "data.pkl" in names or start.startswith(b"\x80"):
        return (
            "was written by torch.save, and is no exported program. Load it with torch.load, "
            "and export the model."
        )
    if any(each.startswith("data/aotinductor/") for each in names) and not has_graphs:
        return "is a package of AOTInductor's. Load it with torch._inductor.aoti_load_package."
    if b"IREE" in start or "module.fb" in names or start.startswith(b"IRPA"):
        return "is a file of IREE's, and no exported program. Run it with iree-run-module."
    if start.startswith(b"PK"):
        return "is damaged: its end is missing. Get another copy."
    if not archive:
        is_pointer = start.startswith(b"version https://git-lfs")
        advice = " It is a Git LFS pointer: run `git lfs pull`." if is_pointer else ""
        return f"is no zip archive, and so no saved program.{advice}"
    return None


def _begins_the_file(archive: Archive) -> bool:
    """Return whether the archive begins the file. A cut file may pass for its inner example."""
    return min((each.header_offset for each in archive.entries.infolist()), default=0) == 0


def is_from_before_2_3(graph: object) -> bool:
    return isinstance(graph, dict) and not isinstance(graph.get("schema_version"), dict)


def _head_of(archive: Archive) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(archive.read(FLAT_GRAPH))


def _start_of(f: File) -> bytes:
    with contextlib.suppress(OSError, AttributeError, ValueError):
        if isinstance(f, str | os.PathLike):
            with open(f, "rb") as file:
                return file.read(128)
        f.seek(0)
        return f.read(128)
    return b""
