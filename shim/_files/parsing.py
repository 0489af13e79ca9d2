"""Spare `load` what it would work out again for each node, and `save` a needless copy."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.export import ExportedProgram

from .._patches import patcher
from . import refusals

_SCHEMA = "torch._export.serde.schema"
_type_hints: dict[type, dict[str, object]] = {}
# For each graph that is being read: its `ShapeEnv`, and the sizes parsed for that.
_sizes: weakref.WeakKeyDictionary[object, tuple[object, dict[Hashable, object]]]
_sizes = weakref.WeakKeyDictionary()


def type_hints(
    resolve: Callable[..., Any], obj: object, /, *args: object, **kwargs: object
) -> object:
    """Resolve type hints only once for each class of torch's schema."""
    if not (isinstance(obj, type) and obj.__module__ == _SCHEMA):
        return resolve(obj, *args, **kwargs)
    if obj not in _type_hints:
        _type_hints[obj] = resolve(obj, *args, **kwargs)
    return dict(_type_hints[obj])


def size_expression(
    parse: Callable[..., Any], reader: object, expr_str: str, hint: object = None
) -> object:
    """Parse each text once for each graph. A second time would only repeat what it notes."""
    shape_env = vars(reader)["shape_env"]
    if reader not in _sizes or _sizes[reader][0] is not shape_env:
        _sizes[reader] = shape_env, {}
    known = _sizes[reader][1]
    key = expr_str, type(hint), hint
    if key not in known:
        known[key] = parse(reader, expr_str, hint)
    return known[key]


_is_ordinary = ContextVar("is_ordinary", default=False)


@contextmanager
def without_sorting(programs: Iterable[ExportedProgram]) -> Iterator[None]:
    """Skip torch's test that it can sort a graph, if these are of the kind that always passes."""
    token = _is_ordinary.set(all(map(refusals.is_ordinary, programs)))
    try:
        with patcher.hooked("slow-saving"):
            yield
    finally:
        _is_ordinary.reset(token)


def skip_sorting(canonicalize: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return None if _is_ordinary.get() else canonicalize(*args, **kwargs)
