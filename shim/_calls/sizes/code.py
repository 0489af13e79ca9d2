"""Note which of the user's functions a trace runs, and read them for what no hook sees.

`isinstance(xs, tuple)` or `q is k` calls nothing of torch's. If code that has run holds such a
test, that is the cause for a trial.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch.utils import _pytree as pytree

from ... import _compat
from ..python_state import PythonState
from .internals import is_users

_Result = TypeVar("_Result")
# Torch computes sizes with these libraries.
_SYMBOLIC = tuple(os.path.join("", name, "") for name in ("sympy", "mpmath"))
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")
_FREE_TOOLS = (3, 4)  # the ids of `sys.monitoring` that Python has promised to nobody
_OWN_FOLDERS = _compat.TORCH_FOLDER, _compat.SHIM_FOLDER


class CodeThatRan:
    """The user's functions that one trace has run or interpreted."""

    def __init__(self) -> None:
        # The globals and the closures of those functions, each as it was when it was first met.
        self.variables = PythonState()
        # The functions that ask `a is b`, and those that have called one.
        self.identity_tests: set[CodeType] = set()
        # False if a profiler of the user's has kept the trace from being watched.
        self.is_complete = True
        # Whether dynamo has seen it change an object that was there before the call.
        self.has_side_effects = False
        self._codes: dict[int, CodeType] = {}
        self._inner: set[int] = set()  # the ids of the functions that are defined inside those

    def mentions(self, *words: str) -> bool:
        """Return whether any of it has one of these: a name, an instruction, `+=`, or `.name =`."""
        codes = self._codes.values()
        return not self.is_complete or any(not _words_in(x).isdisjoint(words) for x in codes)

    def compares_identities(self, codes: Iterable[CodeType] | None = None) -> bool:
        """Return whether this code or one of these functions tests `a is b`, even indirectly."""
        found = self.identity_tests if codes is None else self.identity_tests.intersection(codes)
        return bool(found) or not self.is_complete

    def rebound_variables(self) -> list[str]:
        """Return the variables that it assigns to by `nonlocal`, and that outlive the call."""
        codes = [code for key, code in self._codes.items() if key not in self._inner]
        return [x for code in codes for x in code.co_freevars if f"nonlocal {x}" in _words_in(code)]

    def texts(self) -> Iterator[str]:
        constants = [each for code in self._codes.values() for each in code.co_consts]
        constants += [x for each in constants if isinstance(each, tuple | frozenset) for x in each]
        return (each for each in constants if isinstance(each, str))

    def note(
        self,
        code: CodeType,
        callers: Iterable[CodeType],
        namespace: dict[str, Any],
        local_variables: Callable[[], Mapping[str, object]] = dict,
    ) -> None:
        """Note a call. `callers` are the functions on the stack, from the innermost."""
        if id(code) not in self._codes:
            self._codes[id(code)] = code
            self._inner.update(map(id, filter(inspect.iscode, code.co_consts)))
            self.variables.add_variables(namespace, _globals_in(code))
            values = local_variables() if code.co_freevars and id(code) not in self._inner else {}
            closure = {name: values[name] for name in code.co_freevars if name in values}
            for name, value in closure.items():
                self.variables.add(name, value)
            for value in [*closure.values(), *map(namespace.get, _globals_in(code))]:
                _forget_fakes(value)
        if _compares_identities(code):
            self.identity_tests.add(code)
            self.identity_tests.update(itertools.takewhile(is_of_the_model, callers))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note each function of the user's that starts within the block."""
        # Dynamo would compile these two, which are called while it watches for new frames.
        _compat.never_compile(self._on_event.__code__, self._on_start.__code__)
        watch = self._monitored if sys.version_info >= (3, 12) else self._profiled
        with watch():
            yield

    def _note_frame(self, frame: FrameType) -> None:
        self.note(frame.f_code, _callers_of(frame), frame.f_globals, lambda: frame.f_locals)

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call" or frame.f_code.co_filename.startswith(_OWN_FOLDERS):
            return
        if is_of_the_model(frame.f_code):
            self._note_frame(frame)

    def _on_start(self, code: CodeType, _: int) -> object:
        if not is_of_the_model(code):
            return sys.monitoring.DISABLE  # type: ignore[attr-defined,unused-ignore]
        return self._note_frame(sys._getframe(1))  # type: ignore[func-returns-value]

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        if sys.getprofile() is not None:
            self.is_complete &= sys.getprofile() == self._on_event
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)

    @contextmanager
    def _monitored(self) -> Iterator[None]:
        """Watch by `sys.monitoring`. Setting a profiler is slow where Python has that."""
        monitoring = sys.monitoring  # type: ignore[attr-defined,unused-ignore]
        tool = next((each for each in _FREE_TOOLS if monitoring.get_tool(each) is None), None)
        if tool is None:
            self.is_complete = False
            yield
            return
        monitoring.use_tool_id(tool, "torch-export-shim")
        try:
            monitoring.register_callback(tool, monitoring.events.PY_START, self._on_start)
            monitoring.set_events(tool, monitoring.events.PY_START)
            yield
        finally:
            monitoring.set_events(tool, monitoring.events.NO_EVENTS)
            monitoring.register_callback(tool, monitoring.events.PY_START, None)
            monitoring.free_tool_id(tool)


