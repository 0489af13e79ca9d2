"""Say what the shim knows about an export that has failed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from .._arguments.classes import refuse_unregistered
from .._arguments.tree import TreeNode
from .._errors import Problems, StructureError, joined
from .._sizes.internals import HOOK_FILES
from . import internals, widening
from .state import Export


class _UnknownResult(StructureError, RuntimeError):
    """A result of an unregistered class. Most releases raise a `RuntimeError` for it."""


def explained(export: Export, error: Exception) -> Exception:
    """The error to raise for a failed export: torch's own with notes, or one that names a path."""
    _shorten_traceback(error)
    notes = list(_fixed_sizes(export, error))
    if not (notes or isinstance(error, StructureError)):
        problems = _unregistered_results(export)
        if problems:
            headline = f"cannot export the result of {export.call.title}"
            refusal = joined(_UnknownResult(problems.message(headline)), error)
            refusal.__cause__ = error
            return refusal
    if export.widened and widening.may_cause(error):
        axis, size = next(iter(export.widened.items()))
        notes.append(
            f"Axis {axis.index} of {axis.node.path} was traced at {size}, since torch fixes an "
            "example of size 0 or 1. If that is the cause, export with sizes of 2 or more."
        )
    if notes and error.args and isinstance(error.args[0], str):
        error.args = ("\n".join([error.args[0], *notes]), *error.args[1:])
    return error


def _shorten_traceback(error: Exception) -> None:
    """Drop the wrappers that only pass a call on, and the pipeline, which raises it again."""
    first = error.__traceback__
    entry = first
    while entry and entry.tb_next:
        following = entry.tb_next
        if following.tb_frame.f_code.co_filename in HOOK_FILES:
            entry.tb_next = following.tb_next
        else:
            entry = following
    error.__traceback__ = first and first.tb_next


def _fixed_sizes(export: Export, error: Exception) -> Iterator[str]:
    if isinstance(error, internals.constraint_errors()) and not isinstance(error, StructureError):
        for (name, size), line in export.capture.fixed.items():
            yield f"The model fixes {name} at {size}" + (f", at {line}" if line else "")


def _unregistered_results(export: Export) -> Problems:
    problems = Problems()
    for result in export.results:
        with suppress(Exception):
            refuse_unregistered(TreeNode.of(result, "output").leaves(), problems)
    return problems
