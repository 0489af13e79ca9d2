"""Run compiled code, here or in a new process. Imports no torch, so that one starts quickly."""

from __future__ import annotations

import functools
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import iree.runtime as runtime
import numpy
from numpy.typing import NDArray

# How the runtime says that a module is for a device or an instruction set that is not here.
_FOR_ANOTHER_MACHINE = re.compile("INCOMPATIBLE|UNAVAILABLE|not found or unavailable")
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)  # the exit codes on POSIX and on Windows


class Array(NamedTuple):
    """A tensor in a form that needs no torch."""

    data: NDArray[numpy.uint8] | None  # its bytes, since numpy lacks some dtypes; None if empty
    shape: Sequence[int]
    element_type: str = ""
    device: int = 0


class Invocation(NamedTuple):
    """One call of a compiled function."""

    function: str
    inputs: Sequence[Array | int] = ()
    written: Sequence[int] = ()  # these inputs are returned after the results


class Setup(NamedTuple):
    """All that it takes to load a binary."""

    binary: bytes
    devices: int
    threads: int
    archives: Mapping[str, Sequence[str]]  # by scope
    gpu: tuple[str, int] | None = None  # a driver, and the number of one of its devices


class Crash(RuntimeError):
    """Compiled code has failed, or ended its process."""


class CannotRun(Crash):
    """Compiled code is for another kind of machine."""


class Refusal(Crash):
    """Compiled code has refused a call, by one of its checks."""


class Machine:
    """Holds a loaded module. No buffer leaves a call: one that outlived it would crash Python."""

    def __init__(self, setup: Setup) -> None:
        instance = runtime.VmInstance()
        # IREE's context is not safe to call from several threads.
        self._lock = threading.Lock()
        self._devices = [_device(setup) for _ in range(setup.devices)]
        self._is_on_a_gpu = setup.gpu is not None
        self._module = runtime.VmModule.copy_buffer(instance, setup.binary)
        modules = [runtime.create_hal_module(instance, devices=self._devices), self._module]
        providers = [_provider(scope, files) for scope, files in setup.archives.items()]
        if providers:
            modules.insert(0, runtime.create_io_parameters_module(instance, *providers))
        try:
            self._context = runtime.VmContext(instance, modules=modules)
        except (RuntimeError, ValueError) as error:
            # Each driver has its own words for code that is for another GPU.
            if setup.gpu or _FOR_ANOTHER_MACHINE.search(str(error)):
                raise CannotRun("this machine cannot run the target") from error
            raise

    def run(self, invocation: Invocation) -> list[Array]:
        with self._lock:
            return self._run(invocation)

    def _run(self, invocation: Invocation) -> list[Array]:
        inputs = [x if isinstance(x, int) else self._upload(x) for x in invocation.inputs]
        arguments = runtime.VmVariantList(len(inputs))
        for each in inputs:
            push = arguments.push_int if isinstance(each, int) else arguments.push_ref
            push(each)
        results = runtime.VmVariantList(1)
        function = self._module.lookup_function(invocation.function)
        try:
            self._context.invoke(function, arguments, results)
        except RuntimeError as error:
            # The runtime gives a status only as text.
            _, is_refused, reason = str(error).partition("FAILED_PRECONDITION; ")
            if is_refused:
                raise Refusal(reason.split("; \n")[0]) from error
            raise
        views = [results.get_variant(at).deref(runtime.HalBufferView) for at in range(len(results))]
        views += [inputs[at] for at in invocation.written]
        return list(map(self._download, views))

    def _upload(self, array: Array) -> runtime.HalBufferView:
        device = self._devices[array.device]
        usage = runtime.BufferUsage.DEFAULT
        buffer = device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=usage if self._is_on_a_gpu else usage | runtime.BufferUsage.MAPPING,
            device=device,
            buffer=array.data,
        )
        element_type = getattr(runtime.HalElementType, array.element_type)
        return runtime.HalBufferView(buffer, list(array.shape), element_type)

    def _download(self, view: runtime.HalBufferView) -> Array:
        if not view.byte_length:
            return Array(None, list(view.shape))
        readable = self._on_the_host(view.get_buffer()) if self._is_on_a_gpu else view
        data = readable.map().asarray([view.byte_length], numpy.dtype("uint8"))
        return Array(data.copy(), list(view.shape))

    def _on_the_host(self, buffer: runtime.HalBuffer) -> runtime.HalBuffer:
        """Copy a GPU's buffer. The runtime's own `to_host` fails on Vulkan, for its alignment."""
        (device,) = self._devices
        copy = device.allocator.allocate_buffer(
            memory_type=runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE,
            allowed_usage=runtime.BufferUsage.TRANSFER_TARGET | runtime.BufferUsage.MAPPING_SCOPED,
            allocation_size=buffer.byte_length(),
        )
        semaphore = device.create_semaphore(0)
        begun, done = (runtime.HalFence.create_at(semaphore, each) for each in (0, 1))
        device.queue_copy(buffer, copy, wait_semaphores=begun, signal_semaphores=done)
        done.wait()
        return copy


