"""Mend IREE's Python bindings, mostly so that turbine 3.9, its last, works with later ones."""

from __future__ import annotations

import atexit
import ctypes
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

_IMPORTER = "iree.compiler.extras.fx_importer"
_LACKING_DTYPE = object()  # a key of the importer's tables, which no tensor's dtype equals
_contexts: weakref.WeakSet[Any] = weakref.WeakSet()


def _can_cast(cls: type, value: object) -> bool:
    """Return whether MLIR casts a value to a class. `isinstance` sees only downcast values."""
    try:
        cls(value)
    except ValueError:
        return False
    return True


is_instance: Any = classmethod(_can_cast)


def lend_dtype(get_attribute: Callable[[str], Any], name: str) -> Any:
    """Give IREE's importer a stand-in for a dtype that this torch lacks.

    Only the importer gets it, since other libraries take the name as a sign of the feature.
    """
    if name == "float8_e8m0fnu" and sys._getframe(2).f_globals.get("__name__") == _IMPORTER:
        return _LACKING_DTYPE
    if not name.startswith("has_"):
        return get_attribute(name)
    # These are deprecated, and torch silences the warning by the module that it is charged to.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = get_attribute(name)
    for each in caught:
        warnings.warn(each.message, stacklevel=3)
    return value


def note_context(init: Callable[..., None], self: Any, *args: object, **kwargs: object) -> None:
    """Remember the MLIR context of each module builder, for `_leak_contexts`."""
    init(self, *args, **kwargs)
    _contexts.add(self.context)


@atexit.register
def _leak_contexts() -> None:
    """Keep the contexts alive on exit. Freeing their weights would try to start Python again."""
    for context in _contexts:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