def unwatched(function: Callable[..., _Result], /, *args: object, **kwargs: object) -> _Result:
    """Run a function of torch's without our profiler, which would make it take twice as long."""
    profiler = sys.getprofile()
    if not isinstance(getattr(profiler, "__self__", None), CodeThatRan):
        return function(*args, **kwargs)
    sys.setprofile(None)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(profiler)


# `torch.cond` calls it while dynamo watches for new frames.
_compat.never_compile(unwatched.__code__)


def is_of_the_model(code: CodeType) -> bool:
    return _is_of_the_model(code.co_filename, code.co_name)


@functools.lru_cache(4096)
def _is_of_the_model(filename: str, name: str) -> bool:
    if filename == functools.__file__:
        return name == "wrapper"  # of `singledispatch`, which goes by an argument's class
    if filename == "<string>":  # `python -c`, or a method that a dataclass has generated
        return not name.startswith(("__", "<lambda>"))
    is_standard = filename.startswith(_STANDARD) and "-packages" not in filename
    is_library = is_standard or any(each in filename for each in _SYMBOLIC)
    return is_users(filename) and not (is_library or _is_of_another_copy(filename))


def _is_of_another_copy(filename: str) -> bool:
    """Return whether a file belongs to a vendored shim, whose state no trial may put back."""
    before, package, _ = filename.rpartition(os.path.join(os.sep, "shim", ""))
    return bool(package) and os.path.exists(os.path.join(before + package, "_patching", "swap.py"))


def _forget_fakes(function: Any) -> None:
    """Clear a memoised function that has kept a tensor of an earlier trace, or of a dry run."""
    if type(function) is type(_globals_in):
        held = pytree.tree_leaves(gc.get_referents(function))
        if any(_compat.is_traced(x) or type(x).__name__ == "FunctionalTensor" for x in held):
            function.cache_clear()


def _callers_of(frame: FrameType) -> Iterator[CodeType]:
    while frame.f_back:
        frame = frame.f_back
        yield frame.f_code


@functools.lru_cache(4096)
def _globals_in(code: CodeType) -> frozenset[str]:
    uses = ("LOAD_GLOBAL", "STORE_GLOBAL")
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in uses)


@functools.lru_cache(4096)
def _words_in(code: CodeType) -> frozenset[str]:
    words = {*code.co_names, *code.co_freevars}
    for each in dis.get_instructions(code):
        words.add(each.opname)
        if each.opname == "STORE_ATTR":
            words.add(f".{each.argval} =")
        elif each.opname == "STORE_DEREF":
            words.add(f"nonlocal {each.argval}")
        elif each.opname == "INPLACE_ADD" or each.argrepr == "+=":
            words.add("+=")
    return frozenset(words)


@functools.lru_cache(4096)
def _compares_identities(code: CodeType) -> bool:
    """Return whether it asks `a is b` of two values that may be tensors, and not `a is None`."""
    if _words_in(code).isdisjoint(("IS_OP", "id", "is_", "is_not")):
        return False
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        if each.opname == "IS_OP" and before.opname not in ("LOAD_CONST", "LOAD_GLOBAL"):
            return True
        if each.opcode in dis.hasname and each.argval in ("id", "is_", "is_not"):
            return True
    return False


@functools.lru_cache(4096)
def calls_on_a_result(code: CodeType, offset: int | None, method: str) -> bool:
    """Return whether the call at an offset is like `x.t().method()`, on a tensor in no variable."""
    before = [each for each in dis.get_instructions(code) if each.offset <= (offset or 0)]
    for previous, each in reversed(list(itertools.pairwise(before))):
        if each.opname in ("LOAD_METHOD", "LOAD_ATTR") and each.argval == method:
            return str(previous.opname).startswith("CALL")
    return False
