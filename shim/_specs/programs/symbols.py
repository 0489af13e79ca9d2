"""Read the symbolic sizes of a traced program's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    import sympy
    from torch.fx.experimental.symbolic_shapes import ShapeEnv


def own_expr(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Expr:
    """Return a size as it was made, before any of its symbols was found equal to something else."""
    return size.node._expr


def shape_env_of_size(size: torch.SymInt | torch.SymFloat | torch.SymBool) -> ShapeEnv:
    assert size.node.shape_env is not None  # only the size of a nested tensor has none
    return size.node.shape_env


def shape_env_of(inputs: Sequence[object]) -> ShapeEnv | None:
    """Return where the symbolic sizes live, or None if all inputs are static."""
    return next((getattr(size.node, "shape_env", None) for _, size in symbolic_axes(inputs)), None)


def sizes_of(value: object) -> Sequence[Any]:
    """Return the shape of a graph's input. A dynamic int counts as one axis."""
    if isinstance(value, torch.Tensor):
        return () if value.is_nested else tuple(value.shape)
    return (value,) if isinstance(value, torch.SymInt) else ()


def symbolic_axes(inputs: Sequence[object]) -> Iterator[tuple[tuple[int, int], torch.SymInt]]:
    """Yield each symbolic size, after the number of its input and its axis."""
    for leaf, value in enumerate(inputs):
        for axis, each in enumerate(sizes_of(value)):
            if isinstance(each, torch.SymInt):
                yield (leaf, axis), each


def settled(expr: sympy.Basic, shape_env: ShapeEnv) -> sympy.Basic:
    """Replace each symbol that was found equal to something else. Torch's way is slower."""
    while not shape_env.replacements.keys().isdisjoint(expr.free_symbols):
        expr = expr.xreplace(shape_env.replacements)
    return expr


def settled_size(size: torch.SymInt) -> sympy.Expr:
    return settled(own_expr(size), shape_env_of_size(size))


def static_size(size: int | torch.SymInt) -> int | None:
    """Return the number that a size must be, or None if it is dynamic."""
    if not isinstance(size, torch.SymInt):
        return size
    expr = settled_size(size)
    return int(expr) if expr.is_Integer else None
