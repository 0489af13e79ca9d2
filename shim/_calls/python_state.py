"""What some objects keep in Python: their attributes, and all that those hold in turn."""

from __future__ import annotations

import enum
import functools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from .._specs.arguments.snapshot import refill

_CONTAINERS = (dict, list, set, deque)
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_STATELESS = (*_PLAIN, type, ModuleType, FunctionType, BuiltinFunctionType, enum.Enum)
# Torch's own attributes of a module. A trace swaps its weights and hooks, and puts them back.
_OF_TORCH = frozenset(vars(torch.nn.Module())) - {"training", "_modules"}
_OWN_MODULES = __name__.rsplit(".", 2)[0] + "._"
_MOST_OBJECTS = 200_000
_MOST_ARRAY_BYTES = 2**16


class _Holder(NamedTuple):
    """A dict, a list or the like, with what it held."""

    container: Any
    path: str
    are_attributes: bool  # whether it is the `__dict__` of what the path names
    keys: list[Any]
    values: list[Any]

    def path_of(self, key: object) -> str:
        return _child_path(self.path, key, self.are_attributes)


class _Opaque(NamedTuple):
    """Something whose state has to be asked for, such as a generator of random numbers."""

    path: str
    before: object
    read: Callable[[], object]
    write: Callable[[Any], object]


