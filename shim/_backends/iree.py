"""Compile what turbine exported, and call it like the model. For tests and trials, on CPUs."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import iree.compiler
import iree.runtime as runtime
import torch
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind
from torch.utils import _pytree as pytree

from .._arguments.errors import CallError, Problems
from .._arguments.tree import Kind, build
from .._hook.changes import release_of
from .._program.calls import CallCheck
from . import lowering

File = str | os.PathLike[str]

_ELEMENT_TYPES = {
    torch.bool: "BOOL_8",
    torch.uint8: "UINT_8",
    **{getattr(torch, f"int{bits}"): f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"complex{bits}"): f"COMPLEX_{bits}" for bits in (64, 128)},
    torch.bfloat16: "BFLOAT_16",
}


def compile_iree(
    output: aot.ExportOutput,
    *,
    flags: Sequence[str] = (),
    parameters: File | Sequence[File] | Mapping[str, File] = (),
) -> Compiled:
    """Compile the result of `aot.export`, for as many CPU devices as it uses.

    `flags` go to the compiler, and replace a default of the same name. `parameters` are archives
    for the scope "model", or by scope.

    Raises:
        RuntimeError: IREE cannot compile it.
    """
    text = output.mlir_module.get_asm(large_elements_limit=8)
    count = 1 + max(map(int, re.findall(r"@__device_(\d+)", text)), default=0)
    return Compiled(output, _compile(output, _flags(text, count, flags)), count, parameters)


class Compiled:
    """Has each exported function as an attribute, and the compiler's output as `binary`."""

    def __init__(
        self, output: aot.ExportOutput, binary: bytes, count: int, parameters: Any
    ) -> None:
        self.binary = binary
        machine = _Machine(binary, count, parameters)
        info = aot.CompiledModule.get_info(output.compiled_module)
        for key, definition in info.class_info.exported_programs:
            if definition.public:
                program = lowering.decomposed(output.compiled_module, definition.exported_program)
                name, devices = definition.export_name or "main", definition.arg_device or {}
                function = Function(machine, name, program, devices)
                setattr(self, name, function)

    def __getattr__(self, name: str) -> Function:
        known = [key for key, each in vars(self).items() if isinstance(each, Function)]
        raise AttributeError(f"no exported program is called {name!r}, only {', '.join(known)}")


class Function:
    def __init__(
        self, machine: _Machine, name: str, program: ExportedProgram, devices: Mapping[int, Any]
    ) -> None:
        self._machine, self._name, self._program = machine, name, program
        self._check = CallCheck(program, needs_contract=True)
        self._devices = {number: int(each.ordinal) for number, each in devices.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        check, program = self._check, self._program
        leaves = [leaf.value for leaf in build(check.check(args, kwargs), "").leaves()]
        problems = Problems()
        for node, leaf in zip(check.leaves, leaves, strict=True):
            if torch.is_tensor(node.value) and getattr(leaf, "dtype", None) != node.value.dtype:
                found = getattr(leaf, "dtype", type(leaf).__name__)
                problems.add(
                    node.path, f"the program takes {node.value.dtype}, the call has {found}"
                )
        problems.raise_any(f"the call does not fit {self._name}", CallError)

        numbers = [at for at, node in enumerate(check.leaves) if node.kind is Kind.TENSOR]
        inputs = {
            at: self._machine.upload(leaves[at], self._devices.get(place, 0))
            for place, at in enumerate(numbers)
        }
        results = iter(self._machine.run(self._name, list(inputs.values())))
        with torch.no_grad():
            for at in check.aliases.written:
                leaves[at].copy_(_download(inputs[at], leaves[at].dtype))
        nodes = {node.name: node for node in program.graph.nodes}
        outputs = [
            spec.arg.value
            if isinstance(spec.arg, ConstantArgument)
            else _download(next(results), nodes[spec.arg.name].meta["val"].dtype)
            for spec in program.graph_signature.output_specs
            if spec.kind == OutputKind.USER_OUTPUT
        ]
        return pytree.tree_unflatten(outputs, program.call_spec.out_spec)


class _Machine:
    """No buffer leaves a call, since one that outlived the context would crash the process."""

    def __init__(self, binary: bytes, count: int, parameters: Any) -> None:
        driver, instance = runtime.get_driver("local-task"), runtime.VmInstance()
        self.devices = [driver.create_default_device() for _ in range(count)]
        self.module = runtime.VmModule.copy_buffer(instance, binary)
        modules = [runtime.create_hal_module(instance, devices=self.devices), self.module]
        if parameters:
            modules.insert(
                0, runtime.create_io_parameters_module(instance, *_providers(parameters))
            )
        self.context = runtime.VmContext(instance, modules=modules)

    def upload(self, value: Any, ordinal: int) -> Any:
        if not torch.is_tensor(value):
            return value
        data, device = value.detach().cpu().contiguous(), self.devices[ordinal]
        buffer = device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL,
            allowed_usage=runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING,
            device=device,
            buffer=data.reshape(-1).view(torch.uint8).numpy(),  # numpy lacks some dtypes
        )
        element_type = getattr(runtime.HalElementType, _ELEMENT_TYPES[data.dtype])
        return runtime.HalBufferView(buffer, list(data.shape), element_type)

    def run(self, name: str, inputs: list[Any]) -> list[Any]:
        arguments, results = runtime.VmVariantList(len(inputs)), runtime.VmVariantList(1)
        for each in inputs:
            (arguments.push_int if isinstance(each, int) else arguments.push_ref)(each)
        self.context.invoke(self.module.lookup_function(name), arguments, results)
        return [results.get_variant(place) for place in range(len(results))]


