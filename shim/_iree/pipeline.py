"""From a module to a binary that has been checked: the cache, the attempts, and the verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch

from .._progress import log, phase
from .._verify.verdict import Unchecked, Wrong
from .check.checking import Checker
from .check.failures import explained
from .run import cache
from .run.archives import Archives, File
from .run.cache import Built
from .run.compiler import CompileError, Compiler
from .run.machine import CannotRun, Crash, Setup
from .run.module import Module
from .targets import HOST, Target, for_any_machine


class Job(NamedTuple):
    """All that a build depends on, but for its target."""

    module: Module
    compiler: Compiler
    archives: Archives
    check: bool
    cache: File | None = None

    def setup(self, binary: bytes, target: Target) -> Setup:
        gpu = None if target.is_cpu else (target.driver, target.gpu_here() or 0)
        return Setup(
            binary, self.compiler.devices, torch.get_num_threads(), self.archives.files, gpu
        )

    def checker(self, built: Built, target: Target) -> Checker:
        target = target._replace(is_tuned=built.is_tuned)
        setup = self.setup(built.binary, target)
        return Checker(self.module, self.archives, setup, target, self.compiler.flags)


_Failure = Wrong | CompileError | Crash


def build(job: Job, target: Target) -> Built:
    """Compile for a target and check the code, or take it from the cache. Raise if it is wrong.

    Code that cannot run here is unchecked. The module is then checked on this CPU in its place.
    """
    path = None
    if job.cache is not None:
        given = [entry.given for entry in job.module.entries]
        path = cache.path_of(job.cache, job.compiler, given, target, job.archives)
    built = cache.look_up(path) if path else None
    if not built or (job.check and not built.is_right):
        built = _first_that_is_right(job, target, built)
        if path:
            cache.write(path, built)
    if not built.is_tuned:
        log.warning("the code for %s is not tuned, and may be several times slower", target.name)
    if target.device == "cuda" and job.compiler.devices > 1:
        log.warning("IREE's runtime will very likely fail on several CUDA devices")
    if job.check and built.cannot_run:
        is_right = target != HOST and _is_right_on_this_cpu(job)
        instead = ". The same module is right on this machine's CPU" if is_right else ""
        log.warning("the code is unchecked: %s%s", built.cannot_run, instead)
    return built


def _is_right_on_this_cpu(job: Job) -> bool:
    flags = for_any_machine(job.compiler.flags)
    compiler = Compiler(job.module.mlir, job.module.programs, flags)
    return build(job._replace(compiler=compiler), HOST).is_right


def _first_that_is_right(job: Job, target: Target, cached: Built | None) -> Built:
    failures: list[_Failure] = []
    for attempt in job.compiler.attempts(target):
        outcome = _try(job, attempt, cached)
        if isinstance(outcome, Built):
            for failure in failures:
                log.warning("the tuned code for %s cannot be used: %s", target.name, failure)
            return outcome
        failures.append(outcome)
        # An operator that the front end refuses would fail without tuning too.
        if isinstance(outcome, CompileError) and outcome.operators:
            break
    _raise_for(failures, job, attempt)


def _try(job: Job, target: Target, cached: Built | None) -> Built | _Failure:
    """Compile once, unless the cache has that binary, and check it."""
    try:
        if cached and cached.is_tuned == target.is_tuned:
            built = cached
        else:
            with phase(f"compiling for {target.name}"):
                binary = job.compiler.compile(target)
            built = Built(target.is_tuned, binary, target.why_not_here(job.compiler.devices) or "")
        return _checked(job, built, target) if job.check and not built.cannot_run else built
    except CannotRun as reason:
        return built._replace(cannot_run=str(reason))
    except (CompileError, Crash) as failure:
        return failure


def _checked(job: Job, built: Built, target: Target) -> Built | Wrong:
    is_right = True
    for entry in job.module.entries:
        match job.checker(built, target).verdict_on(entry):
            case Wrong() as wrong:
                return wrong
            case Unchecked(reason):
                log.warning("compile_iree has not checked %s: %s", entry.name, reason)
                is_right = False
    return built._replace(is_right=is_right)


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
