"""Check the sizes of a call that goes straight to a submodule of an unflattened program.

The contract is about the root's inputs. So a submodule takes the sizes that some call of the root
would have given it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from ... import _compat
from ..._errors import SizeError
from ..._patches.steps import step
from ..._specs.programs.symbols import sizes_of
from ..sizes.check import SizeCheck
from ..sizes.expressions import Expr, evaluator, places
from ..sizes.shape_env import Symbols
from .calls import has_proxy

# True within a call whose inputs an enclosing module has checked already.
_is_checked = ContextVar("is_checked", default=False)


@contextmanager
def unchecked() -> Iterator[None]:
    """Run a call whose sizes have passed, without checking those of the submodules again."""
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)


@step("size-contract")
def attach(root: torch.nn.Module, check: SizeCheck, inputs: Sequence[object]) -> None:
    """Give each submodule that has a graph a class of its own, whose `forward` checks sizes."""
    symbols = Symbols(inputs)
    for path, module in root.named_modules():
        graph = vars(module).get("graph")
        if path and isinstance(graph, torch.fx.Graph) and hasattr(module, "arg_names"):
            values = [node.meta.get("val") for node in graph.nodes if node.op == "placeholder"]
            traced = [[symbols.restate_or_none(n) for n in sizes_of(each)] for each in values]
            module.__class__ = _checking(
                type(module), functools.partial(_check, path, check, traced)
            )


def _checking(base: type[torch.nn.Module], check: functools.partial[None]) -> type:
    def forward(self: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or _is_checked.get():
            return base.forward(self, *args, **kwargs)
        check(args)
        with unchecked():
            return base.forward(self, *args, **kwargs)

    members = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(
        base.__name__, (base,), members | {"forward": functools.wraps(base.forward)(forward)}
    )


def _check(
    path: str, check: SizeCheck, traced: list[list[Expr | None]], args: Sequence[object]
) -> None:
    """Solve for the root's sizes, and raise unless it takes them and they give the call's."""
    if has_proxy(args) or any(map(_compat.is_traced, args)):
        return
    pairs = [
        (expr, size)
        for exprs, value in zip(traced, args, strict=False)
        if isinstance(value, torch.Tensor) and value.dim() == len(exprs)
        for expr, size in zip(exprs, value.shape, strict=True)
        if expr is not None
    ]
    shapes = list(map(list, check.contract.example))
    for expr, size in pairs:
        if isinstance(expr, tuple) and expr[0] == "size":
            shapes[expr[1]][expr[2]] = size
    for axis in check.contract.axes:
        if axis.equals is not None and axis.place not in places(axis.equals):
            shapes[axis.place[0]][axis.place[1]] = evaluator(axis.equals)(shapes)
    for expr, size in pairs:
        if evaluator(expr)(shapes) != size:
            raise SizeError(
                f"the submodule {path} has an input of size {size} where it was traced for "
                f"{check.wording.show(expr)}. Call the root module, or export this one alone."
            )
    check(tuple(map(tuple, shapes)))
