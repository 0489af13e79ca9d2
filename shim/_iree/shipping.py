"""Build what ships: a binary for the user's target, and an archive of its weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from iree.turbine import aot

from .._errors import StructureError
from .._files.targets import drafted
from . import externals, pipeline, programs, targets
from .checkpoints.matching import Checkpoint
from .pipeline import Job
from .programs import Program
from .run.archives import File, Parameters
from .run.cache import Built
from .run.compiler import expanded, require_one_release
from .run.module import Module
from .sources import Options, Sources, check_paths


class Shipment:
    """A request to compile. Nothing is compiled until a method needs the code."""

    def __init__(
        self,
        output: aot.ExportOutput | Program | Mapping[str, Program],
        *,
        target: str | None,
        flags: Sequence[str],
        parameters: Parameters = (),
        checkpoint: File | None,
        check: bool,
        cache: File | None,
    ) -> None:
        """Take the arguments of `compile_iree`, and load the programs."""
        require_one_release()
        options = Options(expanded(flags), check, cache)
        named = targets.chosen(target, options.flags)
        self.target = named or targets.SHIPPED
        self.target_of_calls = named or targets.HOST
        self.source = _source(output, parameters, checkpoint, options)
        self._for_calls: tuple[Job, Built] | None = None

    def for_calls(self) -> tuple[Job, Built]:
        """Build the code that calls from Python run."""
        job = self.source if isinstance(self.source, Job) else self.source.for_calls()
        self._for_calls = job, pipeline.build(job, self.target_of_calls)
        return self._for_calls

    @functools.cached_property
    def binary(self) -> bytes:
        """The code for the target, which needs no archive but the user's own."""
        return self._binary_of(self._whole)

    def save(self, binary: File, weights: File | None) -> Job:
        """Write the binary, and with `weights` its archive. Write neither if the build fails."""
        if isinstance(self.source, Sources):
            check_paths((), binary, weights, self.source.checkpoint)
        elif weights:
            raise StructureError("`weights` is for programs or files that have no `parameters`")
        with drafted(binary) as draft:
            if isinstance(self.source, Job) or weights is None:
                Path(draft).write_bytes(self.binary)
                return self._whole
            with drafted(weights) as archive:
                job = self.source.in_archive(Path(archive))
                Path(draft).write_bytes(self._binary_of(job))
                return job

    @property
    def _whole(self) -> Job:
        return self.source if isinstance(self.source, Job) else self.source.inside

    def _binary_of(self, job: Job) -> bytes:
        if self._for_calls and self.target == self.target_of_calls:
            called, built = self._for_calls
            if job.module is called.module:
                return built.binary
        return pipeline.build(job, self.target).binary


def _source(
    output: aot.ExportOutput | Program | Mapping[str, Program],
    parameters: Parameters,
    checkpoint: File | None,
    options: Options,
) -> Job | Sources:
    """Return a job if the user has placed the weights, and otherwise the programs."""
    if checkpoint is not None and (parameters or isinstance(output, aot.ExportOutput)):
        raise StructureError("`checkpoint` is for programs or files, and in place of `parameters`")
    if isinstance(output, aot.ExportOutput):
        return options.job(Module.of(output), parameters)
    loaded = programs.loaded(output)
    if checkpoint is not None:
        return Sources(loaded, Checkpoint(checkpoint), options)
    externals.refuse_unfilled(loaded)
    if parameters or externals.are_marked(loaded):
        return options.job(programs.imported(loaded), parameters)
    return Sources(loaded, None, options)
