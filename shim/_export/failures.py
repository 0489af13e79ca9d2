"""Say what the shim knows about an export that has failed."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress

import torch

from .. import _torch
from .._arguments.classes import refuse_unregistered
from .._arguments.errors import Problems, StructureError
from .._arguments.snapshot import preserved
from .._arguments.tree import build
from .._hook import swap
from .._patches import mends
from .state import Export


def explained(export: Export, error: Exception) -> Exception:
    _shorten_traceback(error)
    notes = list(_fixed_sizes(export, error))
    if mends("unknown-results") and not (notes or isinstance(error, StructureError)):
        problems = _unregistered_results(export)
        if problems:
            headline = f"cannot export the result of {export.call.title}"
            refusal = _UnknownResult(problems.message(headline))
            refusal.__cause__ = error
            return refusal
    for axis, size in list(export.widened.items())[:1]:
        notes.append(
            f"Axis {axis.index} of {axis.node.path} was traced at {size}, since torch fixes an "
            "example of size 0 or 1. If that is the cause, export with sizes of 2 or more."
        )
    if notes and error.args and isinstance(error.args[0], str):
        error.args = ("\n".join([error.args[0], *notes]), *error.args[1:])
    return error


def _shorten_traceback(error: Exception) -> None:
    """Drop the wrappers that only pass a call on, and the pipeline, which raises it again."""
    entry = first = error.__traceback__
    while entry and (following := entry.tb_next):
        if following.tb_frame.f_code.co_filename == swap.__file__:
            entry.tb_next = following.tb_next
        else:
            entry = following
    error.__traceback__ = first and first.tb_next


def _fixed_sizes(export: Export, error: Exception) -> Iterator[str]:
    if isinstance(error, _torch.constraint_errors()) and not isinstance(error, StructureError):
        for (name, size), line in export.watch.fixed.items():
            yield f"The model fixes {name} at {size}" + (f", at {line}" if line else "")


class _UnknownResult(StructureError, RuntimeError):
    """Torch raises a `RuntimeError` for it."""


def _unregistered_results(export: Export) -> Problems:
    """No tracer shows the result that it choked on, so the model runs once more, on fakes."""
    problems, call = Problems(), export.call
    with suppress(Exception), warnings.catch_warnings(), _torch.fake_mode() as mode:
        warnings.simplefilter("ignore")
        fakes = {node: mode.from_tensor(node.value) for node in call.tensors()}
        args, kwargs = call.split([node.rebuild(fakes) for node in call.arguments])
        with preserved(export.model.modules()), torch.no_grad():
            result = export.model(*args, **kwargs)
        refuse_unregistered(build(result, "output").leaves(), problems)
    return problems
