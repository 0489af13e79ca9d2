"""Choose where `save` writes, so that a failure leaves the user's file as it was."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from .container import File


def written_whole(f: File) -> contextlib.AbstractContextManager[File]:
    """Yields a file that can also be read: `f` itself if it is new or empty, or else a draft."""
    if isinstance(f, str | os.PathLike):
        is_empty = os.path.isfile(f) and not os.path.getsize(f) and os.access(f, os.R_OK)
        return _emptied_on_failure(f) if is_empty or not os.path.lexists(f) else _drafted(f)
    return _emptied_on_failure(f) if _is_empty_stream(f) else _drafted(f)


def _is_empty_stream(f: IO[bytes]) -> bool:
    if not (isinstance(f, io.BytesIO | io.BufferedRandom) and f.seekable() and f.tell() == 0):
        return False
    size = f.seek(0, os.SEEK_END)
    f.seek(0)
    return size == 0


@contextlib.contextmanager
def _emptied_on_failure(f: File) -> Iterator[File]:
    is_new = isinstance(f, str | os.PathLike) and not os.path.exists(f)
    try:
        yield f
    except BaseException:
        with contextlib.suppress(OSError):
            if not isinstance(f, str | os.PathLike):
                f.truncate(f.seek(0))
            elif is_new:
                os.remove(f)
            else:
                os.truncate(f, 0)
        raise


@contextlib.contextmanager
def _drafted(f: File) -> Iterator[File]:
    """It is copied into the file rather than moved, which would lose links, owner and readers."""
    with _draft_for(f) as draft:
        yield draft
        rewinds = not isinstance(draft, str) and draft.tell() == 0
        with _opened(draft, "rb") as source, _opened(f, "wb") as target:
            source.seek(0)
            shutil.copyfileobj(source, target)
            target.flush()
        if rewinds and isinstance(f, io.IOBase) and f.seekable():
            f.seek(0)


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
