"""Strings and hints as dims.

Each such axis is traced with a free symbol, once. What the spec promises about it is settled on
the finished program: one name is one size, and what must be dynamic is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export import dynamic_shapes as torch_dims

from .._structure.align import align, is_container
from .._structure.call import Call, bind
from .._structure.dims import HintType, as_hint, axes_of, is_dynamic, is_named, is_torch_hint
from .._structure.emit import emit
from .._structure.errors import Faults, StructureError
from .._structure.program import input_values, shape_env_of
from .._structure.tree import Kind, Node
from ._types import Original
from .conditions import assert_in_graph
from .hints import unconstrained_dim


@dataclass(frozen=True, eq=False)
class _Axis:
    node: Node
    index: int
    dim: Any

    @property
    def example(self) -> Any:
        return self.node.value.shape[self.index]


def translate(
    export: Original,
    mod: Any,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    if not is_container(dynamic_shapes):
        return export(mod, args, kwargs, dynamic_shapes, **options)
    call = bind(mod, args, kwargs)
    specs = align(call, dynamic_shapes).specs
    axes = [
        _Axis(node, index, dim)
        for node, spec in specs.items()
        if node.kind is Kind.TENSOR
        for index, dim in axes_of(spec).items()
        if dim is not None
    ]
    if stand_ins := _stand_ins(axes):
        for axis, dim in stand_ins.items():
            specs[axis.node] = axes_of(specs[axis.node]) | {axis.index: dim}
        dynamic_shapes = emit(call, specs, like=dynamic_shapes)

    program = export(mod, args, kwargs, dynamic_shapes, **options)

    if promised := [axis for axis in axes if isinstance(axis.dim, str) or as_hint(axis.dim)]:
        values = input_values(program, call)
        sizes = {axis: values[axis.node].shape[axis.index] for axis in promised}
        if free := [axis for axis in stand_ins if is_dynamic(axis.dim)]:
            _settle(program, {axis: sizes[axis] for axis in free})
        _check(call, sizes)
    return program


def _stand_ins(axes: list[_Axis]) -> dict[_Axis, Any]:
    """What to give torch for each dim that it cannot read."""
    dims = [axis.dim for axis in axes if is_named(axis.dim)]
    named = {dim.__name__: dim for dim in [*(getattr(dim, "root", dim) for dim in dims), *dims]}
    hints = getattr(torch_dims, "_DimHint", None)
    # Torch's AUTO began to mix with named dims in the release that brought DYNAMIC.
    auto_works = hints is not None and (hasattr(hints, "DYNAMIC") or not named)

    stand_ins: dict[_Axis, Any] = {}
    for axis in axes:
        dim = axis.dim
        if type(dim) is int:
            if not hasattr(torch_dims, "_StaticDim"):
                stand_ins[axis] = None
        elif isinstance(dim, str) and dim in named:
            stand_ins[axis] = named[dim]
        elif isinstance(dim, str) or (as_hint(dim) and not (auto_works and is_torch_hint(dim))):
            if not is_dynamic(dim):
                stand_ins[axis] = None
            elif auto_works:
                stand_ins[axis] = torch_dims.Dim.AUTO
            elif axis.example < 2:  # torch fixes sizes 0 and 1
                stand_ins[axis] = None
            else:
                stand_ins[axis] = unconstrained_dim(len(stand_ins))
                if isinstance(dim, str):
                    named[dim] = stand_ins[axis]
    return stand_ins


def _settle(program: ExportedProgram, sizes: dict[_Axis, Any]) -> None:
    """Make the axes of one name one size, and give each the range that tracing found."""
    from torch.utils._sympy.value_ranges import ValueRanges

    shape_env = shape_env_of(program)
    if shape_env is None:
        return
    sizes = {axis: size for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    ranges = list(program.range_constraints.items())
    for axis, size in sizes.items():
        traced = shape_env.bound_sympy(size.node.expr)
        ranges.append((size.node.expr, traced))
        if hint := as_hint(axis.dim):
            lower, upper = hint.min or 0, traced.upper if hint.max is None else hint.max
            if lower <= axis.example <= upper:
                ranges.append((size.node.expr, ValueRanges(lower, upper)))

    # A program with `_guards_code` checks what tracing assumed. An older one forgets it.
    checked = len(shape_env.guards) if hasattr(program, "_guards_code") else 0
    frozen, shape_env.frozen = shape_env.frozen, False
    first: dict[str, Any] = {}
    for axis, size in sizes.items():
        if isinstance(axis.dim, str):
            bool(first.setdefault(axis.dim, size) == size)  # as if the model had compared them
    shape_env.frozen = frozen

    settled: dict[Any, Any] = {}
    for expr, bounds in ranges:
        if (expr := shape_env.replace(expr)).free_symbols:
            settled[expr] = settled.get(expr, bounds) & bounds
    for symbol in {symbol for expr in settled for symbol in expr.free_symbols}:
        if symbol in shape_env.var_to_range and symbol not in settled:
            settled[symbol] = shape_env.var_to_range[symbol]
    program.range_constraints.clear()
    program.range_constraints.update(settled)
    assert_in_graph(program, [shape_env.simplify(each.expr) for each in shape_env.guards[checked:]])


def _check(call: Call, sizes: dict[_Axis, Any]) -> None:
    faults = Faults()
    for axis, size in sizes.items():
        hint, example = as_hint(axis.dim), axis.example
        subject = f"axis {axis.index} is {hint or axis.dim!r}"
        static = not (isinstance(size, torch.SymInt) and size.node.expr.free_symbols)
        if static and (hint is None or hint.type is HintType.DYNAMIC):
            if example < 2:
                cause = f"torch fixes an example of size {example}; use 2 or more"
            else:
                cause = f"the model fixes it at {example}"
            faults.add(axis.node.path, f"{subject}, but {cause}")
        elif hint and not (hint.min or 0) <= example <= (example if hint.max is None else hint.max):
            faults.add(axis.node.path, f"{subject}, but the example has size {example}")
    if faults:
        raise StructureError(faults.message(f"dynamic_shapes does not hold for {call.title}"))
