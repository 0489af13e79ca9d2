"""Read a model's bytecode for the questions that no hook sees, such as `q is k`.

This only tells what the code might ask. Whatever it finds is then tried in eager, or binds.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

import torch

from .internals import is_users

_MOST_FUNCTIONS = 2000


class ModelCode:
    """The user's functions that a model can reach by name, starting from its `forward` methods."""

    def __init__(self, model: object, input_classes: Iterable[type] = ()) -> None:
        modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        self._classes = {*map(type, modules), *input_classes}
        # The names under which other functions can call each function.
        self._names: dict[FunctionType, set[str]] = {}
        pending: list[tuple[str, object]] = []
        for module in modules:
            hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
            held = [(name, each) for name, each in vars(module).items() if callable(each)]
            pending += [*held, *(("", each) for each in hooks)]
        for name in ("forward", "__call__"):
            pending += self._methods_called(name)
        while pending and len(self._names) < _MOST_FUNCTIONS:
            name, value = pending.pop()
            for function in _functions_in(value):
                if function not in self._names:
                    pending += self._named_by(function)
                self._names.setdefault(function, set()).add(name)
        self._codes = {function.__code__ for function in self._names}

    def mentions(self, *words: str) -> bool:
        """Whether any of it has one of these: a name, an instruction, `+=`, or `.name =`."""
        return any(not _words_in(code).isdisjoint(words) for code in self._codes)

    def identity_tests(self) -> set[str]:
        """The names of the functions that could ask `a is b`, and of those that call them."""
        found: set[str] = set()
        asking = [each for each in self._names if compares_identities(each.__code__)]
        while asking:
            new = {name for each in asking for name in self._names[each]} - found
            found |= new
            asking = [x for x in self._names if not new.isdisjoint(names_in(x.__code__))]
        return found

    def _named_by(self, function: FunctionType) -> Iterator[tuple[str, object]]:
        names = names_in(function.__code__)
        reached = [(x, function.__globals__[x]) for x in names if x in function.__globals__]
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                reached.append((name, cell.cell_contents))
        for name, value in reached:
            yield name, value
            if isinstance(value, ModuleType | type):
                yield from ((x, vars(value)[x]) for x in (*names, "__init__") if x in vars(value))
        for name in names:
            yield from self._methods_called(name)

    def _methods_called(self, name: str) -> list[tuple[str, object]]:
        return [(name, vars(base)[name]) for base in self._bases if name in vars(base)]

    @functools.cached_property
    def _bases(self) -> set[type]:
        bases = {base for cls in self._classes for base in cls.__mro__}
        return bases - {object, torch.nn.Module}


def _functions_in(value: object, depth: int = 3) -> Iterator[FunctionType]:
    """The user's functions that a value is, wraps or lists."""
    inner: Iterable[object] = ()
    if type(value) is FunctionType:
        inner = [vars(value).get("__wrapped__")]
        if is_users(value.__code__.co_filename):
            yield value
    elif inspect.ismethod(value) or type(value) in (staticmethod, classmethod):
        inner = [getattr(value, "__func__")]  # noqa: B009
    elif type(value) is functools.partial:
        inner = [value.func]
    elif type(value) is property:
        inner = [value.fget]
    elif type(value) is list or type(value) is tuple:
        inner = filter(callable, value[:_MOST_FUNCTIONS])
    for each in inner if depth else ():
        yield from _functions_in(each, depth - 1)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals, attributes and outer variables that it names, in its inner functions too."""
    inner = map(names_in, filter(inspect.iscode, code.co_consts))
    return frozenset((*code.co_names, *code.co_freevars)).union(*inner)


@functools.lru_cache(4096)
def _words_in(code: CodeType) -> frozenset[str]:
    words = set(names_in(code))
    for each in dis.get_instructions(code):
        words.add(each.opname)
        if each.opname == "STORE_ATTR":
            words.add(f".{each.argval} =")
        elif each.opname == "INPLACE_ADD" or each.argrepr == "+=":
            words.add("+=")
    return frozenset(words).union(*map(_words_in, filter(inspect.iscode, code.co_consts)))


@functools.lru_cache(4096)
def compares_identities(code: CodeType) -> bool:
    """Whether it asks `a is b` of two values that may be tensors, and not `a is None`."""
    if _words_in(code).isdisjoint(("IS_OP", "id", "is_", "is_not")):
        return False
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        if each.opname == "IS_OP" and before.opname not in ("LOAD_CONST", "LOAD_GLOBAL"):
            return True
        if each.opcode in dis.hasname and each.argval in ("id", "is_", "is_not"):
            return True
    return any(map(compares_identities, filter(inspect.iscode, code.co_consts)))


@functools.lru_cache(4096)
def calls_on_a_result(code: CodeType, offset: int | None, method: str) -> bool:
    """Whether the call at an offset is like `x.t().method()`, on a tensor in no variable."""
    before = [each for each in dis.get_instructions(code) if each.offset <= (offset or 0)]
    for previous, each in reversed(list(itertools.pairwise(before))):
        if each.opname in ("LOAD_METHOD", "LOAD_ATTR") and each.argval == method:
            return str(previous.opname).startswith("CALL")
    return False
