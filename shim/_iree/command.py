"""`python -m shim compile`: from saved programs to IREE's own files."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch
from iree.turbine.support.conversions import TORCH_DTYPE_TO_IREE_TYPE_ASM as _ASM

from .. import _memory
from .._errors import StructureError
from .._explain.explain import explain
from .._files import commands
from .._files.targets import drafted
from .._progress import shown
from . import externals, pipeline, programs, targets
from .checkpoints import Checkpoint
from .run.archives import Archives
from .run.compiler import Compiler, expanded, require_one_release
from .run.entry import Entry
from .run.module import Module
from .targets import Target

_CHECK_OVERHEAD = 10**9  # bytes that the check needs beside three copies of the weights


def run(options: argparse.Namespace) -> None:
    """Compile and check. Nothing is written unless the code is right, or cannot be checked."""
    require_one_release()
    flags = expanded(options.flag)
    target = targets.chosen(options.target, flags) or targets.SHIPPED
    files = _by_entry_point(options.files)
    checkpoint = _checked_paths(options, files.values())
    with shown(), contextlib.ExitStack() as drafts:
        binary = Path(drafts.enter_context(drafted(options.output)))
        loaded: externals.Programs = programs.loaded(files)
        if not checkpoint:
            externals.refuse_unfilled(loaded)
        if options.check is None:
            _require_memory_for_the_check(loaded)
        archive = None
        if options.weights:
            archive = Path(drafts.enter_context(drafted(options.weights)))
            loaded = externals.archived(loaded, archive, checkpoint)
        module = programs.imported(loaded)
        read = archive if archive and module.has_externals() else ()
        archives = Archives(read, module.globals, are_copies=not checkpoint)
        check = options.check is not False
        job = pipeline.Job(module, Compiler(module.mlir, module.programs, flags), archives, check)
        binary.write_bytes(_built(job, target))
    for entry in module.entries:
        print(f"{entry.name}: {explain(entry.program)}\n")
    for entry in module.entries:
        print(shlex.join(_command_for(entry, options, target, job.compiler.devices)))


def _checked_paths(options: argparse.Namespace, files: Collection[str]) -> Checkpoint | None:
    """Refuse paths that would lose a file, and open the checkpoint if there is one."""
    if options.weights and not options.weights.endswith(".irpa"):
        raise StructureError(f"{options.weights}: IREE knows an archive by the suffix .irpa")
    if options.checkpoint and not options.weights:
        raise StructureError("--checkpoint fills an archive; name that with --weights FILE.irpa")
    checkpoint = Checkpoint(options.checkpoint) if options.checkpoint else None
    outputs = list(filter(None, [options.output, options.weights]))
    kept = [checkpoint.path, *checkpoint.files] if checkpoint else []
    commands.check_paths(files, outputs, list(map(str, kept)))
    return checkpoint


def _require_memory_for_the_check(loaded: externals.Programs) -> None:
    needed = _CHECK_OVERHEAD + 3 * externals.size_of(loaded)
    free = _memory.free_bytes()
    if free is not None and needed > free:
        raise StructureError(
            f"checking the code takes about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} "
            "GB are free. Pass --check to try all the same, or --no-check to ship it unchecked"
        )


def _built(job: pipeline.Job, target: Target) -> bytes:
    """The binary. Only a module with accessors shows its state, so such a one is checked first."""
    opened: Module = job.module.with_accessors()
    if opened.accessible and job.check and not target.why_not_here():
        compiler = Compiler(opened.mlir, opened.programs, job.compiler.flags)
        is_tuned = pipeline.build(job._replace(module=opened, compiler=compiler), target).is_tuned
        target = target._replace(is_tuned=is_tuned)
    return pipeline.build(job, target).binary


def _by_entry_point(files: Sequence[str]) -> dict[str, str]:
    """A file without a name is `main` if it is alone, and otherwise has its own stem."""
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
    """The words of a command that runs the function on zeros, at the sizes of its trace."""
    yield from ("iree-run-module", f"--module={options.output}", f"--function={entry.name}")
    for number in range(devices):
        yield f"--device={target.driver}" + ("" if target.is_cpu else f"://{number}")
    if options.weights:
        yield f"--parameters={externals.SCOPE}={options.weights}"
    assert entry.check.sizes
    for at in entry.taken:
        traced = entry.check.leaves[at].value
        shape = entry.check.sizes.contract.example[at]
        if torch.is_tensor(traced):
            yield f"--input={'x'.join([*map(str, shape), _ASM[traced.dtype]])}=0"
        else:
            yield f"--input={shape[0]}"
