"""Replace one attribute, and put it back without harming whoever else has wrapped it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from .changes import Add, Change, Read, Redirect

Undo = Callable[[], None]

# Marks a wrapper that was undone while another lay above it. Every copy of the shim reads it.
_RETIRED = "__shim_retired__"


def find(change: Change) -> Callable[..., object]:
    """Return the function that a change wraps."""
    original: Callable[..., object] = getattr(*_place_of(change))
    if not (callable(original) or isinstance(change, Read)):
        raise TypeError(f"{change.target} is not callable")
    return original


def swap(change: Change, mend: Any) -> Undo:
    """Make one change, and return the function that undoes it."""
    owner, name = _place_of(change)
    if isinstance(change, Add):
        return _add(owner, name, mend)
    if isinstance(change, Redirect):
        return _redirect(inspect.unwrap(find(change), stop=_is_redirected), mend)

    original = find(change)
    inherited = name not in vars(owner)
    is_member = "." in change.target.partition(":")[2]
    active = True

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> Any:
        return mend(original, *args, **kwargs) if active else original(*args, **kwargs)

    declared = vars(owner).get(name)
    if isinstance(declared, classmethod):  # `original` is bound to its class already
        setattr(owner, name, staticmethod(wrapper))
        return functools.partial(setattr, owner, name, declared)

    def rebind(old: Any, new: Any) -> None:
        importers = [] if is_member else _modules_with(name, beside=change.module)
        for holder in [owner, *importers]:
            held = vars(holder).get(name)
            if held is old:
                setattr(holder, name, new)
            elif type(held) is staticmethod and held.__func__ is old:
                setattr(holder, name, staticmethod(new))

    def undo() -> None:
        nonlocal active
        active = False
        setattr(wrapper, _RETIRED, wrapper)
        restored = inspect.unwrap(original, stop=lambda each: not _is_retired(each))
        rebind(wrapper, restored)
        if is_member and vars(owner).get(name) is restored and _inherits(owner, name, restored):
            delattr(owner, name)

    if inherited:
        setattr(owner, name, wrapper)
    rebind(original, wrapper)
    return undo


def _place_of(change: Change) -> tuple[Any, str]:
    """Return the module or class that holds a change's target, and the target's name there."""
    *parents, name = change.target.partition(":")[2].split(".")
    return functools.reduce(getattr, parents, sys.modules[change.module]), name


def _add(owner: object, name: str, value: object) -> Undo:
    """Set an attribute that is missing, and return the function that removes it again."""

    def undo() -> None:
        if vars(owner).get(name) is value:
            delattr(owner, name)

    if name not in vars(owner):
        setattr(owner, name, value)
    return undo


def _redirect(function: FunctionType, mend: Callable[..., object]) -> Undo:
    """Give the function itself other code, and hand the mend a copy of what it was."""
    before = function.__code__, function.__defaults__, function.__kwdefaults__, dict(vars(function))
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    functools.update_wrapper(original, function, updated=())
    original.__kwdefaults__, original.__dict__ = before[2:]
    route = [functools.partial(mend, original)]

    def redirected(*args: object, _shim_route: Any = route, **kwargs: object) -> Any:
        return _shim_route[0](*args, **kwargs)

    def undo() -> None:
        route[0] = functools.partial(original)
        if vars(function).get("__wrapped__") is original:  # no other copy of the shim lies above
            function.__code__, function.__defaults__ = before[:2]
            function.__kwdefaults__, function.__dict__ = before[2:]

    function.__code__ = redirected.__code__
    function.__kwdefaults__ = redirected.__kwdefaults__
    function.__defaults__ = None
    vars(function)["__wrapped__"] = original
    return undo


def _is_redirected(function: object) -> bool:
    return "_shim_route" in (getattr(function, "__kwdefaults__", None) or ())


def _is_retired(function: object) -> bool:
    return getattr(function, _RETIRED, None) is function  # `wraps` copies the mark upwards


def _inherits(cls: type, name: str, value: object) -> bool:
    return any(getattr(base, name, None) is value for base in cls.__bases__)


def _modules_with(name: str, beside: str) -> list[ModuleType]:
    """Find the loaded modules of one library that have this name, as after importing it."""
    modules = map(sys.modules.get, _names_within(beside.partition(".")[0], tuple(sys.modules)))
    return [each for each in modules if type(each) is ModuleType and name in each.__dict__]


@functools.lru_cache(maxsize=8)
def _names_within(library: str, names: tuple[str, ...]) -> list[str]:
    """Pick the names of a library's modules. Cached, since each hook of each export asks."""
    return [name for name in names if name.startswith(f"{library}.")]
