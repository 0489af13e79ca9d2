"""The files that are written from records and results. `python -m matrix.pages` renews them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from . import grid
from .releases import RELEASES, UNSUPPORTED
from .source import ROOT

if TYPE_CHECKING:
    from shim._patching.changes import Patch

_NEWEST_TESTED = re.compile(r'(?<=^NEWEST_TESTED = ")[\d.]+', re.MULTILINE)

DOCS = ROOT / "docs"
ENVIRONMENTS = [
    *(release.torch for release in RELEASES),
    *sorted(name for release in RELEASES for name in release.model_environments),
    UNSUPPORTED,
]


# Rows that show a feature of the shim's, or only its words. Stock torch is not at fault in them.
ADDITIONS = frozenset(
    """a batch of one as the example
    a loaded program knows the models signature
    a later file opens or names both releases
    a result of an unregistered class is refused by its path
    a string names a dim
    a tensor parallel model exports saves and loads
    a wrong operator is named with its line
    adapter written for any release
    an example smaller than the mesh keeps its axis
    an unflattened or loaded module exports again by name
    another kind of file is named
    arg device by name
    dataclass by field
    distributed data parallel is refused with the way out
    export for training after it went
    export for training before it came
    hint with bounds
    hints beside a named dim
    keyword for a positional
    load resolves each class of the schema once
    one spec for all shards
    positional arguments for keywords
    the contract needs to see answers
    the record holds placements and whole shapes
    what a file cannot hold is refused by name
    what an operator asked is forgiven
    what only chose a view or a copy is forgiven""".split("\n    ")  # noqa: SIM905
)

_VERDICTS = ("right", "fails", "wrong")
_STAGES = {
    "lowered": "All others, as the shim rewrites them",
    "layers": "Layers of `module_db`",
    "operands": "Operators that take a size for a number",
}
_OPERATORS_PAGE = """# Operators

`python -m matrix.operators` measures this on torch 2.16, for a generic x86-64 CPU, and
`python -m matrix.pages` writes the page.

It records the calls that the samples of torch's `op_db` and `module_db` make, also when they are
decomposed. Of each overload it takes up to five calls that differ in ranks, dtype or options, and
two once the shim rewrites it. Of each layer it takes two samples. Each is compiled, run and
compared with eager: at static sizes, and for up to three at dynamic ones, with a second call at
other sizes. One counts as right if some of its samples came out as in eager, and none otherwise.
The first four rows also cover the calls of `matrix/awkward.py`: NaN, infinities, very large and
very small numbers, and a dynamic axis at 1, at 2 and below each number among the arguments.

For the last rows, each of up to six numbers among an operator's arguments is computed from a size,
if export leaves it dynamic. The binary is called without Python's checks, on both sides of 0, of
each axis's length and of twice that, and beyond what a byte and a float16 hold. It may refuse a
value.

| What | IREE | Sizes | Right | Refused or not compiled | Wrong |
|---|---|---|---|---|---|
{}
The first rows decide [what reaches IREE](tuning.md#what-reaches-iree), and
`shim/_iree/lower/measured.csv` has them by name. [operators.json](operators.json) has the names of
the others. Wrong under the shim: {}.
"""


def totals(results: grid.Grid) -> str:
    lines = []
    for kind, is_addition in {"a fault of torch or IREE": False, "an addition": True}.items():
        cells = [
            cell
            for result in results.values()
            for row, cell in result.behaviours.items()
            if (row in ADDITIONS) == is_addition and cell["shim"] != "skip"
        ]
        stock, shim = (sum(cell[side] == "pass" for cell in cells) for side in ("stock", "shim"))
        lines.append(f"Of {len(cells)} cells for {kind}, stock passes {stock} and the shim {shim}.")
    return "\n".join([*lines, "`matrix/pages.py` lists the additions.\n\n"])


def patches_page() -> str:
    from shim._patches import TABLE

    lines = [
        "# Patches",
        "",
        "`python -m matrix.pages` writes this page from the table in `shim/_patches/`.",
        "`python -m shim status` shows which of them apply to the installed torch.",
    ]
    for layer in TABLE.layers:
        lines += ["", f"## `{layer}`", "", "| Patch | Releases | The fault | What is patched |"]
        lines += ["|---|---|---|---|", *_rows(TABLE.patches_of(layer))]
    return "\n".join(lines) + "\n"


def _rows(patches: Iterable[Patch]) -> Iterator[str]:
    for patch in patches:
        changes = [each for each in patch.changes if each.mend]
        names = dict.fromkeys(change.target.partition(":")[2] for change in changes)
        targets = ", ".join(f"`{name}`" for name in names)
        link = f" ([upstream]({patch.upstream}))" if patch.upstream else ""
        releases = f"{patch.releases}; IREE {patch.iree}" if patch.iree else patch.releases
        yield f"| `{patch.id}` | {releases} | {patch.reason}{link} | {targets} |"


def operators_page() -> str:
    from shim._iree.lower import measured
    from shim._iree.releases import SWEPT

    results = json.loads((DOCS / "operators.json").read_text("utf-8"))
    rows = []
    for sizes in ("static", "dynamic"):
        cells = [x.outcomes for (_, its), x in measured.table().items() if its == sizes]
        for at, release in enumerate(SWEPT):
            counts = [sum(each[at] == verdict for each in cells) for verdict in _VERDICTS]
            rows.append(("Operators that IREE knows, as they are", release, sizes, *counts))
    wrong = set()
    for key, names in results.items():
        stage, release, sizes = key.split()
        counts = [len(names[verdict].split()) for verdict in _VERDICTS]
        rows.append((_STAGES[stage], release, sizes, *counts))
        wrong.update(names["wrong"].split())
    lines = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
    return _OPERATORS_PAGE.format(lines, ", ".join(f"`{x}`" for x in sorted(wrong)) or "none")


def record(results: grid.Grid) -> None:
    """Put the results of a run into the manual. Environments that did not run keep theirs."""
    merged = grid.load(DOCS / "grid.json") | results
    merged = {name: merged[name] for name in ENVIRONMENTS if name in merged}
    grid.dump(merged, DOCS / "grid.json")
    head = (
        "# Release grid\n\n`python -m matrix` writes this page and [grid.json](grid.json). "
        "A row is one test,\nrun on torch's wheels from PyPI, on Linux x86-64. "
        "[CONTRIBUTING.md](../CONTRIBUTING.md) says which other tests each release runs.\n"
        "A test whose file stock torch cannot import has no cell, though it runs with the shim. "
        "So it is with\nturbine on 2.5.0 and 2.6.0, which need the patch `importer-dtype`.\n\n"
    )
    (DOCS / "grid.md").write_text(
        head + totals(merged) + grid.as_markdown(merged), encoding="utf-8"
    )

    newest = RELEASES[-1]
    if newest.torch in results and results[newest.torch].outcome == "passed":
        table = ROOT / "shim" / "_patches" / "__init__.py"
        table.write_text(_NEWEST_TESTED.sub(newest.minor, table.read_text()))


if __name__ == "__main__":
    (DOCS / "patches.md").write_text(patches_page(), encoding="utf-8")
    (DOCS / "operators.md").write_text(operators_page(), encoding="utf-8")
    record({})
