"""Let turbine's `arg_device` name arguments, where it wants the MLIR function's argument numbers.

`aot.export` and `export_program` both end in an `ExportTargetDef`, however they were imported.
That is after tracing, so their own wrappers look for a wrong name first.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
from iree.turbine.aot.tensor_traits import DeviceAffinity
from torch.export import ExportedProgram

from .._structure.align import is_container
from .._structure.call import Call, bind
from .._structure.errors import Faults, StructureError, a
from .._structure.match import match, match_keys
from .._structure.program import exported_call
from .._structure.readings import names
from .._structure.tree import Kind, Node, build
from ._types import Original


def by_name(init: Original, definition: Any, target: Any, *rest: Any, **options: Any) -> None:
    if isinstance(target, ExportedProgram) and (arg_device := options.get("arg_device")):
        devices = {k: _affinity(each) for k, each in arg_device.items() if not isinstance(k, str)}
        if len(devices) < len(arg_device):
            _add_named(target, arg_device, devices)
        options["arg_device"] = devices
    init(definition, target, *rest, **options)


def check_export(export: Original, model: Any, /, *args: Any, **options: Any) -> Any:
    if isinstance(model, torch.nn.Module):
        _refuse_before_tracing(
            model, args if options.get("args") is None else options["args"], options
        )
    return export(model, *args, **options)


def check_program(export: Original, builder: Any, /, f: Any = None, **options: Any) -> Any:
    if f is not None:
        _refuse_before_tracing(MethodType(f, builder.root_module), options.get("args"), options)
    return export(builder, f, **options)


def _refuse_before_tracing(model: Any, args: Any, options: dict[str, Any]) -> None:
    arg_device = options.get("arg_device") or {}
    if any(isinstance(key, str) for key in arg_device):
        _named_devices(bind(model, args, options.get("kwargs")), arg_device)


def _add_named(
    program: ExportedProgram, arg_device: Mapping[Any, Any], devices: dict[int, Any]
) -> None:
    call = traced = exported_call(program)
    if program.example_inputs:  # they have the field names of a registered node
        args, kwargs = program.example_inputs
        paths = [node.path for node in traced.arguments]
        call = replace(traced, arguments=tuple(map(build, [*args, *kwargs.values()], paths)))
    pairs = zip(call.leaves(), traced.leaves(), strict=True)
    inputs = [leaf for leaf, in_graph in pairs if in_graph.kind is Kind.TENSOR]  # no constants
    named = _named_devices(call, arg_device)
    for number, leaf in enumerate(inputs):
        if leaf in named and devices.setdefault(number, named[leaf]) != named[leaf]:
            raise StructureError(f"{leaf.path}: is given two devices, by name and as {number}")


def _named_devices(call: Call, arg_device: Mapping[Any, Any]) -> dict[Node, Any]:
    named = {key: each for key, each in arg_device.items() if isinstance(key, str)}
    faults = Faults(theirs="arg_device has")
    devices: dict[Node, Any] = {}
    for pair in match_keys(names(call, call.signatures[-1]), named, faults, "argument"):
        for node, device in _place(*pair, faults):
            if devices.setdefault(node, device) != device:
                faults.add(node.path, "is given two devices")
    if faults:
        raise StructureError(
            faults.message(f"arg_device does not fit the arguments of {call.title}")
        )
    return devices


def _place(node: Node, device: Any, faults: Faults) -> Iterator[tuple[Node, Any]]:
    if device is None:
        return
    if node.kind is Kind.NOT_PASSED:
        faults.add(node.path, "was not passed")
    elif isinstance(affinity := _affinity(device), DeviceAffinity):
        if node.kind is Kind.CONSTANT:
            faults.add(node.path, "is a constant, which is on no device")
        yield from ((tensor, affinity) for tensor in node.tensors())
    elif node.type is not None:
        for pair in match(node, device, faults):
            yield from _place(*pair, faults)
    elif is_container(device):
        faults.add(node.path, f"the argument is 1 value, arg_device has {len(device)}")
    else:
        faults.add(node.path, f"a device is an ordinal or a DeviceAffinity, not {a(device)}")


def _affinity(device: Any) -> Any:
    is_ordinal = type(device) in (int, str) and str(device).isdecimal()
    return DeviceAffinity(str(device)) if is_ordinal else device
