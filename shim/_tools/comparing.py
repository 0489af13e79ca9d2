"""Run a model or a program without leaving a trace, and compare what two runs gave."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._arguments.call import Call
from .._arguments.snapshot import preserved
from .._arguments.tree import Node, build
from .._export.examples import tensors_of


def run(function: Callable[..., Any], call: Call, inputs: dict[Node, Any]) -> dict[str, Any]:
    """The output's leaves by path, and the input tensors, which the call may have written to."""
    args, kwargs = call.split([node.rebuild(inputs) for node in call.arguments])
    with _state_preserved(function), torch.random.fork_rng(devices=[]), torch.no_grad():
        output = build(function(*args, **kwargs), "output")
        results = {leaf.path: _copied(leaf.value) for leaf in output.leaves()}
    return results | {f"{node.path} after the call": inputs[node] for node in call.tensors()}


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextmanager
def _state_preserved(function: object) -> Iterator[None]:
    """A program shares its weights and buffers with the model, and either may write to them."""
    roots = list(_modules_behind(function))
    tensors = [part for root in roots for each in tensors_of(root) for part in _plain_parts(each)]
    saved = [(tensor, _copied(tensor)) for tensor in tensors]
    try:
        with preserved(module for root in roots for module in root.modules()):
            yield
    finally:
        for tensor, before in saved:
            if not torch.equal(tensor, before):
                tensor.detach().copy_(before)


def _modules_behind(function: Any) -> Iterator[torch.nn.Module]:
    if isinstance(function, torch.nn.Module):
        yield function
    elif isinstance(function, functools.partial):
        for each in (function.func, *function.args, *function.keywords.values()):
            yield from _modules_behind(each)
    else:
        cells = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        held = [getattr(function, "__self__", None), *cells]
        yield from (each for each in held if isinstance(each, torch.nn.Module))


def _plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A subclass, such as a quantised weight, may be unable to copy or compare itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if torch.is_tensor(part := getattr(tensor, name)):
                yield from _plain_parts(part)
    elif tensor.layout is not torch.strided or tensor.is_meta:
        return
    elif type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch._C.DisableTorchFunctionSubclass():
            plain = tensor.as_subclass(torch.Tensor)
        yield plain


def differences(
    actual: dict[str, Any], expected: dict[str, Any], rtol: float | None, atol: float | None
) -> Iterator[str]:
    for path in expected | actual:
        if path not in actual or path not in expected:
            yield f"{path}: only the {'program' if path in actual else 'model'} returns it"
        elif difference := _difference(actual[path], expected[path], rtol, atol):
            yield f"{path}: {difference}"


def _difference(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> str | None:
    if isinstance(actual, float) and isinstance(expected, float):
        actual, expected = torch.tensor([actual, expected], dtype=torch.float64)
    if (found := _outline(actual)) != (wanted := _outline(expected)):
        return f"the program gives {found}, the model {wanted}"
    if not isinstance(expected, torch.Tensor):
        return None
    inexact = expected.is_floating_point() or expected.is_complex()
    default = max(1e-5, 2 * torch.finfo(expected.dtype).eps) if inexact else 0
    rtol, atol = (default if each is None or not inexact else each for each in (rtol, atol))
    wrong = ~torch.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    if not wrong.any():
        return None
    wide = torch.complex128 if expected.is_complex() else torch.float64
    largest = (actual[wrong].cpu().to(wide) - expected[wrong].cpu().to(wide)).abs().max().item()
    return f"the largest error is {largest:.3g} (rtol={rtol:g}, atol={atol:g})"


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)
