"""`save` and `load`: torch's archive, with one more entry for the record."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from .. import _torch
from .._arguments.errors import LoadError, StructureError
from .._hook.changes import release_of
from .._patches import mends, patcher
from .._program import record
from .._torch import Original
from . import arithmetic, graphs, migration

File = str | os.PathLike[str] | IO[bytes]

_RECORD = "shim/record.json"
_GRAPHS = ("serialized_exported_program.json", "models/model.json")


def save(write: Original, ep: ExportedProgram, f: File, **options: Any) -> None:
    """Write a draft first, so that a failure leaves the file as it was."""
    if not isinstance(ep, ExportedProgram) or not mends("whole-files"):
        write(ep, f, **options)
        return
    text = _record_of(ep) if mends("saved-record") else None
    program = arithmetic.storable(ep) if mends("saved-arithmetic") else ep
    with _draft_for(f) as draft:
        write(program, draft, **options)
        rewinds = not isinstance(draft, str) and draft.tell() == 0
        if text:
            with zipfile.ZipFile(draft, "a") as archive:
                if (name := _top(archive) + _RECORD) not in archive.namelist():
                    archive.writestr(zipfile.ZipInfo(name), text)
        # Into the file rather than in its place, which would lose its links, owner and readers.
        with _opened(draft, "rb") as source, _opened(f, "wb") as target:
            source.seek(0)
            shutil.copyfileobj(source, target)
            target.flush()
            if rewinds and isinstance(f, io.IOBase) and f.seekable():
                f.seek(0)


def load(read: Original, f: File, **options: Any) -> ExportedProgram:
    patcher.run_probes()
    if mends("loaded-blocks"):
        _torch.register_higher_order_operators()
    with _peek(f) as archive:
        text = _record_in(archive) if archive else None
        is_old = archive and mends("older-files") and migration.is_needed(archive)
        program = migration.load(archive, **options) if archive and is_old else None
    try:
        program = program or read(f, **options)
    except Exception as error:
        if mends("newer-files") and (writer := _later_writer(f)):
            raise LoadError(
                f"this file was saved by torch {writer}, and torch {torch.__version__} cannot load "
                f"it. Load it with torch {writer} or later, or export the model again on this one."
            ) from error
        raise
    graphs.restore_bools(program)
    if text is not None and mends("saved-record"):
        _restore_record(program, text)
    return program


def _record_of(program: ExportedProgram) -> bytes | None:
    kept = record.record_of(program)
    text = record.as_text(kept).encode()
    try:
        record.within_limits(text)
    except ValueError as error:
        raise StructureError(f"the program's record could not be loaded again: {error}") from None
    return text if any(each is not None for each in kept) else None


def _record_in(archive: zipfile.ZipFile) -> bytes | None:
    try:
        with archive.open(_top(archive) + _RECORD) as entry:
            return entry.read(record.MOST_BYTES + 1)
    except KeyError:
        return None
    except zipfile.BadZipFile as error:
        raise LoadError(f"the file's record, {_RECORD}, is damaged: {error}") from error


def _restore_record(program: ExportedProgram, text: bytes) -> None:
    try:
        found = record.read(text, program)
    except StructureError as error:
        raise LoadError(f"the file's record, {_RECORD}, is newer than this shim: {error}") from None
    except Exception as error:
        raise LoadError(
            f"the file's record, {_RECORD}, is refused as damaged: {error!r}"
        ) from error
    record.store(program, found)


def _later_writer(f: File) -> str | None:
    """The release that saved the file, if it is later than this one."""
    with contextlib.suppress(ValueError, KeyError), _peek(f) as archive:
        for name in _GRAPHS if archive else ():
            if archive and (entry := _top(archive) + name) in archive.namelist():
                writer = migration.writer_of(json.loads(archive.read(entry)))
                return writer if release_of(writer) > _torch.RELEASE else None
    return None


def _top(archive: zipfile.ZipFile) -> str:
    """Torch's later archives keep all entries in one folder, of any name."""
    names = archive.namelist()
    return "" if not names or "version" in names else names[0].partition("/")[0] + "/"


@contextlib.contextmanager
def _peek(f: File) -> Iterator[zipfile.ZipFile | None]:
    """None for what is no archive, so that torch words that error."""
    with contextlib.ExitStack() as stack:
        try:
            if not isinstance(f, str | os.PathLike):
                stack.callback(f.seek, f.tell())
            archive = stack.enter_context(zipfile.ZipFile(f))
        except (OSError, zipfile.BadZipFile, AttributeError):
            archive = None
        yield archive


@contextlib.contextmanager
def _draft_for(f: File) -> Iterator[str | IO[bytes]]:
    if not isinstance(f, str | os.PathLike):
        with tempfile.TemporaryFile() as file:
            yield file
        return
    try:  # beside the file there is likely to be room for it
        folder = tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.abspath(f)))
    except OSError:
        folder = tempfile.TemporaryDirectory()
    with folder as name:
        yield os.path.join(name, os.path.basename(f))  # the archive records its own name


def _opened(f: File, mode: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    return open(f, mode) if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f)
