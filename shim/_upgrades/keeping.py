"""The pytest plugin by which `python -m shim matrix` compares the programs that tests export.

It runs within the tests' process, which has the classes and operators that their programs need.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.export import ExportedProgram

from .._calls.program.weights import Weights
from .._files.devices import portable
from .._specs.export import pipeline
from .._specs.export.state import Export
from .diff import diff


@pytest.fixture(autouse=True)
def _keep_programs(request: pytest.FixtureRequest) -> Iterator[None]:
    """Save what a test exports. On a later release, compare that with the first release's."""
    folder = Path(os.environ["SHIM_TEST_KEPT"])
    first = Path(os.environ["SHIM_TEST_KEPT_FIRST"])
    stem = hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:16]
    failures: dict[str, str] = {}  # by the name of each file, why it could not be saved
    trace = pipeline.trace_once

    def trace_and_save(entry: Callable[..., Any], export: Export) -> ExportedProgram:
        program = trace(entry, export)
        name = f"{stem}-{len(failures) + 1}.pt2"
        failures[name] = _save(program, folder / name)
        return program

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "trace_once", trace_and_save)
        yield
    if folder == first:
        return
    for number, (name, failure) in enumerate(failures.items(), 1):
        is_noticeable, text = (False, failure) if failure else _compare(first / name, folder / name)
        (folder / name).unlink(missing_ok=True)
        title = request.node.nodeid + (f", export {number}" if len(failures) > 1 else "")
        found = {"test": title, "is_noticeable": is_noticeable, "text": text}
        (folder / name).with_suffix(".json").write_text(json.dumps(found))


def _save(program: ExportedProgram, path: Path) -> str:
    try:
        torch.export.save(program, path)
    except Exception as error:
        return f"not compared, since it cannot be saved: {error}"
    return ""


def _compare(old: Path, new: Path) -> tuple[bool, str]:
    """Return whether a caller could notice, and the text of the differences if there are any."""
    if not old.exists():
        return False, "not compared, since the first release has kept no such program"
    try:
        before = portable(old)
        found = diff(before, _with_values_of(before, portable(new)))
    except Exception as error:
        return True, f"cannot be compared: {error}"
    return found.is_noticeable, str(found) if found.is_noticeable or found.operators else ""


def _with_values_of(old: ExportedProgram, new: ExportedProgram) -> ExportedProgram:
    """Give the new program the old one's weights, since a test may draw them at random."""
    before, after = Weights(old), Weights(new)
    same = {
        tensor: before[name]
        for name, tensor in after.items()
        # The tracer numbers the constants that `forward` makes, in another way on each release.
        if name in before and "lifted_tensor" not in name
        if (before[name].shape, before[name].dtype) == (tensor.shape, tensor.dtype)
    }
    return after.program_with(lambda each: _holding(each, same.get(each, each)))


def _holding(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    tensor.data = values.detach().clone()
    return tensor
