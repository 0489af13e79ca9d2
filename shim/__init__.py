"""Make `torch.export` and iree-turbine's `aot.export` mean the same on every torch release.

Importing this package activates it, and imports no torch. `TORCH_EXPORT_SHIM` can name the layers
and patches to take, as in `specs,files` or `-small-sizes`, or be `off`.
"""

from __future__ import annotations

import importlib as _importlib
import os as _os
import typing as _typing

from . import _patches
from ._errors import CompileWarning, SizeWarning, StructureError
from ._patching import table as _table

if _typing.TYPE_CHECKING:
    from collections.abc import Iterable
    from contextlib import AbstractContextManager

    from ._calls.program.vouching import vouch
    from ._explain.explain import Report, explain
    from ._explain.file_report import FileReport
    from ._explain.interface import Interface
    from ._iree.compiled import Compiled, compile_iree
    from ._patching.status import Status
    from ._ranks.link.linking import link
    from ._specs.dynamic_shapes.infer import infer_shapes
    from ._specs.dynamic_shapes.normalize import normalize
    from ._upgrades.diff import Diff, diff
    from ._verify.verify import Verified, verify

__version__ = _patches.VERSION
__all__ = [
    "CompileWarning",
    "Compiled",
    "Diff",
    "FileReport",
    "Interface",
    "Report",
    "SizeWarning",
    "Status",
    "StructureError",
    "Verified",
    "compile_iree",
    "diff",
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
    "Compiled": "._iree.compiled",
    "Diff": "._upgrades.diff",
    "diff": "._upgrades.diff",
    "FileReport": "._explain.file_report",
    "Interface": "._explain.interface",
    "Report": "._explain.explain",
    "Verified": "._verify.verify",
    "compile_iree": "._iree.compiled",
    "link": "._ranks.link.linking",
    "normalize": "._specs.dynamic_shapes.normalize",
    "explain": "._explain.explain",
    "infer_shapes": "._specs.dynamic_shapes.infer",
    "verify": "._verify.verify",
    "vouch": "._calls.program.vouching",
}


def install(
    *, only: str | Iterable[str] | None = None, without: str | Iterable[str] | None = None
) -> None:
    """Patch torch and turbine, now or when they are imported.

    `only` names the layers and patches to take, with what they need. `without` names those to
    leave out, with what needs them. If neither is given, the last choice holds.
    """
    switches = _table.Switches(_names(only), _names(without))
    _patches.patcher.install(None if only is None and without is None else switches)


def _names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    return tuple(names.replace(",", " ").split() if isinstance(names, str) else names or ())


def uninstall() -> None:
    """Restore everything that was patched."""
    _patches.patcher.uninstall()


def disabled(*names: str) -> AbstractContextManager[None]:
    """Run a `with` block without these layers and patches, or on stock torch if none is named.

    It holds for all threads.
    """
    return _patches.patcher.disabled(*names)


def status() -> Status:
    """Return the versions found and the state of each patch. Print it, or read its fields."""
    from ._patching.status import report

    return report(_patches.patcher, _patches.NOTES, __version__)


if not _typing.TYPE_CHECKING:  # so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> _typing.Any:
        if name == "Status":
            return _importlib.import_module("._patching.status", __name__).Status
        if name not in _NEED_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Torch comes first, since our hook on its import loads some of the modules below.
        _importlib.import_module("torch")
        return getattr(_importlib.import_module(_NEED_TORCH[name], __name__), name)


_setting = _os.environ.get(_table.VARIABLE, "")
if _setting.strip().lower() != "off":
    _patches.patcher.install(_table.Switches.parse(_setting))
