"""Keep an input dynamic although `forward` never reads it.

Dynamo does not visit such a tensor inside a registered node. It makes up a placeholder afterwards,
and asks only some of the constraints which of its axes are dynamic.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .._structure.align import align
from .._structure.call import bind
from .._structure.dims import axes_of, is_dynamic
from .._structure.program import symbolic_sizes
from ._types import Original

_dynamic_axes: ContextVar[dict[int, set[int]]] = ContextVar("dynamic_axes")  # by id(tensor)


def note_axes(
    export: Original,
    mod: Any,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    specs = align(bind(mod, args, kwargs), dynamic_shapes).specs
    token = _dynamic_axes.set(
        {
            id(node.value): {axis for axis, dim in axes_of(spec).items() if is_dynamic(dim)}
            for node, spec in specs.items()
        }
    )
    try:
        program = export(mod, args, kwargs, dynamic_shapes, **options)
    finally:
        _dynamic_axes.reset(token)
    # A symbol that was made up afterwards may have no range, and `load` needs one.
    for size in symbolic_sizes(program) if specs else ():
        if (expr := size.node.expr).is_Symbol and expr not in program.range_constraints:
            program.range_constraints[expr] = size.node.shape_env.var_to_range[expr]
    return program


def add_axes(init: Original, transformer: Any, graph: Any, inputs: list[Any], *rest: Any) -> None:
    *before, found, fake_mode = rest
    noted = _dynamic_axes.get({})
    axes = [known | noted.get(id(value), set()) for value, known in zip(inputs, found, strict=True)]
    init(transformer, graph, inputs, *before, axes, fake_mode)
