"""Make weights load as they were saved: their values, their ties, and whether they are trained."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._compat import Original
from . import internals


def with_plain_values(program: ExportedProgram) -> ExportedProgram:
    """Torch writes a tensor's bytes, and not the flag that conjugates or negates them."""

    def resolved(tensor: torch.Tensor) -> torch.Tensor:
        if not (tensor.is_conj() or tensor.is_neg()):
            return tensor
        return _like(tensor, tensor.detach().resolve_conj().resolve_neg())

    return internals.with_weights(program, resolved)


def without_values(program: ExportedProgram) -> ExportedProgram:
    """Each plain weight is one element, repeated."""

    def shrunk(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        if not (is_plain and tensor.layout is torch.strided and tensor.numel() > 1):
            return tensor
        return _like(tensor, tensor.detach()[(0,) * tensor.dim()].clone().expand(tensor.shape))

    return internals.with_weights(program, shrunk)


def describe(program: ExportedProgram) -> dict[str, Any]:
    """For the record."""
    tensors, names = _compat.tensors_of(program), dict[int, list[str]]()
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {
        "tied": [each for each in names.values() if len(each) > 1],
        "trained": [name for name, tensor in tensors.items() if tensor.requires_grad],
    }


def restore(program: ExportedProgram, described: Mapping[str, Any]) -> None:
    tensors, trained = _compat.tensors_of(program), set(described["trained"])
    for name, tensor in tensors.items():
        if tensor.requires_grad != (name in trained):
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            own = tensor if is_parameter else tensor.detach()  # not a view of a trained one
            tensors[name] = own.requires_grad_(name in trained)
    for first, *others in described["tied"]:
        tensors |= dict.fromkeys(others, tensors[first])
    for holder in (program.state_dict, program.constants):
        holder.update({name: tensors[name] for name in holder if name in tensors})


def read_as_tensors(read: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Torch makes each parameter trainable, which fails for integers. `make_parameters` follows."""
    config = read(*args, **kwargs)
    for each in config.config.values():
        each.is_param = False
    return config


def make_parameters(load: Original, archive_reader: Any, model_name: str) -> Any:
    from torch.export.pt2_archive import _package, constants

    weights = load(archive_reader, model_name)
    if isinstance(weights, dict):
        entry = constants.WEIGHTS_CONFIG_FILENAME_FORMAT.format(model_name)
        config = inspect.unwrap(_package._load_payload_config)(archive_reader, entry).config
        for name, each in config.items():
            if each.is_param and not each.use_pickle:
                weights[name] = torch.nn.Parameter(weights[name], each.tensor_meta.requires_grad)
    return weights


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    if isinstance(old, torch.nn.Parameter):
        return torch.nn.Parameter(new, old.requires_grad)
    return new.requires_grad_(old.requires_grad)
