"""Choose where `save` writes, so that a failure or a race leaves the old file or a new one."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO

from .. import _compat
from .container import File


def written_whole(f: File) -> contextlib.AbstractContextManager[File]:
    """Yield a file that can be read and updated, and have it end up as `f`."""
    if isinstance(f, str | os.PathLike):
        return _over_old_file(os.fspath(f)) if os.path.lexists(f) else _as_new_file(os.fspath(f))
    return _into_empty_stream(f) if _is_empty_stream(f) else _into_stream(f)


def opened_for_update(f: File) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Open it here, since `zipfile` would empty a file that it cannot open for update."""
    return open(f, "r+b") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f)


@contextlib.contextmanager
def _as_new_file(path: str) -> Iterator[str]:
    if not os.access(os.path.dirname(path) or ".", os.W_OK):
        yield path  # so that torch raises its own error
        return
    with _draft_for(path) as draft:
        yield draft
        try:
            os.replace(draft, path)
        except OSError:  # the draft is on another file system, or this one renames nothing
            with _removed_on_failure(path):
                shutil.copyfile(draft, path)


@contextlib.contextmanager
def _over_old_file(path: str) -> Iterator[str]:
    """Write into the file itself. A renamed draft would lose its links, owner and open handles."""
    with _locked(path):
        if os.path.isfile(path) and not os.path.getsize(path) and _can_update(path):
            try:
                yield path
            except BaseException:
                os.truncate(path, 0)
                raise
        else:
            with _draft_for(path) as draft:
                yield draft
                _copy_or_move(draft, path)


def _copy_or_move(draft: str, path: str) -> None:
    """Copy the draft. If that fails once the old file is gone, move the draft into its place."""
    target = open(path, "wb")  # noqa: SIM115  (if this fails, the old file is still whole)
    try:
        with target, open(draft, "rb") as source:
            shutil.copyfileobj(source, target)
    except BaseException as error:
        place = os.path.realpath(path)
        if not os.path.isfile(place):
            raise
        shutil.copymode(place, draft)
        os.replace(draft, place)
        if not isinstance(error, OSError):
            raise
        warnings.warn(
            f"{path} could not be written in place ({error}), so it was replaced. Its hard links "
            "and open handles do not have the program.",
            RuntimeWarning,
            stacklevel=_compat.frames_to_caller(),
        )


@contextlib.contextmanager
def _draft_for(path: str) -> Iterator[str]:
    """A path beside the file, from where it can be renamed, or else among the temporary files."""
    # Torch writes the file's name into the archive, so the draft has the same.
    name = os.path.basename(path)
    with contextlib.ExitStack() as stack:
        try:
            beside = os.path.dirname(os.path.realpath(path))
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=beside))
            trial = os.path.join(folder, name)
            open(trial, "wb").close()
            # A folder that is mounted from an object store cannot open a file for update.
            open(trial, "r+b").close()
            os.remove(trial)  # ext4 flushes a file that is written over, which takes a while
        except OSError:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
        yield os.path.join(folder, name)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """Wait for any other process that saves to this file, where the system has such locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32" and os.path.isfile(path):
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context(open(path, "rb")), fcntl.LOCK_EX)
        yield


def _can_update(path: str) -> bool:
    try:
        open(path, "r+b").close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _removed_on_failure(path: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(path)
        raise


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
