"""What comparing a call with its reference has shown. `verify` and the check both end in one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Right(NamedTuple):
    """The results are the reference's, but for rounding or a tie."""

    expected: Mapping[str, Any]  # the reference's, by path


class Wrong(NamedTuple):
    """Some results differ from the reference's."""

    headline: str
    differences: Sequence[str]
    reason: str = ""
    culprit: str = ""  # the first operator that is wrong, if it has been found

    def __str__(self) -> str:
        return "\n  ".join(filter(None, [self.headline, *self.differences, self.reason]))


class Unchecked(NamedTuple):
    """There was nothing to compare with."""

    reason: str


Verdict = Right | Wrong | Unchecked
