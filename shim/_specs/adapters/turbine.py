"""Let turbine's `arg_device` name arguments, where it wants the MLIR function's argument numbers.

`aot.export` and `export_program` both end in an `ExportTargetDef`, however they were imported.
That is after tracing, so their own wrappers look for a wrong name first.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from iree.turbine.aot.tensor_traits import DeviceAffinity
from torch.export import ExportedProgram

from ..._errors import Problems, StructureError, plural, with_article
from ..arguments.call import Call, bind
from ..arguments.match import match_keys
from ..arguments.tree import Key, Kind, TreeNode
from ..dynamic_shapes.align import is_container
from ..dynamic_shapes.prefixes import entries
from ..dynamic_shapes.readings import names
from ..export.state import export_class
from ..programs.inputs import exported_call, has_call


def by_name(init: Callable[..., Any], self: Any, target: Any, *rest: Any, **options: Any) -> None:
    """Turn the names in an entry point's `arg_device` into the numbers that turbine takes."""
    arg_device = options.get("arg_device")
    if arg_device:
        devices = {key: _affinity(each) for key, each in arg_device.items()}
        if isinstance(target, ExportedProgram) and has_call(target):
            devices = _by_number(target, arg_device)
        options["arg_device"] = devices
    init(self, target, *rest, **options)


def check_numbers(
    attributes: Callable[..., Any], affinities: Any, arguments_count: int, context: object
) -> object:
    """Refuse a key that is no argument's number, which turbine would pass over."""
    _refuse_other_keys(affinities or {}, arguments_count)
    return attributes(affinities, arguments_count, context)


def check_export(export: Callable[..., Any], model: Any, /, *args: Any, **options: Any) -> object:
    """Refuse a wrong name in the `arg_device` of `aot.export`, before the model is traced."""
    if isinstance(model, torch.nn.Module):
        example = args if options.get("args") is None else options["args"]
        _refuse_before_tracing(model, example, options)
    elif options.get("arg_device") and not isinstance(model, ExportedProgram):
        keys = ", ".join(map(repr, options["arg_device"]))
        what = f"{with_article(model)} has no arguments"
        raise StructureError(f"arg_device names {keys}, but {what}; give it to each function")
    return export(model, *args, **options)


def check_program(
    export: Callable[..., Any], builder: Any, /, f: Any = None, **options: Any
) -> object:
    """Refuse a wrong name in the `arg_device` of `export_program`, before it is traced."""
    if f is not None:
        _refuse_before_tracing(MethodType(f, builder.root_module), options.get("args"), options)
    return export(builder, f, **options)


def _refuse_before_tracing(model: object, args: object, options: dict[str, Any]) -> None:
    arg_device = options.get("arg_device") or {}
    if any(isinstance(key, str) for key in arg_device):
        _named_devices(bind(model, args, options.get("kwargs")), arg_device)


def _by_number(program: ExportedProgram, arg_device: Mapping[Key, object]) -> dict[Key, object]:
    call = exported_call(program, export_class().signature_of(program))
    is_input = [leaf.kind is Kind.TENSOR for leaf in call.leaves()]  # a constant has no number
    devices = {key: _affinity(each) for key, each in arg_device.items() if not isinstance(key, str)}
    _refuse_other_keys(devices, sum(is_input))
    if len(devices) == len(arg_device):
        return devices

    call = call.with_containers(program.call_spec.in_spec)
    named = _named_devices(call, arg_device)
    for number, leaf in enumerate(itertools.compress(call.leaves(), is_input)):
        if leaf in named and not _is_same(devices.setdefault(number, named[leaf]), named[leaf]):
            raise StructureError(f"{leaf.path}: is given two devices, by name and as {number}")
    return devices


def _refuse_other_keys(devices: Mapping[Key, object], count: int) -> None:
    problems = Problems()
    for key in devices:
        if isinstance(key, str):
            problems.add("", f"no argument {key!r}; those of this function have only numbers")
        elif key not in range(count):
            problems.add("", f"no argument {key!r}; the function has {plural(count, 'input')}")
    problems.raise_any("arg_device does not fit the arguments")


def _is_same(one: DeviceAffinity, other: DeviceAffinity) -> bool:
    """Compare two devices. Turbine would tell the ordinal 1 from the ordinal "1"."""
    return bool((str(one.ordinal), one.queues) == (str(other.ordinal), other.queues))


def _named_devices(call: Call, arg_device: Mapping[Key, object]) -> dict[TreeNode, object]:
    named = {key: each for key, each in arg_device.items() if isinstance(key, str)}
    problems = Problems(theirs="arg_device has")
    devices: dict[TreeNode, object] = {}
    for pair in match_keys(names(call, call.signatures[-1]), named, problems, "argument"):
        for node, device in _place(*pair, problems):
            if not _is_same(devices.setdefault(node, device), device):
                problems.add(node.path, "is given two devices")
    problems.raise_any(f"arg_device does not fit the arguments of {call.title}")
    return devices


def _place(node: TreeNode, spec: object, problems: Problems) -> Iterator[tuple[TreeNode, object]]:
    for each, device in entries(node, spec, _is_device, problems):
        if _is_device(device):
            if each.is_constant:
                problems.add(each.path, "is a constant, which is on no device")
            yield from ((tensor, _affinity(device)) for tensor in each.tensors())
        elif is_container(device):
            problems.add(each.path, f"the argument is 1 value, arg_device has {len(device)}")
        else:
            found = with_article(device)
            problems.add(each.path, f"a device is an ordinal or a DeviceAffinity, not {found}")


def _is_device(value: object) -> bool:
    return isinstance(_affinity(value), DeviceAffinity)


def _affinity(device: object) -> object:
    is_ordinal = type(device) in (int, str) and str(device).isdecimal()
    return DeviceAffinity(str(device)) if is_ordinal else device
