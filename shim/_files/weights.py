"""Make weights load as they were saved: their values, their ties, and whether they are trained."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from .._calls.program.weights import Weights
from .._compat import Json
from .._patches.steps import step, unchanged

Described = Json  # the record's JSON under `weights`
Shared = Mapping[str, tuple[str, str]]  # by a tensor's name: another program, and its name there


@step("saved-views", otherwise=unchanged)
def with_plain_values(program: ExportedProgram) -> ExportedProgram:
    """Resolve conjugated and negated views, whose flag torch drops, and views of meta tensors."""

    def resolved(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta and tensor.storage_offset():  # torch takes the offset for an address
            return like(tensor, torch.empty_like(tensor))
        if not (tensor.is_conj() or tensor.is_neg()):
            return tensor
        return like(tensor, tensor.detach().resolve_conj().resolve_neg())

    return Weights(program).program_with(resolved)


def without_values(program: ExportedProgram) -> ExportedProgram:
    """Return a copy in which each plain weight is one element, repeated."""

    def shrunk(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        if not (is_plain and tensor.layout is torch.strided and tensor.numel() > 1):
            return tensor
        return like(tensor, tensor.detach()[(0,) * tensor.dim()].clone().expand(tensor.shape))

    return Weights(program).program_with(shrunk)


def shared_between(programs: Mapping[str, ExportedProgram]) -> dict[str, Shared]:
    """Return, for each program of a package, the tensors that an earlier one has too."""
    first: dict[torch.Tensor, tuple[str, str]] = {}  # a tensor hashes by its identity
    shared: dict[str, Shared] = {}
    for key, program in programs.items():
        tensors = Weights(program)
        shared[key] = {name: first[each] for name, each in tensors.items() if each in first}
        first = {each: (key, name) for name, each in tensors.items()} | first
    return shared


@step("loaded-weights")
def share(programs: Mapping[str, ExportedProgram], described: Mapping[str, Described]) -> None:
    """Give the loaded programs of a package one tensor again for each that they shared."""
    tensors = {key: Weights(each) for key, each in programs.items()}
    for key, program in programs.items():
        for name, (other, its_name) in described.get(key, {}).get("shared", {}).items():
            holder = program.state_dict if name in program.state_dict else program.constants
            holder[name] = tensors[other][its_name]


def describe(program: ExportedProgram, shared: Shared) -> Described:
    """Return what the record says of a program's weights."""
    tensors = Weights(program)
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return {
        "tied": [each for each in names.values() if len(each) > 1],
        "trained": [name for name, tensor in tensors.items() if tensor.requires_grad],
        "shared": shared,
    }


@step("loaded-weights")
def restore(program: ExportedProgram, described: Described) -> None:
    """Tie and freeze the weights of a loaded program as they were."""
    tensors = Weights(program)
    trained = set(described["trained"])
    for name, tensor in tensors.items():
        if tensor.requires_grad != (name in trained):
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            # Only a leaf of autograd can be frozen, and a loaded tensor may be a view.
            own = tensor if is_parameter else tensor.detach()
            tensors[name] = own.requires_grad_(name in trained)
    for first, *others in described["tied"]:
        tensors |= dict.fromkeys(others, tensors[first])
    for holder in (program.state_dict, program.constants):
        holder.update({name: tensors[name] for name in holder if name in tensors})


def read_as_tensors(read: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Have parameters read as tensors. Torch makes each trainable, which fails for integers."""
    config = read(*args, **kwargs)
    for each in config.config.values():
        each.is_param = False
    return config


def read_flat(read: Callable[..., Any], data: bytes, tensor_meta: Any, /, *args: object) -> object:
    """Make a weight on the meta device without torch's warning that it has no bytes."""
    if tensor_meta.device.type != "meta":
        return read(data, tensor_meta, *args)
    from torch._export.serde.serialize import deserialize_scalar_type, deserialize_size

    dtype = deserialize_scalar_type(tensor_meta.dtype)
    return torch.empty(deserialize_size(tensor_meta.sizes), dtype=dtype, device="meta")


def make_parameters(load: Callable[..., Any], archive_reader: object, model_name: str) -> object:
    """Make parameters of the weights that `read_as_tensors` has had read as plain tensors."""
    from torch.export.pt2_archive import _package, constants

    weights = load(archive_reader, model_name)
    if isinstance(weights, dict):
        entry = constants.WEIGHTS_CONFIG_FILENAME_FORMAT.format(model_name)
        config = inspect.unwrap(_package._load_payload_config)(archive_reader, entry).config
        for name, each in config.items():
            if each.is_param and not each.use_pickle:
                weights[name] = torch.nn.Parameter(weights[name], each.tensor_meta.requires_grad)
    return weights


def like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Make `new` a parameter if `old` is one, and as trainable."""
    if isinstance(old, torch.nn.Parameter):
        return torch.nn.Parameter(new, old.requires_grad)
    return new.requires_grad_(old.requires_grad)
