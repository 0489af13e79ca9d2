"""The files that are written from records and results. `python -m matrix.pages` renews them."""

from __future__ import annotations

import re

from shim._patches import NEWEST_TESTED, PATCHES
from shim._patching.record import release_of

from . import grid
from .releases import RELEASES, UNSUPPORTED
from .runner import ROOT

DOCS = ROOT / "docs"
ENVIRONMENTS = [
    *(release.torch for release in RELEASES),
    *sorted(name for release in RELEASES for name in release.model_environments),
    UNSUPPORTED,
]


def patches_page() -> str:
    lines = [
        "# Patches",
        "",
        "`python -m matrix.pages` writes this page from the records in `shim/_patches/__init__.py`.",
        "`python -m shim status` shows which of them apply to the installed torch.",
        "",
        "| Patch | Torch | The fault | What is patched |",
        "|---|---|---|---|",
    ]
    for patch in PATCHES:
        targets = ", ".join(f"`{change.target.partition(':')[2]}`" for change in patch.changes)
        link = f" ([upstream]({patch.upstream}))" if patch.upstream else ""
        lines.append(f"| `{patch.id}` | {patch.releases} | {patch.reason}{link} | {targets} |")
    return "\n".join(lines) + "\n"


def record(results: grid.Grid) -> None:
    """Put the results of a run into the manual. Environments that did not run keep theirs."""
    merged = grid.load(DOCS / "grid.json") | results
    merged = {name: merged[name] for name in ENVIRONMENTS if name in merged}
    grid.dump(merged, DOCS / "grid.json")
    head = (
        "# Release grid\n\n`python -m matrix` writes this page and [grid.json](grid.json). "
        "A row is a test in `tests/patches`,\nrun on torch's wheels from PyPI, on Linux x86-64.\n\n"
    )
    (DOCS / "grid.md").write_text(head + grid.as_markdown(merged), encoding="utf-8")

    newest = RELEASES[-1]
    result = results.get(newest.torch)
    if (
        result
        and result.outcome == "passed"
        and release_of(newest.minor) > release_of(NEWEST_TESTED)
    ):
        table = ROOT / "shim" / "_patches" / "__init__.py"
        table.write_text(
            re.sub(r'(?<=^NEWEST_TESTED = ")[\d.]+', newest.minor, table.read_text(), flags=re.M)
        )


if __name__ == "__main__":
    (DOCS / "patches.md").write_text(patches_page(), encoding="utf-8")
    record({})
