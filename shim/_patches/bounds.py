"""Give each input its own bounds.

`make_constraints` pairs the graph's inputs with the flattened spec, but flattens the spec in the
order of the signature. Sorting the keywords instead would reorder the program's inputs.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from .._structure.align import align
from .._structure.call import bind
from .._structure.emit import emit_node
from ._types import Original

_exporting: ContextVar[tuple[Any, Any, Any] | None] = ContextVar("exporting", default=None)


def note_call(
    export: Original, mod: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    token = _exporting.set((mod, args, kwargs) if kwargs else None)
    try:
        return export(mod, args, kwargs, *rest, **options)
    finally:
        _exporting.reset(token)


def reorder(
    make_constraints: Original, fake_mode: Any, gm: Any, arguments: Any, spec: Any, *rest: Any
) -> Any:
    if spec and (exporting := _exporting.get()):
        call = bind(*exporting)
        specs = align(call, spec).specs
        arguments = {node.path: node.value for node in call.arguments}
        spec = {node.path: emit_node(node, specs) for node in call.arguments}
    return make_constraints(fake_mode, gm, arguments, spec, *rest)
