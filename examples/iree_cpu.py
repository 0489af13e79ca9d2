"""Compile what turbine exported, and run it on one or more CPU devices."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import iree.compiler
import iree.runtime
import torch


def compile_for_cpus(exported, device_count):
    flags = ["--iree-llvmcpu-target-cpu=generic"]
    if version("iree-base-compiler").startswith("3.1."):
        target = "llvm-cpu"
    else:
        target = "local"
        flags.append("--iree-hal-local-target-device-backends=llvm-cpu")
    flags += [f"--iree-hal-target-device={target}[{index}]" for index in range(device_count)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlirbc")
        exported.save_mlir(path)
        # A subprocess, so that a crash of the compiler does not take Python with it.
        return iree.compiler.compile_file(str(path), extra_args=flags)


def run_on_cpus(binary, tensors, placement):
    """Call `main`, with each tensor on the device that `placement` gives it."""
    driver = iree.runtime.get_driver("local-task")
    devices = [driver.create_default_device() for _ in range(max(placement) + 1)]
    instance = iree.runtime.VmInstance()
    module = iree.runtime.VmModule.copy_buffer(instance, binary)
    hal = iree.runtime.create_hal_module(instance, devices=devices)
    context = iree.runtime.VmContext(instance, modules=[hal, module])
    # In a function of its own, so that the buffers are freed before the context.
    return _call(context, module.lookup_function("main"), devices, tensors, placement)


def _call(context, function, devices, tensors, placement):
    arrays = [
        iree.runtime.asdevicearray(devices[device], tensor.detach().contiguous().numpy())
        for tensor, device in zip(tensors, placement, strict=True)
    ]
    results = iree.runtime.FunctionInvoker(context, devices[0], function)(*arrays)
    results = results if isinstance(results, tuple | list) else [results]
    return [torch.tensor(result.to_host().copy()) for result in results]
