"""From a module to a binary that has been checked: the cache, each target in turn, the verdict."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _compat
from .._errors import CompileWarning
from .check import failures
from .check.checking import Checker, Fault
from .run import cache
from .run.archives import Archives, File
from .run.cache import Built
from .run.compiler import CompileError, Compiler, Target, names_a_target
from .run.machine import CannotRun, Crash, Setup
from .run.module import Module
from .run.progress import log, phase


class Job(NamedTuple):
    """All that a build depends on, but for its targets."""

    module: Module
    compiler: Compiler
    archives: Archives
    check: bool
    cache: File | None = None

    def setup(self, binary: bytes) -> Setup:
        return Setup(binary, self.compiler.devices, torch.get_num_threads(), self.archives.files)

    def checker(self, built: Built) -> Checker:
        setup = self.setup(built.binary)
        return Checker(self.module, self.archives, setup, built.target, self.compiler.flags)


class _Attempt(NamedTuple):
    """The outcome of compiling and checking for one target."""

    built: Built | None  # None if it does not compile, or crashes
    faults: Sequence[Fault] = ()
    failure: CompileError | Crash | None = None

    def complaint(self) -> str:
        """What went wrong, without the figures that differ between targets."""
        reasons = [each.reason.partition(": the largest")[0] for each in self.faults]
        return "\n".join(str(self.failure).splitlines()[:2] if self.failure else reasons)


def build(job: Job, targets: Sequence[Target]) -> Built:
    """Build for the first target that is right. If none is, warn of the first that runs."""
    path = None
    if job.cache is not None:
        path = cache.path_of(job.cache, job.compiler, targets, job.archives, job.check)
        cached = cache.read(path)
        if cached:
            return cached

    attempts: list[_Attempt] = []
    for target in targets:
        attempt = _try(job, target)
        if attempt.built and not attempt.faults:
            if path:
                cache.write(path, attempt.built)
            return attempt.built
        log.info("compile_iree cannot use %s: %s", target[-1], attempt.complaint())
        is_repeated = any(each.complaint() == attempt.complaint() for each in attempts)
        attempts.append(attempt)
        if is_repeated or _fails_in_the_front_end(attempt):
            break

    return _best_of(attempts, job, target)


def _best_of(attempts: Sequence[_Attempt], job: Job, last_target: Target) -> Built:
    """Warn of the faults of the first attempt that runs, and return it. Raise if none runs."""
    for built, faults, _ in attempts:
        for fault in faults:
            warnings.warn(str(fault), CompileWarning, stacklevel=_compat.frames_to_caller())
        if built:
            return built
    failure = attempts[-1].failure
    assert failure
    if isinstance(failure, Crash):
        raise failure
    with phase("looking for the operator that fails"):
        error = failures.explained(failure, job.module.programs, last_target, job.compiler.flags)
    raise error from failure.__cause__


def _try(job: Job, target: Target) -> _Attempt:
    try:
        with phase("compiling"):
            built = Built(target, job.compiler.compile(target))
    except CompileError as failure:
        return _Attempt(None, failure=failure)
    try:
        return _Attempt(built, list(job.checker(built).faults()) if job.check else [])
    except Crash as failure:
        if not (isinstance(failure, CannotRun) and names_a_target(job.compiler.flags)):
            return _Attempt(None, failure=failure)
        log.warning("compile_iree has not checked the code: %s", failure)
        return _Attempt(built._replace(cannot_run=str(failure)))


def _fails_in_the_front_end(attempt: _Attempt) -> bool:
    failure = attempt.failure
    return isinstance(failure, CompileError) and "'torch." in str(failure)
