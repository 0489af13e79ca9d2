"""Check the paths of a command before it starts its work, so that it loses no file."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from .._errors import LoadError, StructureError
from . import container


def check_paths(
    inputs: Collection[str], outputs: Sequence[str], also_read: Sequence[str] = ()
) -> None:
    """Raise unless each input is a saved program, and each output can be a file of its own."""
    for path in inputs:
        reason = container.why_it_is_no_program(path)
        if reason:
            raise LoadError(f"{path} {reason}")
    for number, path in enumerate(outputs):
        if any(_is_same_file(path, each) for each in (*inputs, *also_read)):
            raise StructureError(f"{path} is an input too, and would be lost; name another output")
        if any(_is_same_file(path, each) for each in outputs[:number]):
            raise StructureError(f"{path} is named for two outputs; give each its own file")
        if os.path.isdir(path):
            raise StructureError(f"{path} is a folder; name a file")
        folder = os.path.dirname(os.path.realpath(path))
        if not os.path.isdir(folder):
            raise StructureError(f"{path} cannot be written: there is no folder {folder}")


def _is_same_file(one: str, other: str) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)