class PythonState:
    """The state below some roots at one time. It tells what has changed, and can put that back."""

    def __init__(self, roots: Mapping[str, object] = {}) -> None:
        self.tensors: dict[str, torch.Tensor] = {}  # those that are no parameter and no buffer
        self.iterators: list[str] = []  # their paths; these can be neither compared nor restored
        self._holders: list[_Holder] = []
        self._opaque: list[_Opaque] = []
        self._seen: dict[object, object] = {}
        self._roots: dict[str, object] = {}
        self._variables: list[tuple[dict[str, Any], Collection[str]]] = []
        for path, root in roots.items():
            self.add(path, root)

    @property
    def paths(self) -> Collection[str]:
        """The names of the roots."""
        return self._roots.keys()

    def add(self, path: str, root: object) -> None:
        """Take in one more root, as it is now."""
        self._roots[path] = root
        pending = deque([(path, root)])
        while pending and len(self._seen) < _MOST_OBJECTS:
            path, value = pending.popleft()
            if id(value) not in self._seen and not isinstance(value, _STATELESS):
                self._seen[id(value)] = value
                pending += self._open(path, value)

    def add_variables(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        """Take in these variables of a namespace, such as the globals of a function."""
        self._variables.append((namespace, names))
        for name in names:
            if name in namespace and (id(namespace), name) not in self._seen:
                self._seen[id(namespace), name] = namespace
                read = functools.partial(namespace.get, name)
                write = functools.partial(namespace.__setitem__, name)
                self._opaque.append(_Opaque(name, namespace[name], read, write))
                self.add(name, namespace[name])

    def as_now(self) -> PythonState:
        """Return the state below the same roots, as it is now."""
        state = PythonState(self._roots)
        for namespace, names in self._variables:
            state.add_variables(namespace, names)
        return state

    def changed(self) -> list[str]:
        """Return the path of each thing that is no longer as it was."""
        paths = [each.path for each in self._opaque if not _is_same(each.before, each.read())]
        for holder in filter(_differs, self._holders):
            if isinstance(holder.container, dict):
                before = dict(zip(holder.keys, holder.values, strict=True))
                now = holder.container
                keys = [x for x in {**before, **now} if x not in _OF_TORCH]
                changed = (x for x in keys if not _is_same(before.get(x, ...), now.get(x, ...)))
                paths += map(holder.path_of, changed)
            elif not _is_same(holder.values, list(holder.container)):
                paths.append(holder.path)
        return paths

    def counters(self) -> dict[str, tuple[dict[Any, Any], object, int]]:
        """Return the dict, key and earlier value of each integer that has changed, by path."""
        return {
            holder.path_of(key): (holder.container, key, before)
            for holder in filter(_differs, self._holders)
            for key, before in zip(holder.keys, holder.values, strict=False)
            if type(before) is type(holder.container.get(key)) is int
            if before != holder.container[key]
        }

    def attributes(self) -> list[dict[str, Any]]:
        """Return the `__dict__` of each object."""
        return [each.container for each in self._holders if each.are_attributes]

    def plain_values(self) -> dict[str, object]:
        """Return the attributes that are numbers, flags or strings, by path."""
        return {
            holder.path_of(key): value
            for holder in self._holders
            for key, value in zip(holder.keys, holder.values, strict=False)
            if holder.are_attributes and type(value) in _PLAIN
        }

    def texts(self) -> Iterator[str]:
        """Return the strings that it holds, as keys or as values."""
        held = (x for each in self._holders for x in (*each.keys, *each.values))
        return (each for each in held if isinstance(each, str))

    def restore(self) -> None:
        for each in self._opaque:
            if not _is_same(each.before, each.read()):
                each.write(each.before)
        for container, _, _, keys, values in list(filter(_differs, self._holders)):
            refill(container, zip(keys, values, strict=True) if keys else values)

    def _open(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        """Note what one object holds, and yield what there is to open within it."""
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            return
        accessors = _accessors(value)
        if accessors:
            self._opaque.append(_Opaque(path, accessors[0](), *accessors))
        elif isinstance(value, Iterator):
            self.iterators.append(path)
        elif isinstance(value, MethodType):
            yield path, value.__self__
        elif isinstance(value, functools.partial):
            yield f"{path}.func", value.func
            yield f"{path}.args", (*value.args, value.keywords)
        elif isinstance(value, tuple):
            yield from ((f"{path}[{at}]", each) for at, each in enumerate(value))
        elif isinstance(value, _CONTAINERS):
            yield from self._hold(value, path, are_attributes=False)
        if isinstance(value, torch.nn.Module):
            for name in _OF_TORCH & vars(value).keys():
                if isinstance(vars(value)[name], _CONTAINERS):
                    self._seen[id(vars(value)[name])] = None
            self._seen[id(value._modules)] = None
            yield from self._hold(value._modules, path, are_attributes=True)
        cls: type = type(value)
        if not accessors and _has_own_attributes(cls):
            if cls.__dictoffset__:
                yield from self._hold(vars(value), path, are_attributes=True)
            for name in _slots_of(cls):
                read = functools.partial(getattr, value, name, None)
                write = functools.partial(object.__setattr__, value, name)
                self._opaque.append(_Opaque(_child_path(path, name, True), read(), read, write))
                yield self._opaque[-1].path, read()

    def _hold(self, container: Any, path: str, are_attributes: bool) -> list[tuple[str, object]]:
        is_dict = isinstance(container, dict)
        items = list(dict.items(container) if is_dict else enumerate(container))
        keys = [key for key, _ in items] if is_dict else []
        holder = _Holder(container, path, are_attributes, keys, [value for _, value in items])
        self._holders.append(holder)
        seen = self._seen
        return [
            (holder.path_of(k), x) for k, x in items if not (type(x) in _PLAIN or id(x) in seen)
        ]


def _child_path(path: str, key: object, is_attribute: bool) -> str:
    return f"{path}.{key}".lstrip(".") if is_attribute else f"{path}[{key!r}]"


def _differs(holder: _Holder) -> bool:
    container = holder.container
    if len(container) != len(holder.values):
        return True
    if holder.keys:
        same_keys = all(map(operator.is_, dict.keys(container), holder.keys))
        return not (same_keys and all(map(operator.is_, dict.values(container), holder.values)))
    return not all(map(operator.is_, container, holder.values))


def _is_same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now):
        return False
    if type(before) in (list, tuple):
        # The state of a generator is a long sequence of ints.
        if set(map(type, before)) == {int} == set(map(type, now)):
            return bool(before == now)
        return len(before) == len(now) and all(map(_is_same, before, now))
    if type(before) is dict:
        return _is_same(list(before.items()), list(now.items()))
    if type(before).__name__ == "ndarray":
        return bool(before.shape == now.shape and before.tobytes() == now.tobytes())
    return type(before) in _PLAIN and bool(before == now)


def _accessors(value: Any) -> tuple[Callable[[], object], Callable[[Any], object]] | None:
    """Return functions that read and write the state of a random generator, or of an array."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, torch.Generator):
        return lambda: _state_of(value), lambda state: value.set_state(torch.ByteTensor(state))
    if not type(value).__module__.startswith("numpy"):
        return None
    if type(value).__name__ == "RandomState":
        return value.get_state, value.set_state
    if hasattr(value, "bit_generator"):
        bits = value.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(value, "flat") and value.nbytes <= _MOST_ARRAY_BYTES and value.flags.writeable:
        return value.copy, functools.partial(value.__setitem__, ...)
    return None


def _state_of(generator: torch.Generator) -> list[int]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return generator.get_state().tolist()


@functools.lru_cache(1024)
def _has_own_attributes(cls: type) -> bool:
    """Return whether a model may keep state in such an object. A logger or a graph has none."""
    library = str(cls.__module__).partition(".")[0]
    is_standard = library in sys.stdlib_module_names and library != "__main__"
    # Restoring the shim's own state would make it believe that a trace's hooks are still in place.
    is_foreign = library == "torch" or is_standard or str(cls.__module__).startswith(_OWN_MODULES)
    return not is_foreign or issubclass(cls, torch.nn.Module | SimpleNamespace)


@functools.lru_cache(1024)
def _slots_of(cls: type) -> list[str]:
    members = (
        item for base in cls.__mro__ for item in vars(base).items() if "__slots__" in vars(base)
    )
    return [name for name, each in members if type(each).__name__ == "member_descriptor"]
