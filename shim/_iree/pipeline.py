"""From a module to a binary that has been checked: the cache, each target in turn, the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from .._verify.verdict import Unchecked, Wrong
from .check.checking import Checker
from .check.failures import explained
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


_Failure = Wrong | CompileError | Crash


def build(job: Job, targets: Sequence[Target]) -> Built:
    """Build for the first target that is not wrong. Raise if there is none."""
    path = None
    if job.cache is not None:
        given = [entry.given for entry in job.module.entries]
        path = cache.path_of(job.cache, job.compiler, given, targets, job.archives)
    cached = cache.read(path) if path else None
    if cached and (cached.is_right or not job.check):
        return cached

    failures: list[_Failure] = []
    for target in targets:
        outcome = _try(job, target, cached)
        if isinstance(outcome, Built):
            if path:
                cache.write(path, outcome)
            return outcome
        log.info("compile_iree cannot use %s: %s", target[-1], outcome)
        is_repeated = _gist(outcome) in map(_gist, failures)
        failures.append(outcome)
        if is_repeated or (isinstance(outcome, CompileError) and outcome.operators):
            break
    _raise_for(failures, job, target)


def _try(job: Job, target: Target, cached: Built | None) -> Built | _Failure:
    """Compile for one target, unless the cache has that binary, and check it."""
    try:
        with phase("compiling"):
            is_cached = cached and cached.target == target
            built = cached if cached and is_cached else Built(target, job.compiler.compile(target))
        return _checked(job, built) if job.check else built
    except CannotRun as failure:
        if not names_a_target(job.compiler.flags):
            return failure
        log.warning("compile_iree has not checked the code: %s", failure)
        return built._replace(cannot_run=str(failure))
    except (CompileError, Crash) as failure:
        return failure


def _checked(job: Job, built: Built) -> Built | Wrong:
    is_right = True
    for entry in job.module.entries:
        match job.checker(built).verdict_on(entry):
            case Wrong() as wrong:
                return wrong
            case Unchecked(reason):
                log.warning("compile_iree has not checked %s: %s", entry.name, reason)
                is_right = False
    return built._replace(is_right=is_right)


def _gist(failure: _Failure) -> object:
    """What went wrong, without the figures that differ between targets."""
    if isinstance(failure, Wrong):
        return failure.culprit or failure.reason
    return failure.errors[:1] if isinstance(failure, CompileError) else failure.args


def _raise_for(failures: Sequence[_Failure], job: Job, last_target: Target) -> NoReturn:
    """Raise for the first code that was wrong, or else for the last failure."""
    failure = next((each for each in failures if isinstance(each, Wrong)), failures[-1])
    if isinstance(failure, Wrong):
        raise RuntimeError(f"{failure}\n  `check=False` takes the code as it is.")
    if isinstance(failure, Crash):
        raise failure
    with phase("looking for the operator that fails"):
        error = explained(failure, job.module.programs, last_target, job.compiler.flags)
    raise error from failure.__cause__
