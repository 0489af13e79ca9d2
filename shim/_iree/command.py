"""`python -m shim compile`: from saved programs to IREE's own files."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from iree.turbine.support.conversions import TORCH_DTYPE_TO_IREE_TYPE_ASM as _ASM

from .. import _memory
from .._errors import StructureError
from .._explain.explain import explain
from .._progress import shown
from . import externals
from .run.entry import Entry
from .shipping import Shipment
from .sources import Sources, check_paths
from .targets import Target

_CHECK_OVERHEAD = 10**9  # bytes that the check needs beside three copies of the weights
# `iree-run-module` parses no value of these types, and fills an input without one with zeros.
_WITHOUT_VALUES = {torch.bool: "i1", torch.complex64: "cf64", torch.complex128: "cf128"}


def run(options: argparse.Namespace) -> None:
    """Compile and check. Nothing is written unless the code is right, or cannot be checked."""
    files = _by_entry_point(options.files)
    if options.checkpoint and not options.weights:
        raise StructureError("--checkpoint fills an archive; name that with --weights FILE.irpa")
    check_paths(files.values(), options.output, options.weights, None)
    with shown():
        shipment = Shipment(
            files,
            target=options.target,
            flags=options.flag,
            checkpoint=options.checkpoint,
            check=options.check is not False,
            cache=options.cache,
        )
        if options.check is None and isinstance(shipment.source, Sources):
            _require_memory_for_the_check(shipment.source.programs)
        job = shipment.save(options.output, options.weights)
    for entry in job.module.entries:
        print(f"{entry.name}: {explain(entry.program)}\n")
    for entry in job.module.entries:
        print(shlex.join(_command_for(entry, options, shipment.target, job.compiler.devices)))


def _require_memory_for_the_check(loaded: externals.Programs) -> None:
    needed = _CHECK_OVERHEAD + 3 * externals.size_of(loaded)
    free = _memory.free_bytes()
    if free is not None and needed > free:
        raise StructureError(
            f"checking the code takes about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} "
            "GB are free. Pass --check to try all the same, or --no-check to ship it unchecked"
        )


def _by_entry_point(files: Sequence[str]) -> dict[str, str]:
    """Return a file without a name is `main` if it is alone, and otherwise has its own stem."""
    found = {}
    for text in files:
        name, equals, file = text.partition("=")
        if not equals or os.path.exists(text):
            name = "main" if len(files) == 1 else Path(text).stem
            file = text
        if name in found:
            raise StructureError(f"two files are called {name!r}; give each as NAME=FILE")
        found[name] = file
    return found


def _command_for(
    entry: Entry, options: argparse.Namespace, target: Target, devices: int
) -> Iterator[str]:
    """Yield the words of a command that runs the function on zeros, at the sizes of its trace."""
    yield from ("iree-run-module", f"--module={options.output}", f"--function={entry.name}")
    # Only these drivers take the number of a device. For the others the user has to name each.
    is_numbered = target.driver in ("cuda", "hip")
    for number in range(devices):
        yield f"--device={target.driver}" + (f"://{number}" if is_numbered else "")
    if options.weights:
        yield f"--parameters={externals.SCOPE}={options.weights}"
    assert entry.check.sizes
    for at in entry.taken:
        traced = entry.check.leaves[at].value
        shape = entry.check.sizes.contract.example[at]
        if torch.is_tensor(traced):
            element = _WITHOUT_VALUES.get(traced.dtype) or f"{_ASM[traced.dtype]}=0"
            yield f"--input={'x'.join([*map(str, shape), element])}"
        else:
            yield f"--input={shape[0]}"
