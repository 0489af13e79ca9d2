"""Format version 1: how a class and a context are written where torch cannot write them.

Saved programs depend on every name in this file. docs/files.md describes them.
"""

from __future__ import annotations

import enum
import sys
from typing import Any

import torch

from .. import _compat
from .._errors import StructureError, with_article
from .vetting.classes import look_up

PREFIX = "shim.v1:"
ANY_VERSION = "shim.v"

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}


def name_of(cls: type) -> str:
    """Return the name by which another process finds a class, or raise a `ValueError`."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    if look_up(cls.__module__, cls.__qualname__) is not cls:
        raise ValueError(
            f"another process could not find {cls.__qualname__}; "
            "define it under that name at the top level of a module"
        )
    return name


def class_named(name: str) -> Any:
    """Find a class among those that are imported. A file never makes the shim import anything."""
    module, _, qualname = name.partition(":")
    cls = look_up(module, qualname)
    if not isinstance(cls, type):
        advice = (
            f"{module} does not define it" if module in sys.modules else f"import {module} first"
        )
        raise StructureError(f"the saved program needs the class {module}.{qualname}: {advice}")
    return cls


def encode(value: Any) -> Any:
    """Return a context as JSON. Every JSON object in it has one key, which tags its type."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls is list:
        return list(map(encode, value))
    if cls is dict:
        return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
    for tag, collection in _COLLECTIONS.items():
        if cls is collection:
            return {tag: list(map(encode, value))}
    if cls is torch.dtype:
        return {"dtype": str(value).removeprefix("torch.")}
    if cls is torch.device:
        return {"device": str(value)}
    if isinstance(value, enum.Enum) and value.name in cls.__members__:
        return {"enum": [name_of(cls), value.name]}
    if is_namedtuple(cls):
        return {"namedtuple": [name_of(cls), list(map(encode, value))]}
    if cls is _compat.CONSTANT_NODE:
        return {"constant": encode(value.value)}
    if isinstance(value, type):
        return {"class": name_of(value)}
    raise ValueError(
        f"its context holds {with_article(value)}; register the node with to_dumpable_context "
        "and from_dumpable_context"
    )


def decode(data: object, classes: list[type]) -> Any:
    """Read a context that `encode` has written, and note each class that is a value in it."""
    if isinstance(data, list):
        return [decode(each, classes) for each in data]
    if not isinstance(data, dict):
        return data
    match list(data.items()):
        case [(tag, list(items))] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](decode(items, classes))
        case [("dict", list(items))]:
            return dict(decode(items, classes))
        case [("dtype", str(name))] if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case [("device", str(name))]:
            return torch.device(name)
        case [("enum", [str(name), str(member)])] if issubclass(class_named(name), enum.Enum):
            return class_named(name)[member]
        case [("namedtuple", [str(name), list(items)])] if is_namedtuple(class_named(name)):
            return tuple.__new__(class_named(name), decode(items, classes))
        case [("constant", value)] if _compat.CONSTANT_NODE:
            return _compat.CONSTANT_NODE(decode(value, classes))
        case [("class", str(name))]:
            classes.append(class_named(name))
            return classes[-1]
    raise StructureError(f"the saved program holds a context that cannot be read: {data!r:.200}")


def is_namedtuple(cls: object) -> bool:
    return (
        isinstance(cls, type)
        and issubclass(cls, tuple)
        and hasattr(cls, "_fields")
        and hasattr(cls, "_make")
    )
