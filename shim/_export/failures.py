"""Say what the shim knows about an export that has failed."""

from __future__ import annotations

import warnings
from contextlib import suppress

import torch

from .. import _torch
from .._arguments.classes import refuse_unregistered
from .._arguments.errors import Faults, StructureError
from .._arguments.snapshot import preserved
from .._arguments.tree import build
from .._faults import mends
from .state import Export


def explained(export: Export, error: Exception) -> Exception:
    notes = []
    if isinstance(error, _torch.constraint_errors()) and not isinstance(error, StructureError):
        notes += [
            f"The model fixes {name} at {size}, at {line}"
            for (name, size), line in export.watch.fixed.items()
            if line
        ]
    if not (notes or isinstance(error, StructureError)) and mends("unknown-results"):
        if faults := _unregistered_results(export):
            refusal = _UnknownResult(
                faults.message(f"cannot export the result of {export.call.title}")
            )
            refusal.__cause__ = error
            return refusal
    if export.widened:
        axis, size = next(iter(export.widened.items()))
        notes.append(
            f"Axis {axis.index} of {axis.node.path} was traced at {size}, since torch fixes an "
            "example of size 0 or 1. If that is the cause, export with sizes of 2 or more."
        )
    if notes and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = ("\n".join([error.args[0], *notes]),)
    return error


class _UnknownResult(StructureError, RuntimeError):
    """Torch raises a `RuntimeError` for it."""


def _unregistered_results(export: Export) -> Faults:
    """No tracer shows the result that it choked on, so the model runs once more, on fakes."""
    faults, call = Faults(), export.call
    with suppress(Exception), warnings.catch_warnings(), _torch.fake_mode() as mode:
        warnings.simplefilter("ignore")
        fakes = {node: mode.from_tensor(node.value) for node in call.tensors()}
        args, kwargs = call.split([node.rebuild(fakes) for node in call.arguments])
        with preserved(export.model.modules()), torch.no_grad():
            result = export.model(*args, **kwargs)
        refuse_unregistered(build(result, "output").leaves(), faults)
    return faults