def _download(value: Any, dtype: torch.dtype) -> torch.Tensor:
    view = value if isinstance(value, runtime.HalBufferView) else value.deref(runtime.HalBufferView)
    tensor = torch.empty(list(view.shape), dtype=dtype)
    if tensor.numel():
        flat = tensor.view(-1).view(torch.uint8).numpy()
        flat[:] = view.map().asarray(list(flat.shape), flat.dtype)
    return tensor


def _providers(parameters: Any) -> list[Any]:
    if isinstance(parameters, str | os.PathLike):
        parameters = [parameters]
    scopes = parameters.items() if isinstance(parameters, Mapping) else [("model", parameters)]
    providers = []
    for scope, files in scopes:
        index = runtime.ParameterIndex()
        for file in [files] if isinstance(files, str | os.PathLike) else files:
            index.load(os.fspath(file))
        providers.append(index.create_provider(scope=scope))
    return providers


def _flags(text: str, count: int, flags: Sequence[str]) -> list[str]:
    release = release_of(version("iree-base-compiler"))
    target = "llvm-cpu" if release < (3, 2) else "local"
    defaults = [
        *(f"--iree-hal-target-device={target}[{index}]" for index in range(count)),
        "--iree-llvmcpu-target-cpu=generic",
    ]
    if target == "local":
        defaults.append("--iree-hal-local-target-device-backends=llvm-cpu")
    if count > 1 and release >= (3, 9):
        defaults.append("--iree-stream-affinity-solver-max-iterations=1024")  # 32 is one layer
    if re.search(r"func\.func .*f64", text):  # IREE would read the caller's doubles as floats
        defaults.append("--iree-input-demote-f64-to-f32=false")
    given = {flag.partition("=")[0] for flag in flags}
    return [*(flag for flag in defaults if flag.partition("=")[0] not in given), *flags]


def _compile(output: aot.ExportOutput, flags: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlirbc")
        output.save_mlir(path)
        try:  # in a subprocess, so that a crash of the compiler does not take Python with it
            return bytes(iree.compiler.compile_file(str(path), extra_args=flags))
        except iree.compiler.CompilerToolError as error:
            lines = str(error).splitlines()
            errors = [line for line in lines if "error: " in line][:3] or lines[1:4]
            summary = "\n  ".join(line[:500] for line in errors)
            raise RuntimeError(f"IREE cannot compile the program\n  {summary}") from error
