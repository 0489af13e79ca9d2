"""Register the operators of other libraries that a file needs, or name the one that is missing.

A file cannot choose a module to import. Only those that are written here ever are.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import re
from collections.abc import Iterable

import torch

from .._patches.steps import step
from .container import Archive

_CALL = re.compile(rb'"target": ?"torch\.ops\.(?!aten\.)([A-Za-z]\w*)\.(\w+)')
# By default, transformers puts this operator into each mixture of experts that is not in bfloat16.
_EXPERTS = "transformers.grouped_mm_fallback"


def register(archive: Archive, records: Iterable[bytes | None]) -> None:
    """Import turbine for a program on several devices, and transformers for one with experts."""
    if any(map(_spans_devices, records)):
        try:
            importlib.import_module("iree.turbine.ops")
            importlib.import_module("iree.turbine.aot")  # for the traits in a file of format 4
        except ImportError as error:
            raise ImportError(
                f"the program spans devices, and needs iree-turbine: {error}"
            ) from error
    if _EXPERTS in (missing_in(archive) or ()):
        with contextlib.suppress(ImportError):  # loading then fails, and names the operator
            importlib.import_module("transformers.integrations.moe")


@step("other-files")
def missing_in(archive: Archive) -> list[str]:
    """Return the operators that the file's graphs call, and that nothing has registered."""
    graphs = map(archive.read, archive.graphs().values())
    calls = {(x.decode(), y.decode()) for graph in graphs for x, y in _CALL.findall(graph)}
    return sorted(f"{x}.{y}" for x, y in calls if not hasattr(getattr(torch.ops, x), y))


def _spans_devices(record: bytes | None) -> bool:
    """Return whether a record has turbine's devices. A damaged one is refused later."""
    if not record or b'"devices": {' not in record:
        return False
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        return json.loads(record).get("devices") is not None
    return False
