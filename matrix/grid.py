"""The grid: each behaviour by release, without and with the shim."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from xml.etree import ElementTree

_MARKS = {"pass": "✓", "fail": "✗", "skip": "·"}
_WORST_FIRST = ("fail", "pass", "skip")
_SLOW = "slow on every release"  # how the reason for skipping a slow test begins
LEGEND = (
    "Each cell has two marks, without the shim and with it: "
    "✓ passes, ✗ fails, · does not apply to that release. "
    "An empty cell was not run."
)


@dataclass(frozen=True)
class Result:
    outcome: str  # "passed", "failed" or "not installed"
    behaviours: dict[str, dict[str, str]] = field(default_factory=dict)
    is_quick: bool = False  # whether the slow tests were switched off
    stock_digest: str = ""  # of all that the outcomes without the shim depend on


Grid = dict[str, Result]  # by tox environment


def read_junit(path: Path, *, qualified: bool) -> dict[str, str]:
    """Read each test function's worst outcome. A parameter `from ...` is a row of its own."""
    found: dict[str, str] = {}
    for case in ElementTree.parse(path).iter("testcase") if path.exists() else ():
        name, _, parameters = case.get("name", "").partition("[")
        if qualified:
            name = f"{case.get('classname')}.{name}".lstrip(".")
        elif parameters.startswith(("unpatched", "NOTSET")) or not case.get("classname"):
            continue  # a control, a test without cases, or a module that stock cannot import
        else:
            name = name.removeprefix("test_").replace("_", " ")
            name += f" {parameters[:-1]}" if parameters.startswith("from ") else ""
        if any(child.get("message", "").startswith(_SLOW) for child in case):
            continue
        tags = {child.tag for child in case}
        outcome = "fail" if tags & {"failure", "error"} else "skip" if "skipped" in tags else "pass"
        found[name] = min(outcome, found.get(name, "skip"), key=_WORST_FIRST.index)
    return found


def as_markdown(grid: Grid) -> str:
    """Draw the grid as aligned tables, so that it also reads in a terminal."""
    releases = {name: result for name, result in grid.items() if name[0].isdigit()}
    behaviours = dict.fromkeys(row for result in releases.values() for row in result.behaviours)
    rows = [["behaviour", *releases]]
    for behaviour in behaviours:
        cells = (result.behaviours.get(behaviour, {}) for result in releases.values())
        rows.append(
            [behaviour, *("".join(map(_MARKS.__getitem__, cell.values())) for cell in cells)]
        )
    rows.append(["the run, with the shim", *(result.outcome for result in releases.values())])
    if any(result.is_quick for result in releases.values()):
        rows.append(["slow tests", *("off" if x.is_quick else "on" for x in releases.values())])
    others = [[name, result.outcome] for name, result in grid.items() if name not in releases]
    tables = [rows, [["environment", "with the shim"], *others]] if others else [rows]
    return "\n\n".join([LEGEND, *map(_table, tables)]) + "\n"


def load(path: Path) -> Grid:
    data = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {name: Result(**result) for name, result in data.items()}


def dump(grid: Grid, path: Path) -> None:
    """Write a line for each environment, so that a change shows in a diff as that line."""
    lines = [f" {json.dumps(name)}: {json.dumps(asdict(result))}" for name, result in grid.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
