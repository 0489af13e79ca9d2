"""Which classes a file may name. All are imported already, since a file imports nothing."""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import Iterable

import torch
from torch.utils import _pytree as pytree

from . import loading
from .loading import Unsafe

_PLAIN = (bool, int, float, complex, str, set, frozenset, slice, torch.Size, torch.device)
# What libraries keep in a tensor's attributes or inside their registered nodes, and is only data.
_KNOWN = {
    "iree.turbine.aot.tensor_traits": {"DeviceTensorTrait", "ExternalTensorTrait"},
    "torch._dynamo.decorators": {"_DimRange"},
    "torch._subclasses.fake_tensor": {"FakeTensor"},
}
_CACHES = "transformers.cache_utils"
_MOST_OBJECTS = 100_000


def look_up(module: str, qualname: str) -> object:
    """Find a name among the modules that are imported, or return None."""
    found = sys.modules.get(module)
    for part in qualname.split("."):
        found = inspect.getattr_static(found, part, None)  # a module's __getattr__ may import
    return found


def is_allowed(value: object) -> bool:
    """Return whether a file may have it built or called, with arguments of the file's choice."""
    users: list[object] = getattr(torch.serialization, "get_safe_globals", list)()
    if any(value is (each[0] if isinstance(each, tuple) else each) for each in users):
        return True
    if not isinstance(value, type):
        return False
    state = loading.current.get()
    return (
        value in _PLAIN
        or value in pytree.SUPPORTED_NODES
        or (state is not None and value in state.classes)
        or (issubclass(value, enum.Enum) and bool(value.__members__))
        or _is_plain_namedtuple(value)
        or value.__module__ == _CACHES
        or value.__qualname__ in _KNOWN.get(value.__module__, ())
    )


def is_of_a_library(cls: type) -> bool:
    """Return whether a class is the user's or a library's, and not Python's or torch's."""
    return str(cls.__module__).partition(".")[0] not in (*sys.stdlib_module_names, "torch")


def of_libraries_in(objects: Iterable[object]) -> set[type]:
    """Return those classes, of these objects and of all that they hold."""
    seen: dict[int, object] = {}
    pending = list(objects)
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type):
            continue
        seen[id(value)] = value
        if isinstance(value, list | tuple | set | dict):
            pending += value.values() if isinstance(value, dict) else value
        if is_of_a_library(type(value)):
            pending += getattr(value, "__dict__", {}).values()
    return set(filter(is_of_a_library, map(type, seen.values())))


def require(module: str, qualname: str) -> object:
    """Return what a file names, or raise with the way to allow it."""
    found = look_up(module, qualname)
    if found is None or not is_allowed(found):
        raise refusal(module, qualname)
    return found


def refusal(module: str, qualname: str) -> Unsafe:
    name = repr(f"{module}.{qualname}"[:200])[1:-1]
    allow = f"torch.serialization.add_safe_globals([{name}])"
    if module not in sys.modules:
        advice = f"import {module!r:.200} first, and if it is then refused, call {allow}"
    elif look_up(module, qualname) is None:
        advice = f"{module} does not define it"
    else:
        advice = f"if that is safe to call with any arguments, allow it with {allow}"
    return Unsafe(f"it needs {name}: {advice}")


def _is_plain_namedtuple(cls: type) -> bool:
    """Return whether it is a namedtuple whose constructor only stores its arguments."""
    owner = next((each for each in cls.__mro__ if "__new__" in vars(each)), cls)
    has_own_init = any("__init__" in vars(each) for each in cls.__mro__[:-1])
    return issubclass(cls, tuple) and "_fields" in vars(owner) and not has_own_init
