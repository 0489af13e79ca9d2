"""Turn the checks of values into MLIR that reads one number from each device for each group."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from iree.compiler import ir

from . import mlir
from .value_checks import CHECK

_FLAG = "!torch.vtensor<[],i1>"
_NUMBER = "!torch.vtensor<[],si32>"
_MOST_FUSED = 16  # flags in one kernel; the runtime refuses a kernel with more than 64 buffers
_AFFINITIES = ("iree.abi.affinity", "stream.affinity")


def emit_in(function: ir.Operation) -> None:
    """Replace the imported checks. The host learns which of them fails first, if any does."""
    operations = [each.operation for each in function.regions[0].blocks[0].operations]
    operations = [each for each in operations if each.name != "torch.constant.str"]
    groups = [
        list(run) for are_checks, run in itertools.groupby(operations, _is_check) if are_checks
    ]
    devices = _devices_in(function, operations) if groups else {}
    for group in groups:
        by_device: dict[str, list[ir.Operation]] = {}
        for check in group:
            by_device.setdefault(devices.get(check.operands[0]) or "0", []).append(check)
        with group[0].location, ir.InsertionPoint(group[-1]):
            # All devices are read before the first check can fail.
            outcomes = [
                x for each in by_device.values() for x in zip(each, _read(each), strict=True)
            ]
            for check, fails in outcomes:
                with check.location:
                    mlir.fail_if(fails, check.operands[1].owner.attributes["value"].value)
        for check in group:
            check.erase()


def strip(function: ir.Operation) -> None:
    """Erase each check of a function, with all that was computed only for one."""
    operations = [each.operation for each in function.regions[0].blocks[0].operations]
    for_checks = {each for each in operations if each.name == mlir.FAILURE}
    for operation in reversed(operations):
        if operation in for_checks and not any(any(x.uses) for x in operation.results):
            makers = (each.owner for each in operation.operands)
            for_checks.update(x.operation for x in makers if not isinstance(x, ir.Block))
            operation.erase()


def _is_check(operation: ir.Operation) -> bool:
    return mlir.operator_of(operation) == str(CHECK)


def _read(checks: Sequence[ir.Operation]) -> list[ir.Value]:
    """Return for each check on one device whether it is the first that fails."""
    # IREE cannot compile a reduction that it has fused with a broadcast.
    flags = [mlir.create("torch.aten.any", _FLAG, mlir.awaited(x.operands[0])) for x in checks]
    if len(flags) == 1:
        return [mlir.create("torch.aten.Bool.Tensor", "!torch.bool", *flags)]
    first = _number(-1)
    for at, flag in reversed(list(enumerate(flags))):
        first = mlir.create("torch.aten.where.self", _NUMBER, flag, _number(at), first)
        first = first if at % _MOST_FUSED else mlir.awaited(first)
    read = mlir.create("torch.aten.Int.Tensor", "!torch.int", first)
    numbers = map(mlir.integer, range(len(checks)))
    return [mlir.create("torch.aten.eq.int", "!torch.bool", read, each) for each in numbers]


def _number(value: int) -> ir.Value:
    return mlir.constant("torch.vtensor.literal", _NUMBER, f"dense<{value}> : tensor<si32>")


def _devices_in(function: ir.Operation, operations: Sequence[ir.Operation]) -> dict[ir.Value, str]:
    """Return the device of each tensor: that of its transfer, its global, or else its operands."""
    if not any(map(_moves_to_a_device, operations)):
        return {}
    of_globals = {
        each.attributes["sym_name"].value: _device_named_in(each.attributes)
        for each in mlir.operations_in(function.parent, "util.global")
    }
    devices: dict[ir.Value, str] = {}
    if "arg_attrs" in function.attributes:
        named = map(_device_named_in, function.attributes["arg_attrs"])
        devices = dict(zip(function.regions[0].blocks[0].arguments, named, strict=True))
    for operation in operations:
        if operation.name == "util.global.load":
            device = of_globals.get(operation.attributes["global"].value, "")
        elif _moves_to_a_device(operation):
            device = operation.operands[0].owner.attributes["value"].value
        else:
            tensors = (each for each in operation.operands if each in devices)
            device = next(filter(None, map(devices.__getitem__, tensors)), "")
        # A size has no device, even if it is read from a tensor.
        devices |= {each: device for each in operation.results if "tensor" in str(each.type)}
    return devices


def _moves_to_a_device(operation: ir.Operation) -> bool:
    """Return whether it is a transfer or a barrier, which turbine expands only after importing."""
    return "logical_device" in mlir.operator_of(operation)


def _device_named_in(attributes: ir.OpAttributeMap | ir.DictAttr) -> str:
    """Return the number of the device that a global or an argument is on, or nothing."""
    texts = (str(attributes[name]) for name in _AFFINITIES if name in attributes)
    return "".join(re.findall(r"@__device_(\d+)", next(texts, "")))
