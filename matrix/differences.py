"""What differs between the programs that a repository's tests export on each release."""

from __future__ import annotations

import html
import json
import os
import textwrap
from pathlib import Path
from typing import NamedTuple


class Difference(NamedTuple):
    """What the plugin in the tests' process has written about one export."""

    test: str
    is_noticeable: bool
    text: str  # empty if nothing differs


def read(folder: Path) -> list[Difference]:
    return sorted(Difference(**json.loads(path.read_bytes())) for path in folder.glob("*.json"))


def as_text(first: str, by_release: dict[str, list[Difference]]) -> str:
    lines = []
    for release, found in by_release.items():
        changed = [each for each in found if each.text]
        lines.append(f"From {first} to {release}, {len(changed)} of {len(found)} programs differ.")
        for each in changed:
            lines += [f"  {each.test}", textwrap.indent(each.text, "    ")]
    return "\n".join(lines)


def add_to_summary(text: str) -> None:
    """Show a report on the page of a job of GitHub Actions. Tests' names in it stay text."""
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if path:
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"\n<pre>\n{html.escape(text)}\n</pre>\n")
