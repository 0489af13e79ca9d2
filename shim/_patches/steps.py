"""Steps of a pipeline that belong to a patch, and do nothing while it is not in force.

So a pipeline calls its steps without asking the table, and a test can leave any one patch out.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from .._errors import refusals_of
from . import patcher

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Step(Generic[_Arguments, _Result]):
    """A function, the id of its patch, and what takes its place without that patch."""

    patch: str
    run: Callable[_Arguments, _Result]
    otherwise: Callable[..., _Result]

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        function = self.run if patcher.is_in_force(self.patch) else self.otherwise
        with refusals_of(self.patch):
            return function(*args, **kwargs)


def nothing(*args: object, **kwargs: object) -> None:
    """Stand in for a step that acts, or that may find nothing."""


def unchanged(value: _Result, /, *args: object, **kwargs: object) -> _Result:
    """Stand in for a step that returns a changed copy of its first argument."""
    return value


def no_context(*args: object, **kwargs: object) -> AbstractContextManager[None]:
    """Stand in for a step that is a context manager."""
    return nullcontext()


def step(
    patch: str, otherwise: Callable[..., Any] = nothing
) -> Callable[[Callable[_Arguments, _Result]], Step[_Arguments, _Result]]:
    """Make a function a step of the patch with this id."""
    return lambda run: Step(patch, run, otherwise)
