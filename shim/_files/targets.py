"""The one way to write a file: a draft beside it, flushed to the disk, and then renamed.

So a signal, a full disk or a second writer leaves the old file or a new one, and a reader never
sees half of one.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

from .._errors import both_classes
from .container import File

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_IN_PLACE = "To write over it in place, at the risk of losing it, pass an open file"


def written_whole(f: File) -> contextlib.AbstractContextManager[File]:
    """Yield a file that can be read and updated, and have it end up as `f`."""
    if isinstance(f, str | os.PathLike):
        return drafted(f)
    return _into_empty_stream(f) if _is_empty_stream(f) else _into_stream(f)


def drafted(path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[str]:
    """Yield the path to write to, and have that end up as `path` if the block succeeds."""
    path = os.fspath(path)
    place = os.path.realpath(path)
    if not os.path.exists(path):
        return _replacing(path, place)
    # An open file that has lost its name can still be reached, as `/dev/fd/3`.
    if not (os.path.isfile(path) and os.path.isfile(place)):
        return _into_device(path)
    # A rename ignores the permissions of the file that it replaces, so test them here.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    # Whoever has made an empty file may hold it open, as with a `NamedTemporaryFile`.
    return _replacing(path, place) if os.path.getsize(path) else _into_empty_file(path)


def opened_for_update(f: File) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open it here, since `zipfile` would empty a file that it cannot open for update."""
    return open(f, "r+b") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f)


def raise_if_full(draft: File) -> None:
    """After a failed write, raise the system's error for a full disk, which torch does not tell."""
    if isinstance(draft, str | os.PathLike):
        try:
            with open(draft, "ab") as file:
                file.write(bytes(2**20))
        except OSError as error:
            if error.errno in _DISK_IS_FULL:
                raise error from None


def close_archive(close: Callable[..., None], writer: Any, /, *error: object) -> None:
    """Close torch's writer. If that fails, never free it: it would try again, and abort Python."""
    try:
        close(writer, *error)
    except Exception:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(writer.archive_file))
        raise


@contextlib.contextmanager
def _replacing(path: str, place: str) -> Iterator[str]:
    # Torch writes a file's name into its archive, so the draft has the same, in a folder.
    folder = os.path.join(os.path.dirname(place), f".draft-{uuid.uuid4().hex[:12]}")
    draft = os.path.join(folder, os.path.basename(path))
    try:
        with _naming(path, is_replaced=True):
            os.mkdir(folder)  # on Windows, a file from `mkdtemp` would stay its owner's alone
        if os.path.exists(place):  # nobody may read the draft who may not read the file
            os.chmod(folder, 0o700)
        with _naming(path, only=_DISK_IS_FULL):
            yield draft
            _flush(draft)
        with _naming(path, is_replaced=True):
            _keep_mode_and_owner(place, draft)
            os.replace(draft, place)
        with contextlib.suppress(OSError):  # not every system can open a folder
            _flush(os.path.dirname(place), os.O_RDONLY)
    finally:
        with contextlib.suppress(OSError):  # a writer that has failed may hold the draft open
            os.truncate(draft, 0)
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _naming(path: str, only: tuple[int, ...] = (), *, is_replaced: bool = False) -> Iterator[None]:
    """Raise an error of the system again, for the user's path and not for the draft's."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (only and error.errno not in only):
            raise
        reason = os.strerror(error.errno)
        if is_replaced and os.path.exists(path):
            reason += f", so no draft beside the file can replace it. {_IN_PLACE}"
        # Torch raises a `RuntimeError` for most of these, and users catch that.
        classes: list[type] = [type(OSError(error.errno, reason)), RuntimeError]
        raise both_classes(*classes)(error.errno, reason, path) from None


def _flush(path: str, mode: int = os.O_WRONLY) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _keep_mode_and_owner(old: str, new: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        before = os.stat(old)
        # Changing the owner needs root, and Windows has no `chown`.
        with contextlib.suppress(PermissionError, AttributeError):
            os.chown(new, before.st_uid, before.st_gid)
        os.chmod(new, stat.S_IMODE(before.st_mode))


@contextlib.contextmanager
def _into_empty_file(path: str) -> Iterator[str]:
    try:
        with _naming(path, only=_DISK_IS_FULL):
            yield path
            _flush(path)
    except BaseException:
        os.truncate(path, 0)
        raise


@contextlib.contextmanager
def _into_device(path: str) -> Iterator[str]:
    """Copy into a device or a pipe, which can be neither replaced nor updated."""
    if os.path.isdir(path):
        with _naming(path):
            raise OSError(errno.EISDIR, "")
    with tempfile.TemporaryDirectory() as folder:
        draft = os.path.join(folder, os.path.basename(path))
        yield draft
        with _naming(path), open(draft, "rb") as source, open(path, "wb") as device:
            shutil.copyfileobj(source, device)


def _is_empty_stream(f: IO[bytes]) -> bool:
    if not (isinstance(f, io.BytesIO | io.BufferedRandom) and f.seekable() and f.tell() == 0):
        return False
    size = f.seek(0, os.SEEK_END)
    f.seek(0)
    return size == 0


@contextlib.contextmanager
def _into_empty_stream(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    try:
        yield stream
    except BaseException:
        with contextlib.suppress(OSError):
            stream.truncate(stream.seek(0))
        raise


@contextlib.contextmanager
def _into_stream(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as draft:
        yield draft
        # Some releases of torch rewind a stream after saving, and the caller may rely on that.
        is_rewound = draft.tell() == 0
        draft.seek(0)
        shutil.copyfileobj(draft, stream)
    stream.flush()
    if is_rewound and isinstance(stream, io.IOBase) and stream.seekable():
        stream.seek(0)
