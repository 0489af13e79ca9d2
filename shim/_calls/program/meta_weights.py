"""Trace weights on the meta device as if they were on the device of the inputs.

The program is then the one that real weights would give, and keeps the meta tensors in their place.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.export import ExportedProgram

from ..._errors import CallError
from ..._patches import patcher
from ..._specs.programs.inputs import traced_inputs
from .weights import Weights

_device: ContextVar[torch.device | None] = ContextVar("device_of_meta_weights", default=None)


def device_of_inputs(
    weights: Iterable[torch.Tensor], inputs: Iterable[object]
) -> torch.device | None:
    """Return the device that meta weights stand for, or None unless only weights are meta."""
    if not any(each.is_meta for each in weights):
        return None
    devices = [each.device for each in inputs if isinstance(each, torch.Tensor)]
    if any(each.type == "meta" for each in devices):
        return None
    # A count or a position may be on the CPU beside inputs on a GPU.
    return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))


def device_for(program: ExportedProgram) -> torch.device | None:
    """Return the device that a program's meta weights stand for, if it has any."""
    weights = Weights(program).values()
    has_any = any(each.is_meta for each in weights)
    return device_of_inputs(weights, traced_inputs(program)) if has_any else None


@contextmanager
def traced_on(device: torch.device | None) -> Iterator[None]:
    """Make the fake copy of each meta tensor claim this device. None changes nothing."""
    token = _device.set(device)
    try:
        with patcher.hooked("meta-weights") if device else nullcontext():
            yield
    finally:
        _device.reset(token)


def make_fake(convert: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Make a fake tensor of a real one, and move it if that was on the meta device."""
    fake = convert(*args, **kwargs)
    device = _device.get()
    if device and getattr(fake, "fake_device", device).type == "meta":
        fake.fake_device = device
    return fake


def refuse_to_run(module: torch.nn.Module) -> None:
    """Raise if a weight is still missing. Some operators would return stray memory for it."""
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if tensor.is_meta:
            raise CallError(
                f"{name} is on the meta device, and has no values. Use `load_state_dict` with "
                "`assign=True`, or give `shim.compile_iree` a `checkpoint`"
            )
