"""The files that are written from records and results. `python -m matrix.pages` renews them."""

from __future__ import annotations

import re

from . import grid
from .releases import RELEASES, UNSUPPORTED
from .source import ROOT

_NEWEST_TESTED = re.compile(r'(?<=^NEWEST_TESTED = ")[\d.]+', re.MULTILINE)

DOCS = ROOT / "docs"
ENVIRONMENTS = [
    *(release.torch for release in RELEASES),
    *sorted(name for release in RELEASES for name in release.model_environments),
    UNSUPPORTED,
]


def patches_page() -> str:
    from shim._patches import PATCHES  # only here, so that a run needs nothing but tox

    lines = [
        "# Patches",
        "",
        "`python -m matrix.pages` writes this page from the table in `shim/_patches.py`.",
        "`python -m shim status` shows which of them apply to the installed torch.",
        "",
        "| Patch | Releases | The fault | What is patched |",
        "|---|---|---|---|",
    ]
    for patch in PATCHES:
        names = dict.fromkeys(change.target.partition(":")[2] for change in patch.changes)
        targets = ", ".join(f"`{name}`" for name in names)
        link = f" ([upstream]({patch.upstream}))" if patch.upstream else ""
        releases = f"{patch.releases}; IREE {patch.iree}" if patch.iree else patch.releases
        lines.append(f"| `{patch.id}` | {releases} | {patch.reason}{link} | {targets} |")
    return "\n".join(lines) + "\n"


def record(results: grid.Grid) -> None:
    """Put the results of a run into the manual. Environments that did not run keep theirs."""
    merged = grid.load(DOCS / "grid.json") | results
    merged = {name: merged[name] for name in ENVIRONMENTS if name in merged}
    grid.dump(merged, DOCS / "grid.json")
    head = (
        "# Release grid\n\n`python -m matrix` writes this page and [grid.json](grid.json). "
        "A row is one test,\nrun on torch's wheels from PyPI, on Linux x86-64.\n\n"
    )
    (DOCS / "grid.md").write_text(head + grid.as_markdown(merged), encoding="utf-8")

    newest = RELEASES[-1]
    if newest.torch in results and results[newest.torch].outcome == "passed":
        table = ROOT / "shim" / "_patches.py"
        table.write_text(_NEWEST_TESTED.sub(newest.minor, table.read_text()))


if __name__ == "__main__":
    (DOCS / "patches.md").write_text(patches_page(), encoding="utf-8")
    record({})
