"""Run a program beside its model, at sizes other than the example's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from .._structure.call import Call, bind
from .._structure.conform import conform_or_raise
from .._structure.program import exported_call, input_values
from .._structure.snapshot import preserved
from .._structure.tree import Node, build
from .sizes import Sizes

# How torch words the refusal of a size that is in range but breaks another condition.
_REFUSALS = ("Guard failed", "Runtime assertion failed")


def verify(
    model: torch.nn.Module,
    program: ExportedProgram,
    args: Any,
    kwargs: Any = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> list[dict[str, int]]:
    """Check that `program` computes what `model` does, and return the sizes that were tried.

    Each entry has a size for each dim, under the first axis that has it. The first entry is the
    example's. A tolerance defaults to 1e-5, or to twice the precision of a coarser dtype.

    Raises:
        AssertionError: an output differs, or the program fails where the model does not.
        StructureError: the arguments do not fit the program.
    """
    call = bind(
        model, *conform_or_raise(exported_call(program), *bind(model, args, kwargs).values())
    )
    sizes = Sizes(input_values(program, call), program.range_constraints)
    module = program.module()

    tried: list[dict[str, int]] = []
    for trial in sizes.trials():
        described = sizes.describe(trial)
        where = ", ".join(f"{axis} = {size}" for axis, size in described.items()) or "static sizes"
        inputs = sizes.resize(trial)
        try:
            expected = _run(model, call, inputs)
        except Exception:
            if not tried:
                raise
            continue  # a size that the model does not take
        try:
            actual = _run(module, call, inputs)
        except Exception as error:
            if tried and str(error).startswith(_REFUSALS):
                continue
            raise AssertionError(f"the program fails at {where}: {error}") from error
        if differences := list(_differences(actual, expected, rtol, atol))[:10]:
            raise AssertionError(
                "\n  ".join([f"the program differs from the model at {where}", *differences])
            )
        tried.append(described)

    if stuck := [axis for axis in sizes.variable() if len({each[axis] for each in tried}) == 1]:
        raise AssertionError(f"found no other size for {', '.join(stuck)} that both of them take")
    return tried


def _run(module: torch.nn.Module, call: Call, inputs: dict[Node, Any]) -> dict[str, Any]:
    """The output's leaves by path, and the input tensors, which the call may have written to."""
    inputs = {node: _detached(value) for node, value in inputs.items()}
    args, kwargs = call.split([_rebuilt(node, inputs) for node in call.arguments])
    with _state_preserved(module), torch.random.fork_rng(devices=[]), torch.no_grad():
        output = build(module(*args, **kwargs), "output")
        results = {leaf.path: _detached(leaf.value) for leaf in output.leaves()}
    written = {f"{node.path} after the call": inputs[node] for node in call.tensors()}
    return results | written


def _rebuilt(node: Node, leaves: dict[Node, Any]) -> Any:
    """With every container new, even an empty one, because the model may fill it."""
    if node.type is None:
        return leaves.get(node, node.value)
    return node.holding(_rebuilt(child, leaves) for child in node.children)


def _detached(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextmanager
def _state_preserved(root: torch.nn.Module) -> Iterator[None]:
    """A program shares its weights and buffers with the model, and either may write to them."""
    modules = list(root.modules())
    attributes = [value for module in modules for value in vars(module).values()]
    tensors = [*root.parameters(), *root.buffers(), *filter(torch.is_tensor, attributes)]
    saved = [(tensor, _detached(tensor)) for tensor in tensors]
    try:
        with preserved(modules):
            yield
    finally:
        for tensor, before in saved:
            if not torch.equal(tensor, before):
                tensor.detach().copy_(before)


def _differences(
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
