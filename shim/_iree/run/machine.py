"""Run compiled code, here or in a new process. Imports no torch, so that one starts quickly."""

from __future__ import annotations

import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as runtime
import numpy


class Array(NamedTuple):
    data: Any  # flat bytes in a numpy array, since numpy lacks some dtypes
    shape: Sequence[int]
    element_type: str = ""
    device: int = 0


class Call(NamedTuple):
    function: str
    inputs: Sequence[Array | int] = ()
    written: Sequence[int] = ()  # these inputs are returned after the results


class Setup(NamedTuple):
    binary: bytes
    devices: int
    threads: int
    archives: Mapping[str, Sequence[str]]  # by scope


class Crash(RuntimeError):
    """Compiled code has failed, or ended its process."""


class Machine:
    """No buffer leaves a call, since one that outlived the context would crash the process."""

    def __init__(self, setup: Setup) -> None:
        driver, instance = _driver(setup.threads), runtime.VmInstance()
        self._devices = [driver.create_default_device() for _ in range(setup.devices)]
        self._module = runtime.VmModule.copy_buffer(instance, setup.binary)
        modules = [runtime.create_hal_module(instance, devices=self._devices), self._module]
        if providers := [_provider(*each) for each in setup.archives.items()]:
            modules.insert(0, runtime.create_io_parameters_module(instance, *providers))
        self._context = runtime.VmContext(instance, modules=modules)

    def run(self, call: Call) -> list[Array]:
        inputs = [each if isinstance(each, int) else self._upload(each) for each in call.inputs]
        arguments, results = runtime.VmVariantList(len(inputs)), runtime.VmVariantList(1)
        for each in inputs:
            (arguments.push_int if isinstance(each, int) else arguments.push_ref)(each)
        self._context.invoke(self._module.lookup_function(call.function), arguments, results)
        views = [results.get_variant(at).deref(runtime.HalBufferView) for at in range(len(results))]
        return [_download(each) for each in (*views, *(inputs[at] for at in call.written))]

    def _upload(self, array: Array) -> Any:
        device = self._devices[array.device]
        buffer = device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING,
            device=device,
            buffer=array.data,
        )
        element_type = getattr(runtime.HalElementType, array.element_type)
        return runtime.HalBufferView(buffer, list(array.shape), element_type)


def run_apart(setup: Setup, calls: Sequence[Call]) -> list[list[Array]]:
    """In a new interpreter, since a fork hangs once the runtime has started its threads."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job")
        with path.open("wb") as file:
            pickle.dump((setup, calls), file, pickle.HIGHEST_PROTOCOL)
        code = "import importlib, sys; importlib.import_module(sys.argv[1]).serve(sys.argv[2])"
        variables = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TORCH_EXPORT_SHIM": "off"}
        done = subprocess.run(
            [sys.executable, "-c", code, __name__, path],
            env=os.environ | variables,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        if done.returncode < 0:
            raise Crash(f"the compiled code crashes: {signal.strsignal(-done.returncode)}")
        if done.returncode:
            reason = done.stderr.rpartition("Error: ")[2].strip()
            raise Crash(f"the compiled code fails: {reason}")
        with path.open("rb") as file:
            results: list[list[Array]] = pickle.load(file)
            return results


def serve(path: str) -> None:
    with open(path, "rb") as file:
        setup, calls = pickle.load(file)
    machine = Machine(setup)
    with open(path, "wb") as file:
        pickle.dump([machine.run(call) for call in calls], file, pickle.HIGHEST_PROTOCOL)
    os._exit(0)  # the runtime can crash while Python takes it down


@functools.cache
def _driver(threads: int) -> Any:
    """The flag is read when a driver is made, and is put back for the user's own drivers."""
    runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    try:
        return runtime._binding.create_hal_driver("local-task")
    finally:
        runtime.flags.parse_flags("--task_topology_group_count=0")


def _provider(scope: str, files: Sequence[str]) -> Any:
    index = runtime.ParameterIndex()
    for file in files:
        index.load(file)
    return index.create_provider(scope=scope)


def _download(view: Any) -> Array:
    data = (
        view.map().asarray([view.byte_length], numpy.dtype("uint8")).copy()
        if view.byte_length
        else None
    )
    return Array(data, list(view.shape))
