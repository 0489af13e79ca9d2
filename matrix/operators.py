"""Measure each operator and layer under the installed IREE: compile it, run it, compare it.

`alone` gives IREE each operator as it is, and writes what it finds into the shim's table. Run it
on each release of IREE that the table has. `lowered` then tries the other operators as the shim
rewrites them, `layers` torch's layers, and `operands` each operator with a size for each of its
numbers. Those three fail if a result is silently wrong.
"""

from __future__ import annotations

import argparse
import csv
import gc
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from unittest import mock

import torch
from iree.compiler import ir
from iree.turbine import aot

from shim._iree.lower import internals, measured, operators
from shim._iree.lower.measured import BUT, FAILS, RIGHT, UNTRIED, WRONG
from shim._iree.releases import SWEPT
from shim._patching.changes import iree_release

from . import operands, samples, trying
from .samples import Call, Case
from .trying import Outcome

RESULTS = Path(__file__).parent.parent / "docs" / "operators.json"
_SIZES = ("static", "dynamic")
_DYNAMIC_AXES = (9, 2, 1)  # how many are dynamic, in the first calls of an operator

Found = dict[str, list[Outcome]]


def alone(calls: Mapping[str, Sequence[Call]]) -> Iterator[tuple[str, list[Outcome]]]:
    """Try each operator with the rules that mend it, and without decomposing."""
    context = ir.Context()
    with mock.patch.object(operators, "goes_as_it_is"), mock.patch.object(operators, "judge"):
        for name, each in calls.items():
            is_known = context.is_registered_operation(f"torch.{name}".removesuffix(".default"))
            if is_known or each[0].function() in internals.RENAMED_BY_IREE:
                yield name, trying.outcomes(_cases(each, _SIZES), name)


def lowered(calls: Mapping[str, Sequence[Call]]) -> Iterator[tuple[str, list[Outcome]]]:
    for name, each in calls.items():
        found = [measured.table().get((name, sizes), measured.Measured()) for sizes in _SIZES]
        rewritten = [x for x, m in zip(_SIZES, found, strict=True) if set(m.outcomes) != {RIGHT}]
        if rewritten and name.startswith("aten."):
            yield name, trying.outcomes(_cases(each[:2], rewritten), name)


def with_sizes(calls: Mapping[str, Sequence[Call]]) -> Iterator[tuple[str, list[Outcome]]]:
    for name, each in calls.items():
        outcomes = operands.outcomes(each[:3]) if name.startswith("aten.") else []
        if outcomes:
            yield name, outcomes


def layers(names: Sequence[str]) -> Iterator[tuple[str, list[Outcome]]]:
    by_name: dict[str, list[Case]] = {}
    for name, case in samples.layers(2):
        if name in names or not names:
            by_name.setdefault(name, []).extend([case, samples.with_dynamic_axes(case)])
    for name, cases in by_name.items():
        yield name, trying.outcomes(cases)


def _cases(calls: Sequence[Call], sizes: Sequence[str]) -> list[Case]:
    cases = [case for call in calls for case in call.cases(0)] if "static" in sizes else []
    if "dynamic" not in sizes:
        return cases
    with_axes = [call for call in calls if next(call.cases(1)).dynamic_shapes]
    is_pointwise = torch.Tag.pointwise in calls[0].function().tags
    for call, count in zip(with_axes, _DYNAMIC_AXES[: 1 if is_pointwise else None], strict=False):
        cases += call.cases(count)
    return cases


def _cell(outcomes: Sequence[Outcome], sizes: str) -> str:
    own = [each for each in outcomes if each.sizes == sizes]
    verdict = next(
        (x for x in (WRONG, RIGHT, FAILS) if x in {each.verdict for each in own}), UNTRIED
    )
    failing = {each.use for each in own if each.verdict == FAILS and verdict == RIGHT}
    return BUT.join([verdict, *sorted(failing)])


def _write_table(found: Found, release: str) -> None:
    rows = {x["operator"]: x for x in csv.DictReader(measured.FILE.read_text().splitlines())}
    for name, outcomes in found.items():
        cells = {f"{sizes} {release}": _cell(outcomes, sizes) for sizes in _SIZES}
        if outcomes:
            rows[name] = rows.get(name, {"operator": name}) | cells
    columns = ["operator", *(f"{sizes} {each}" for sizes in _SIZES for each in SWEPT)]
    with measured.FILE.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[name] for name in sorted(rows))


def _write_results(found: Found, key: str) -> None:
    """Keep the names under each verdict, for `python -m matrix.pages`."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for sizes in _SIZES if not key.startswith("operands") else _SIZES[1:]:
        old = results.get(f"{key} {sizes}", {})
        verdicts = {name: verdict for verdict, names in old.items() for name in names.split()}
        verdicts |= {name: _cell(each, sizes).split(BUT)[0] for name, each in found.items()}
        results[f"{key} {sizes}"] = {
            verdict: " ".join(sorted(name for name in verdicts if verdicts[name] == verdict))
            for verdict in (RIGHT, FAILS, WRONG)
        }
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix.operators", description=__doc__)
    parser.add_argument("stage", choices=["alone", "lowered", "layers", "operands"])
    parser.add_argument("names", nargs="*", help="such as aten.add.Tensor or nn.GRU; default: all")
    options = parser.parse_args()
    release = ".".join(map(str, iree_release() or ()))
    if options.stage == "alone" and release not in SWEPT:
        parser.error(f"the table is for IREE {' and '.join(SWEPT)}, and this is {release}")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    aot.export(torch.nn.ReLU(), args=(torch.ones(2),))  # so that no fork has to import anything
    gc.freeze()  # nor copy all objects

    if options.stage == "layers":
        sweep = layers(options.names)
    else:
        calls = {
            x: each
            for x, each in samples.calls().items()
            if x in options.names or not options.names
        }
        sweep = {"alone": alone, "lowered": lowered, "operands": with_sizes}[options.stage](calls)
    found = {}
    for name, outcomes in sweep:
        found[name] = outcomes
        print(name, *(f"{sizes}: {_cell(outcomes, sizes)}." for sizes in _SIZES), flush=True)
        for each in outcomes:
            if each.detail:
                print("   ", *each, flush=True)
    if options.stage == "alone":
        _write_table(found, release)
        return 0
    _write_results(found, f"{options.stage} {release}")
    return int(any(x.verdict == WRONG for each in found.values() for x in each))


if __name__ == "__main__":
    sys.exit(main())
