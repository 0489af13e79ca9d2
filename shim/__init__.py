"""Make `torch.export` and iree-turbine's `aot.export` mean the same on every torch release.

Importing this package activates it, unless `TORCH_EXPORT_SHIM=off`. It imports no torch.
"""

from __future__ import annotations

import importlib as _importlib
import os as _os
import typing as _typing

from . import _patches
from ._errors import CompileWarning, SizeWarning, StructureError

if _typing.TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from ._explain.explain import explain
    from ._iree.compiled import compile_iree
    from ._link.linking import link
    from ._patching.status import Status
    from ._program.vouching import vouch
    from ._spec.infer import infer_shapes
    from ._spec.normalize import normalize
    from ._verify.verify import verify

__version__ = _patches.VERSION
__all__ = [
    "CompileWarning",
    "SizeWarning",
    "StructureError",
    "compile_iree",
    "disabled",
    "explain",
    "infer_shapes",
    "install",
    "link",
    "normalize",
    "status",
    "uninstall",
    "verify",
    "vouch",
]

_NEED_TORCH = {
    "compile_iree": "._iree.compiled",
    "link": "._link.linking",
    "normalize": "._spec.normalize",
    "explain": "._explain.explain",
    "infer_shapes": "._spec.infer",
    "verify": "._verify.verify",
    "vouch": "._program.vouching",
}


def install() -> None:
    """Patch torch and turbine, now or when they are imported. Calling it again does nothing."""
    _patches.patcher.install()


def uninstall() -> None:
    """Restore everything that was patched."""
    _patches.patcher.uninstall()


def disabled() -> AbstractContextManager[None]:
    """Run a `with` block on stock torch. It holds for all threads."""
    return _patches.patcher.disabled()


def status() -> Status:
    """The versions found and the state of each patch. Print it, or read its fields."""
    from ._patching.status import report

    return report(_patches.patcher, _patches.NOTES, __version__)


if not _typing.TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> _typing.Any:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Torch comes first, since our hook on its import loads some of the modules below.
        _importlib.import_module("torch")
        return getattr(_importlib.import_module(_NEED_TORCH[name], __name__), name)


if _os.environ.get("TORCH_EXPORT_SHIM", "").strip().lower() != "off":
    install()
