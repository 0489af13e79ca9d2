"""Try the vetting of files on a torch that is newer than the tested ones."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Callable

import torch

from ..._errors import LoadError


class _Negating(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.neg()


class _CallsAFunction:
    """Calls a harmless function when it is unpickled."""

    def __reduce__(self) -> tuple[Callable[[], int], tuple[()]]:
        return os.getpid, ()


def probe() -> None:
    """Raise unless `load` refuses a pickle, and a graph, that call a function of Python."""
    file = io.BytesIO()
    torch.export.save(torch.export.export(_Negating(), (torch.ones(2),)), file)
    torch.export.load(_changed(file, lambda name, data: data))
    pickled = io.BytesIO()
    torch.save(((_CallsAFunction(),), {}), pickled)
    for change in (
        lambda name, data: pickled.getvalue() if "_inputs" in name else data,
        lambda name, data: data.replace(b"torch.ops.aten.neg.default", b"torch.os.getpid"),
    ):
        try:
            torch.export.load(_changed(file, change))
        except LoadError as refusal:
            if refusal.__cause__ is None:  # torch has not got to see it
                continue
        raise AssertionError("a file that calls a function is not refused")


def _changed(file: io.BytesIO, change: Callable[[str, bytes], bytes]) -> io.BytesIO:
    copy = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    copy.seek(0)
    return copy
