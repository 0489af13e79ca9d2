"""Let turbine's `arg_device` name arguments, where it wants the MLIR function's argument numbers.

`aot.export` and `export_program` both end in an `ExportTargetDef`, however they were imported.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from iree.turbine.aot.tensor_traits import DeviceAffinity
from torch.export import ExportedProgram

from .._structure.align import is_container
from .._structure.errors import Faults, StructureError, a
from .._structure.match import match, match_keys
from .._structure.program import exported_call
from .._structure.readings import names
from .._structure.tree import Kind, Node
from ._types import Original


def by_name(init: Original, definition: Any, target: Any, *rest: Any, **options: Any) -> None:
    if isinstance(target, ExportedProgram) and options.get("arg_device"):
        options["arg_device"] = _by_index(target, options["arg_device"])
    init(definition, target, *rest, **options)


def _by_index(program: ExportedProgram, arg_device: Mapping[Any, Any]) -> dict[int, Any]:
    devices = {key: _affinity(each) for key, each in arg_device.items() if not isinstance(key, str)}
    named = {key: each for key, each in arg_device.items() if isinstance(key, str)}
    if not named:
        return devices

    call, faults = exported_call(program), Faults(theirs="arg_device has")
    numbers = {node: number for number, node in enumerate(call.tensors())}  # constants have none
    for pair in match_keys(names(call, call.signatures[-1]), named, faults, "argument"):
        for node, device in _place(*pair, faults):
            if devices.setdefault(numbers[node], device) != device:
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
