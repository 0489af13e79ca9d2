"""Strings and hints as dims.

Each such axis is traced with a free symbol, once. What the spec promises about it is settled on
the finished program: one name is one size, and what must be dynamic is.
"""

from __future__ import annotations

import torch

from ... import _compat
from ..._errors import Problems
from ..._patches import is_in_force
from ..._patches.steps import step
from ..dynamic_shapes.dims import (
    DimHint,
    admits,
    as_hint,
    is_dynamic,
    is_named,
    is_torch_hint,
    must_be_dynamic,
    name_of,
    root_of,
)
from ..programs.constraints import Constraints
from ..programs.symbols import static_size
from .hints import unconstrained_dim
from .state import ExampleAxis, Export, Traced


@step("named-axes", otherwise=lambda *_, **__: {})
def for_torch(export: Export, reads_auto: bool = _compat.HAS_AUTO) -> dict[ExampleAxis, object]:
    """Return what to give torch for each dim that it cannot read."""
    dims = [axis.dim for axis in export.axes if is_named(axis.dim)]
    named = {name_of(dim): dim for dim in [*map(root_of, dims), *dims]}
    auto_works = _compat.HINTS_MIX_WITH_DIMS or (reads_auto and not named)

    found: dict[ExampleAxis, object] = {}
    for axis in export.axes:
        dim = axis.dim
        if type(dim) is int:
            if not _compat.TAKES_SIZE_AS_DIM:
                found[axis] = None
        elif isinstance(dim, str) and dim in named:
            found[axis] = named[dim]
        elif isinstance(dim, str) or (as_hint(dim) and not (auto_works and is_torch_hint(dim))):
            if not is_dynamic(dim):
                found[axis] = None
            elif auto_works:
                found[axis] = torch.export.Dim.AUTO
            elif export.enlarged.get(axis, axis.example) < 2:  # torch fixes sizes 0 and 1
                found[axis] = None
            else:
                found[axis] = unconstrained_dim(len(found))
                if isinstance(dim, str):
                    named[dim] = found[axis]
    return found


def settle(export: Export, traced: Traced) -> None:
    """Give a traced program the ties and the ranges that its spec declared, or refuse it."""
    sizes = {axis: traced.size_of(axis) for axis in export.axes if is_dynamic(axis.dim)}
    constraints = Constraints.of(traced.program, traced.inputs)
    if constraints:
        symbolic = [(axis, size) for axis, size in sizes.items() if isinstance(size, torch.SymInt)]
        if is_in_force("unread-inputs"):
            constraints.add_missing_ranges()
        names = [(name_of(axis.dim), size) for axis, size in symbolic]
        constraints.unify((name, size) for name, size in names if name)
        free = [
            (size, _bounding_hint(axis)) for axis, size in symbolic if axis in export.torch_dims
        ]
        if free:
            constraints.write_ranges(free)
    check_promises(export, sizes)


def check_promises(export: Export, sizes: dict[ExampleAxis, int | torch.SymInt]) -> None:
    """Raise if an axis that must be dynamic is not, or its example is out of bounds."""
    problems = Problems()
    for axis, size in sizes.items():
        hint = as_hint(axis.dim)
        example = axis.example
        subject = f"axis {axis.index} is {name_of(axis.dim) or hint!r}"
        fixed = static_size(size)
        if must_be_dynamic(axis.dim) and fixed is not None:
            problems.add(axis.node.path, f"{subject}, but {_why_static(export, axis, size, fixed)}")
        elif hint and not admits(hint, example):
            problems.add(axis.node.path, f"{subject}, but the example has size {example}")
    problems.raise_any(f"dynamic_shapes does not hold for {export.call.title}")


def _why_static(export: Export, axis: ExampleAxis, size: int | torch.SymInt, fixed: int) -> str:
    if fixed < 2:
        return f"torch fixes an example of size {fixed}; use 2 or more"
    line = export.line_that_fixed(size, fixed)
    if line is None and type(axis.node.value) not in (torch.Tensor, torch.nn.Parameter):
        return f"this torch keeps the sizes of a {type(axis.node.value).__name__} static"
    return f"the model fixes it at {fixed}" + (f", at {line}" if line else "")


def _bounding_hint(axis: ExampleAxis) -> DimHint | None:
    hint = as_hint(axis.dim)
    return hint if hint and admits(hint, axis.example) else None
