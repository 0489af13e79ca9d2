"""Send each pickle of a file through torch's restricted unpickler, with no fallback."""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch

from . import classes, expressions, loading
from .loading import Unsafe

_FAKE_TENSOR = "torch._export.serde.serialize._reconstruct_fake_tensor"
_globals: ContextVar[_Globals | None] = ContextVar("globals", default=None)


def load(unpickle: Callable[..., Any], /, *args: object, **options: object) -> object:
    """Call `torch.load` with `weights_only`, whatever torch's reader of programs asks for."""
    if loading.current.get() is None:
        return unpickle(*args, **options)
    allowed = _Globals()
    token = _globals.set(allowed)
    try:
        return unpickle(*args, **options | {"weights_only": True})
    except pickle.UnpicklingError as error:
        raise allowed.refusal or Unsafe(
            f"a pickle in it is no plain data: {_cause(error)}"
        ) from None
    finally:
        _globals.reset(token)


def allowed_globals(torchs: Callable[..., Any]) -> Mapping[str, object]:
    """Add to the names that the restricted unpickler may look up."""
    allowed = _globals.get()
    listed: dict[str, object] = torchs()
    if allowed is None:
        return listed
    allowed.listed = listed
    return allowed


def check_dict(check: Callable[..., Any], unpickler: Any, opcode: str) -> None:
    """Let a pickle fill an allowed subclass of dict, such as a defaultdict or a `ModelOutput`."""
    if _globals.get() is None or not isinstance(unpickler.stack[-1], dict):
        check(unpickler, opcode)


def refuse_objects(read: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Refuse the constants that torch would read with other unpicklers than the restricted one."""
    config = read(*args, **kwargs)
    for name, each in config.config.items() if loading.current.get() else ():
        if each.path_name.startswith(("custom_obj", "opaque_obj")):
            raise Unsafe(
                f"its constant {name!r:.200} is a pickled object, in {each.path_name!r:.99}"
            )
    return config


class _Globals(Mapping[str, object]):
    """The names that torch has listed, and those that are found to be safe when a pickle asks."""

    def __init__(self) -> None:
        self.listed: Mapping[str, object] = {}
        self.refusal: Unsafe | None = None
        self._found: dict[str, object] = {}

    def __getitem__(self, name: str) -> object:
        if name in self.listed:
            return self.listed[name]
        if name not in self._found:
            try:
                self._found[name] = _STAND_INS.get(name) or _require(name)
            except Unsafe as refusal:
                self.refusal = refusal
                raise KeyError(name) from None
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._found, *self.listed])

    def __len__(self) -> int:
        return len(self._found) + len(self.listed)


def _require(name: str) -> object:
    module, _, qualname = name.rpartition(".")
    return classes.require("builtins" if module == "__builtin__" else module, qualname)


def _fake_tensor(description: bytes, is_parameter: bool) -> object:
    """Make a fake tensor as torch does, once the expressions of its sizes have been checked."""
    from torch._export.serde.serialize import _reconstruct_fake_tensor

    def check(entry: dict[str, Any]) -> dict[str, Any]:
        if "expr_str" in entry:
            expressions.check_size(entry["expr_str"])
        return entry

    json.loads(description.decode(), object_hook=check)
    return _reconstruct_fake_tensor(description, is_parameter)


def _bytes(text: str, encoding: str) -> bytes:
    """Pickle's spelling of bytes. The function that it names would import any codec."""
    return text.encode("latin1")


def _list_for_a_deque(items: object = (), maxlen: object = None) -> list[object]:
    """Make a list in place of a deque, since the unpickler fills only lists."""
    return list(items) if isinstance(items, list | tuple) else []


def _cause(error: Exception) -> str:
    """Return what the unpickler has met. Torch wraps that in a page of advice."""
    return str(error.__context__ or error).partition("\n")[0][:300].rstrip(".")


_STAND_INS: dict[str, object] = {
    _FAKE_TENSOR: _fake_tensor,
    "_codecs.encode": _bytes,
    "collections.deque": _list_for_a_deque,
    # The earliest releases do not list these.
    "torch._utils._rebuild_parameter_with_state": torch._utils._rebuild_parameter_with_state,
    "torch._utils._rebuild_wrapper_subclass": torch._utils._rebuild_wrapper_subclass,
    "torch._utils._rebuild_qtensor": torch._utils._rebuild_qtensor,
}
