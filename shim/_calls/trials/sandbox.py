"""Run trials in a forked child, so that whatever the user's code changes there ends with it.

Where a child cannot serve, the trials run in this process, and only their own restoring is left.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Concatenate, Generic, NoReturn, ParamSpec, TypeVar

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..._memory import bytes_in, free_bytes
from ..._specs.programs.symbols import sizes_of
from ..graph.nodes import value_of
from ..graph.programs import Graphs
from ..sizes.shape_env import example_of
from .kernels import WithSafeKernels

_log = logging.getLogger("shim.trials")
_Subjects = TypeVar("_Subjects")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# A trial may take this much processor time, and more for each element that its graph computes.
_LEAST_SECONDS = 3
_SECONDS_PER_ELEMENT = 2e-7
_MOST_IDLE_SECONDS = 5  # a child that waits this long is waiting for a thread that it lacks
_SET_PARENT_DEATH_SIGNAL = 1  # an option of Linux's `prctl`
_KEEP_FREED_MEMORY = {-1: 2**30, -3: 2**25}  # glibc's thresholds for trimming and for `mmap`


class Sandbox(Generic[_Subjects]):
    """The place where the trials of one program run. Nothing is started before the first trial.

    `prepare` makes the subjects that each trial gets. It is told whether it runs in a child.
    """

    def __init__(
        self,
        program: ExportedProgram,
        prepare: Callable[[bool], AbstractContextManager[_Subjects]],
    ) -> None:
        self._program = program
        self._prepare = prepare
        self._open = ExitStack()
        self._child: tuple[int, Connection] | None = None
        self._local: _Subjects | None = None

    def run(
        self,
        trial: Callable[Concatenate[_Subjects, _Arguments], _Result],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Result | None:
        """Run a trial. Return None if it has shown nothing, since it hung, crashed or exited.

        The function, its arguments and its result must be such that they can be pickled.
        """
        _log.debug("%s%r", trial.__name__, args)
        if self._child is None and self._local is None and can_fork(self._program):
            with contextlib.suppress(OSError):  # the system has no room for another process
                self._child = self._fork()
        result: _Result | None
        if self._child is None:
            result = self._run_here(trial, args, kwargs)
        else:
            result = self._run_in_child(*self._child, (trial, args, kwargs))
        if result is None:
            self.close()  # the next trial starts afresh
        return result

    def close(self) -> None:
        self._child = None
        self._local = None
        self._open.close()

    def _run_here(
        self, trial: Callable[..., _Result], args: Sequence[object], kwargs: dict[str, object]
    ) -> _Result | None:
        try:
            if self._local is None:
                self._local = self._open.enter_context(self._prepare(False))
            with WithSafeKernels():  # type: ignore[no-untyped-call]
                return trial(self._local, *args, **kwargs)
        except (Exception, SystemExit):
            _log.debug("the trial has shown nothing", exc_info=True)
            return None

    def _run_in_child(self, pid: int, pipe: Connection, request: object) -> _Result | None:
        with contextlib.suppress(EOFError, OSError):  # the child has ended
            start = _processor_time(pid)
            pipe.send(request)
            used = idle = 0.0
            while not pipe.poll(1):
                before, used = used, _processor_time(pid) - start
                idle = idle + 1 if used == before else 0
                if idle >= _MOST_IDLE_SECONDS or used > self._seconds:
                    _log.debug("the trial has taken too long")
                    return None
            answer: tuple[_Result | None, str] = pipe.recv()
            result, failure = answer
            if failure:
                _log.debug("the trial has shown nothing: %s", failure)
            return result
        return None

    @functools.cached_property
    def _seconds(self) -> float:
        values = pytree.tree_leaves([value_of(node) for node in Graphs(self._program).nodes()])
        shapes = example_of([sizes_of(each) for each in values if torch.is_tensor(each)])
        elements = sum(torch.Size(size or 1 for size in shape).numel() for shape in shapes)
        return _LEAST_SECONDS + _SECONDS_PER_ELEMENT * elements

    def _fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        self._open.enter_context(ours)
        # Ctrl-C has to wait until there is a way to end the child.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with theirs, warnings.catch_warnings():
                # From 3.12 Python warns that a child of several threads may hang. Ours has a limit.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
                if pid == 0:
                    self._serve(theirs)
            self._open.callback(_end, pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid, ours

    def _serve(self, pipe: Connection) -> NoReturn:
        """Be the child: run each trial that arrives, and never return into the caller's code."""
        try:
            _detach(keep=pipe.fileno())
            with self._prepare(True) as subjects:
                while True:
                    trial, args, kwargs = pipe.recv()
                    pipe.send((trial(subjects, *args, **kwargs), ""))
        except BaseException as error:
            pipe.send((None, repr(error)))
        finally:
            os._exit(0)


def can_fork(program: ExportedProgram) -> bool:
    """Return whether a child can run the program: it needs Linux, and cannot use a GPU."""
    nodes = list(Graphs(program).nodes())
    devices = {getattr(value_of(node), "fake_device", None) for node in nodes}
    is_on_the_cpu = all(each.type == "cpu" for each in devices if each)
    compiled = _compiled_in_eager()
    needs_threads = compiled and any(str(x.target).rpartition(".")[0] in compiled for x in nodes)
    return sys.platform == "linux" and is_on_the_cpu and not needs_threads


def _compiled_in_eager() -> set[str]:
    """Return the custom operators that turbine compiles as they run. A child cannot do that."""
    turbine = sys.modules.get("iree.turbine.runtime.op_reg.base")
    if turbine is None:
        return set()
    default = turbine.CustomOp.eager_execute
    operators = turbine.ALL_CUSTOM_OP_REGS.items()
    return {name for name, each in operators if type(each).eager_execute is default}


def _detach(keep: int) -> None:
    """Limit the child's memory and its life, and cut it off from the files that are open."""
    import resource

    os.setpgid(0, 0)
    libc = ctypes.CDLL(None)
    libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # Each trial needs the memory that the last has freed, and fresh pages are slow to get.
    for option, value in _KEEP_FREED_MEMORY.items() if hasattr(libc, "mallopt") else ():
        libc.mallopt(option, value)
    gc.freeze()  # a collection would copy each page that holds an object of the parent's
    torch.set_num_threads(1)  # the parent's OpenMP threads do not exist here
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {keep, nowhere}:
        os.dup2(nowhere, descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = bytes_in("/proc/self/status", "VmSize") + (free_bytes() or 0) // 2
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    with contextlib.suppress(OSError):  # if a container runs out of memory, the child goes first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _processor_time(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")


def _end(pid: int) -> None:
    """Kill the child and any process that it has started, and wait for it."""
    for kill in os.killpg, os.kill:  # it may not have made its group yet
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # the caller may ignore SIGCHLD
        os.waitpid(pid, 0)
