"""Hand torch the arguments and the spec in the one spelling that it takes."""

from __future__ import annotations

from typing import Any

from .._structure.call import bind
from .._structure.normalize import resolve, respell, spell_out_default
from ._types import Original


def normalize_spec(
    export: Original,
    mod: Any,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    call = bind(mod, args, kwargs)
    spec = respell(call, resolve(mod, call, dynamic_shapes))
    return export(mod, *call.values(), spec, **options)


def fill_in_default(
    export: Original,
    mod: Any,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    spec = spell_out_default(bind(mod, args, kwargs), dynamic_shapes)
    return export(mod, args, kwargs, spec, **options)
