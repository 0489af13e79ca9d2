"""Say what the shim knows about an export that has failed."""

from __future__ import annotations

from contextlib import suppress

from ..._errors import Problems, StructureError, joined
from ..arguments.classes import refuse_unregistered
from ..arguments.tree import TreeNode
from .state import Export


class _UnknownResult(StructureError, RuntimeError):
    """A result of an unregistered class. Most releases raise a `RuntimeError` for it."""


def explained(export: Export, error: Exception) -> Exception:
    """Return the error for a failed export: torch's own with notes, or one that names a path."""
    _shorten_traceback(error, export.wrapper_files)
    notes = list(export.notes_on(error))
    if not (notes or isinstance(error, StructureError)):
        problems = _unregistered_results(export)
        if problems:
            headline = f"cannot export the result of {export.call.title}"
            refusal = joined(_UnknownResult(problems.message(headline)), error)
            refusal.__cause__ = error
            return refusal
    if export.enlarged and export.may_pass_next_time(error):
        axis, size = next(iter(export.enlarged.items()))
        notes.append(
            f"Axis {axis.index} of {axis.node.path} was traced at {size}, since torch fixes an "
            "example of size 0 or 1. If that is the cause, export with sizes of 2 or more."
        )
    if notes and error.args and isinstance(error.args[0], str):
        error.args = ("\n".join([error.args[0], *notes]), *error.args[1:])
    return error


def _shorten_traceback(error: Exception, wrapper_files: tuple[str, ...]) -> None:
    """Drop the wrappers that only pass a call on, and the pipeline, which raises it again."""
    first = error.__traceback__
    entry = first
    while entry and entry.tb_next:
        following = entry.tb_next
        if following.tb_frame.f_code.co_filename in wrapper_files:
            entry.tb_next = following.tb_next
        else:
            entry = following
    error.__traceback__ = first and first.tb_next


def _unregistered_results(export: Export) -> Problems:
    problems = Problems()
    for result in export.results:
        with suppress(Exception):
            refuse_unregistered(TreeNode.of(result, "output").leaves(), problems)
    return problems
