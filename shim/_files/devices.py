"""The devices of a saved program: torch's, and IREE's, for which it needs turbine and marks."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from .._calls.graph.nodes import NodeInfo
from .._calls.graph.programs import Graphs, editable
from .._calls.program.moving import moved_to_cpu
from .._calls.program.weights import Weights
from .._patches import patcher
from .._patches.steps import step, unchanged
from . import weights
from .container import Archive

_TRAIT = "_turbine_device_tensor_trait"
_is_for_the_cpu = ContextVar("is_for_the_cpu", default=False)

Source = ExportedProgram | str | os.PathLike[str] | IO[bytes]


def portable(source: Source) -> ExportedProgram:
    """Return a program or a file's program, on the CPU and with plain tensors as its weights."""
    program = _on_the_cpu(source)
    # A weight may wrap other tensors, as one that torchao has quantized does.
    if any(hasattr(x, "__tensor_flatten__") for x in Weights(program).values()):
        program = editable(program).run_decompositions({})
    return program


def _on_the_cpu(source: Source) -> ExportedProgram:
    """Return a program or a file's program with the CPU in place of any GPU."""
    if isinstance(source, ExportedProgram):
        return moved_to_cpu(source)
    token = _is_for_the_cpu.set(True)
    try:
        with patcher.hooked("gpu-files"):
            return moved_to_cpu(torch.export.load(source))
    finally:
        _is_for_the_cpu.reset(token)


def read_device(read: Callable[..., Any], /, *args: object, **kwargs: object) -> torch.device:
    """Read a device of a graph or a weight, within `portable` as the CPU."""
    device: torch.device = read(*args, **kwargs)
    return torch.device("cpu") if _is_for_the_cpu.get() and device.type != "meta" else device


def restore_storage(restore: Callable[..., Any], storage: object, location: str) -> object:
    """Put a pickled tensor on its device, within `portable` on the CPU."""
    return restore(storage, "cpu" if _is_for_the_cpu.get() and location != "meta" else location)


def describe(program: ExportedProgram) -> dict[str, int] | None:
    """Return the device of each weight that turbine has marked, or None if it marked nothing."""
    has_operator = any(NodeInfo(x).namespace == "iree" for x in Graphs(program).nodes())
    if not (has_operator or any(_TRAIT in vars(x) for x in Weights(program).values())):
        return None
    from iree.turbine.aot import DeviceTensorTrait

    traits = {name: DeviceTensorTrait.get(x) for name, x in Weights(program).items()}
    return {name: int(trait.ordinal) for name, trait in traits.items() if trait}


@step("saved-record", otherwise=unchanged)
def without_traits(program: ExportedProgram) -> ExportedProgram:
    """Return a copy whose weights lack turbine's mark of their device, which the record holds."""

    def unmarked(tensor: torch.Tensor) -> torch.Tensor:
        if _TRAIT not in vars(tensor):
            return tensor
        plain = weights.like(tensor, tensor.detach())
        vars(plain).update({name: each for name, each in vars(tensor).items() if name != _TRAIT})
        return plain

    return Weights(program).program_with(unmarked)


@step("other-files")
def missing_in(archive: Archive) -> str | None:
    """Return a kind of device that the file's tensors are on, and that torch cannot find here."""
    graphs = b"".join(map(archive.read, archive.graphs().values()))
    for kind in sorted(set(re.findall(rb'"device": ?\{"type": ?"(cuda|xpu|mps)"', graphs))):
        backend = getattr(torch, kind.decode(), None)
        if not getattr(backend, "is_available", bool)():
            return str(kind.decode())
    return None


def restore(program: ExportedProgram, devices: Mapping[str, int]) -> None:
    """Mark the weights of a loaded program with their devices."""
    from iree.turbine.aot import DeviceTensorTrait

    tensors = Weights(program)
    for name, ordinal in devices.items():
        DeviceTensorTrait(int(ordinal)).set(tensors[name])