def has_element_type(name: str) -> bool:
    return hasattr(runtime.HalElementType, name)


def run_apart(setup: Setup, invocations: Sequence[Invocation]) -> list[list[Array]]:
    """Run invocations in a new interpreter. A fork would hang once the runtime has threads."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job")
        with path.open("wb") as file:
            pickle.dump((setup, invocations), file, pickle.HIGHEST_PROTOCOL)
        code = "import importlib, sys; sys.path += sys.argv[3:]; "
        code += "importlib.import_module(sys.argv[1]).serve(sys.argv[2])"
        first, last = _import_paths()
        done = subprocess.run(
            [sys.executable, "-c", code, __name__, path, *last],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(first), "TORCH_EXPORT_SHIM": "off"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode in _ILLEGAL_INSTRUCTION:
            raise CannotRun("this processor lacks an instruction of the target")
        if done.returncode < 0:
            raise Crash(f"the compiled code crashes: {signal.strsignal(-done.returncode)}")
        if done.returncode:
            reason = done.stderr.strip()[-500:] or f"exit code {done.returncode:#x}"
            raise Crash(f"the compiled code crashes: {reason}")
        with path.open("rb") as file:
            results: list[list[Array]] | Crash = pickle.load(file)
    if isinstance(results, Crash):
        raise results
    return results


def serve(path: str) -> None:
    """Run the job that `run_apart` has written to a file, and replace it by its results."""
    with open(path, "rb") as file:
        setup, invocations = pickle.load(file)
    results: list[list[Array]] | Crash
    try:
        machine = Machine(setup)
        results = list(map(machine.run, invocations))
    except Crash as error:
        results = error
    except Exception as error:
        results = Crash(f"the compiled code fails: {error}")
    with open(path, "wb") as file:
        pickle.dump(results, file, pickle.HIGHEST_PROTOCOL)
    os._exit(0)  # the runtime can crash while Python takes it down


def _import_paths() -> tuple[list[str], list[str]]:
    """Split this process's `sys.path` in two. The user's folders go last, to hide no library."""
    paths = list(map(os.path.abspath, sys.path))
    own = {os.getcwd(), paths[0]}
    root = str(Path(__file__).parents[__name__.count(".")])
    return [each for each in paths if each not in own], [root, *own.intersection(paths)]


def _device(setup: Setup) -> runtime.HalDevice:
    if setup.gpu is None:
        return _driver(setup.threads).create_default_device()
    name, number = setup.gpu
    driver = runtime.get_driver(name)
    return driver.create_device(driver.query_available_devices()[number])


@functools.cache
def _driver(threads: int) -> runtime.HalDriver:
    """Make a driver. It reads the flag once, so that is put back for the user's own drivers."""
    # The synchronous driver runs on the caller's thread, which saves waking a worker.
    if threads == 1:
        return runtime._binding.create_hal_driver("local-sync")
    runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    try:
        return runtime._binding.create_hal_driver("local-task")
    finally:
        runtime.flags.parse_flags("--task_topology_group_count=0")


def _provider(scope: str, files: Sequence[str]) -> runtime.ParameterProvider:
    index = runtime.ParameterIndex()
    for file in files:
        index.load(file, mmap=False)  # saving over a mapped file would kill the process
    return index.create_provider(scope=scope)
