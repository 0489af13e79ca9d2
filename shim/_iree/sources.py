"""Turn programs into a job for the compiler, with their weights inside it or in an archive."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from .._errors import StructureError
from .._files import commands
from . import externals, programs
from .checkpoints.matching import Checkpoint
from .pipeline import Job
from .run.archives import Archives, File, Parameters
from .run.compiler import Compiler
from .run.module import Module

# Bytes of weights that go into the module. Each step to a binary makes another copy of those.
_MOST_INLINED = 2**26


class Options(NamedTuple):
    """What a user has asked of a build, beside its target."""

    flags: Sequence[str]
    check: bool
    cache: File | None

    def job(self, module: Module, parameters: Parameters = (), are_copies: bool = False) -> Job:
        module = module.with_accessors()
        archives = Archives(parameters, module.globals, are_copies=are_copies)
        compiler = Compiler(module.mlir, module.programs, self.flags)
        return Job(module, compiler, archives, self.check, self.cache)


class Sources:
    """Programs, and the checkpoint that has their weights if they have none themselves."""

    def __init__(
        self, loaded: externals.Programs, checkpoint: Checkpoint | None, options: Options
    ) -> None:
        self.programs = loaded
        self.checkpoint = checkpoint
        self._options = options
        self._temporary: tuple[Path, Job] | None = None

    @functools.cached_property
    def inside(self) -> Job:
        """A job whose module holds the weights."""
        loaded = self.programs
        if self._temporary:
            loaded = externals.inlined(loaded, self._temporary[0])
        return self._options.job(programs.imported(loaded))

    def in_archive(self, path: Path) -> Job:
        """Write the weights to an archive, and return a job whose module reads them there."""
        if self._temporary:
            shutil.copyfile(self._temporary[0], path)
            return self._temporary[1]
        return self._job_for(externals.archived(self.programs, path, self.checkpoint), path)

    def for_calls(self) -> Job:
        """Return a job that needs no file of the user's.

        Large weights go into a temporary archive, which is their source from then on.
        """
        if self.checkpoint is None and externals.size_of(self.programs) < _MOST_INLINED:
            return self.inside
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        path = Path(folder.name, "weights.irpa")
        self.programs = externals.archived(self.programs, path, self.checkpoint)
        job = self._job_for(self.programs, path)
        job.archives.folder = folder
        self._temporary = path, job
        return job

    def _job_for(self, archived: externals.Programs, path: Path) -> Job:
        module = programs.imported(archived)
        parameters = path if module.has_externals() else ()
        return self._options.job(module, parameters, are_copies=self.checkpoint is None)


def check_paths(
    inputs: Collection[str], binary: File, weights: File | None, checkpoint: Checkpoint | None
) -> None:
    """Refuse paths that would lose a file, or that IREE would not read."""
    if weights and not os.fspath(weights).endswith(".irpa"):
        raise StructureError(f"{weights}: IREE knows an archive by the suffix .irpa")
    outputs = [os.fspath(each) for each in (binary, weights) if each]
    kept = [checkpoint.path, *checkpoint.files] if checkpoint else []
    commands.check_paths(inputs, outputs, list(map(str, kept)))
