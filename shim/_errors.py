"""How the shim words a refusal. Imports no torch."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

_MOST_PROBLEMS = 30
_MOST_NAMES = 5
_LONGEST_PATH = 120
_MADE_BY = "This refusal comes from the shim's patch"
_TORCH_SAYS = "Torch says:"


class StructureError(ValueError):
    """A spec, a call or a saved program does not fit the arguments that it describes."""

    __module__ = __name__.rsplit(".", 1)[0]  # tracebacks show the public name


class CallError(StructureError, TypeError):
    """Arguments that a callable cannot take. Torch raises either base for that."""


class SizeError(StructureError, RuntimeError, AssertionError):
    """Sizes that a program does not take. Torch raises either of the last two for that."""


class LoadError(StructureError, RuntimeError):
    """A file that cannot be loaded here. Torch mostly raises a `RuntimeError` for that."""


class SizeWarning(RuntimeWarning):
    """The ranks of a sharded model could not agree on the sizes that their programs take."""

    __module__ = StructureError.__module__


class CompileWarning(RuntimeWarning):
    """A program has an operator that IREE has not been measured right for."""

    __module__ = StructureError.__module__


@dataclass
class Problems:
    """Collects everything that is wrong with one call, so that one error can list it all."""

    ours: str = "the argument has"
    theirs: str = "the spec has"
    count: int = 0
    lines: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, path: str, text: str) -> None:
        self.count += 1
        if self.count <= _MOST_PROBLEMS:
            if len(path) > _LONGEST_PATH:
                path = f"{path[: _LONGEST_PATH // 2]}...{path[-_LONGEST_PATH // 2 :]}"
            line = f"{path}: {text}" if path else text
            self.lines.append(" ".join(line.splitlines()))

    def add_count(self, path: str, noun: str, ours: int, theirs: int, detail: str = "") -> None:
        self.add(path, f"{self.ours} {plural(ours, noun)}, {self.theirs} {theirs}{detail}")

    def add_unknown(self, path: str, noun: str, key: object, known: Iterable[object]) -> None:
        # Looking for the nearest name is the one slow step, so only a shown fault pays for it.
        advice = _advice(key, list(known)) if self.count < _MOST_PROBLEMS else ""
        self.add(path, f"no {noun} {key!r}{advice}")

    def message(self, headline: str, *footer: str) -> str:
        hidden = self.count - len(self.lines)
        lines = [*self.lines, f"... and {hidden} more"] if hidden else self.lines
        return "\n".join([headline, *(f"  {line}" for line in lines), *footer])

    def raise_any(
        self, headline: str, error: type[Exception] = StructureError, *, patch: str = ""
    ) -> None:
        """Raise if there is a problem. A refusal that stock torch would not make has a `patch`."""
        if self:
            raise error(self.message(headline) + (f"\n{made_by(patch)}" if patch else ""))


def made_by(patch: str) -> str:
    """Return the last line of a refusal that stock torch would not make."""
    return f"{_MADE_BY} {patch!r}."


class refusals_of(AbstractContextManager[None]):
    """End each refusal from a `with` block with this patch, unless stock refuses the call too."""

    def __init__(self, patch: str) -> None:
        self._patch = patch

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, StructureError):
            with_patch(error, self._patch)


def with_patch(error: Exception, patch: str) -> Exception:
    """End a refusal with its patch, unless it names one or quotes a refusal of torch's."""
    text = str(error)
    if len(error.args) == 1 and not (_MADE_BY in text or _TORCH_SAYS in text):
        error.args = (f"{text}\n{made_by(patch)}",)
    return error


def with_torchs_words(ours: Exception, torch_check: Callable[[], object]) -> Exception:
    """Join our refusal with torch's, if torch's check refuses too."""
    try:
        torch_check()
    except Exception as theirs:
        return joined(ours, theirs)
    return ours


def joined(ours: Exception, theirs: Exception) -> Exception:
    """Make an error of both classes with both messages, since users catch and match torch's."""
    classes: list[type] = [type(ours), type(theirs)]
    cls = both_classes(*classes)
    error = cls.__new__(cls)
    own_words = str(ours).partition(f"\n{_MADE_BY}")[0]
    error.args = (f"{own_words}\n{_TORCH_SAYS} {theirs}",)
    vars(error).update(vars(theirs))
    return error


@functools.cache
def both_classes(ours: type[Exception], theirs: type[Exception]) -> type[Exception]:
    if issubclass(ours, theirs):
        return ours
    members = {
        "__module__": ours.__module__,
        "__str__": ours.__str__,
        "__reduce__": lambda self: (ours, self.args),  # pickle finds a class by its name
    }
    return type(ours.__name__, (ours, theirs), members)


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {'axes' if noun == 'axis' else noun + 's'}"


def listed(keys: list[object]) -> str:
    shown = ", ".join(map(repr, keys[:_MOST_NAMES]))
    return shown if len(keys) <= _MOST_NAMES else f"{shown} and {len(keys) - _MOST_NAMES} more"


def with_article(value: object) -> str:
    """Return the class of `value` with its article: "a list"."""
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"


def _advice(key: object, known: list[object]) -> str:
    """Suggest the nearest of the known names, or else list them."""
    by_text = {str(name): name for name in known}
    nearest = difflib.get_close_matches(str(key), by_text, n=1)
    if nearest:
        return f"; did you mean {by_text[nearest[0]]!r}?"
    return f"; there is only {listed(known)}" if known else ""
