"""Run the tests on real torch releases, and draw the grid of results."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import differences, grid, source
from .releases import RELEASES, UNSUPPORTED, choose, iree_requirements
from .runner import Plan, Runner


def main(argv: list[str], command: str = "python -m matrix") -> int:
    options = _parse(argv, command)
    chosen = options.releases or RELEASES
    releases = [each.torch for each in chosen]
    is_whole_matrix = not (options.tests or options.releases)
    has_models = is_whole_matrix or (options.models and not options.tests)
    # The environments of one release follow each other, since they share its downloads.
    environments = [
        name for x in chosen for name in (x.torch, *(x.model_environments if has_models else ()))
    ]
    environments += [UNSUPPORTED] if is_whole_matrix else []
    in_part = [each.torch for each in chosen if is_whole_matrix and not each.runs_all_tests]
    plan = Plan(
        releases,
        options.tests,
        options.requirements,
        options.keep,
        options.iree,
        environments,
        in_part,
    )
    runner = Runner(plan, {} if options.tests or options.iree else _recorded())
    seconds = []

    def run(environment: str) -> grid.Result:
        place = f"[{environments.index(environment) + 1}/{len(environments)}] {environment}"
        print(f"{place} ...\n", end="", flush=True)  # one write, so that jobs do not mix
        start = time.monotonic()
        result = runner.run(environment)
        log = runner.log_of(environment)
        lines = log.read_text(errors="replace").splitlines()
        if result.outcome == "passed":
            detail = [line for line in lines if " passed" in line][-1:]
        else:
            detail = [*lines[-25:], f"All of it is in {log}"]
        seconds.append(took := time.monotonic() - start)
        summary = f"{place} {result.outcome} in {took:.0f} s"
        print(summary, *detail, sep="\n    ", flush=True)
        return result

    with ThreadPoolExecutor(options.jobs) as pool:
        pool.submit(runner.save_newest_files)
        results = dict(zip(environments, pool.map(run, environments), strict=True))

    first, *later = releases
    changed = {each: differences.read(runner.kept(each)) for each in later if plan.tests}
    report = grid.as_markdown(results) + (
        f"\n{differences.as_text(first, changed)}\n" * bool(changed)
    )
    print(f"\n{report}")
    differences.add_to_summary(report)
    json = options.json or runner.work / "grid.json"
    grid.dump(results, json)
    print(f"As JSON: {json}")
    print(f"The environments took {sum(seconds) / 60:.0f} minutes in all")
    if not (plan.tests or plan.iree):
        from . import pages  # only a clone has it

        pages.record(results)
    passed = sum(result.outcome == "passed" for result in results.values())
    print(f"{passed} passed, {len(results) - passed} failed")
    noticed = sum(each.is_noticeable for found in changed.values() for each in found)
    if noticed:
        print(f"A caller could notice {noticed} of the differences")
    return int(passed < len(results) or (noticed > 0 and not options.allow_differences))


def _recorded() -> grid.Grid:
    """Return the results of the last run, which a clone keeps in its manual."""
    return grid.load(source.ROOT / "docs" / "grid.json")


def _parse(argv: list[str], command: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=command, description=__doc__)
    parser.add_argument("--releases", metavar="2.5,2.16", help="default: all, and the real models")
    parser.add_argument("--iree", metavar="3.14", help="default: one for each release of torch")
    parser.add_argument(
        "--models", action="store_true", help="with --releases: their real models too"
    )
    parser.add_argument(
        "--with",
        dest="requirements",
        metavar="REQUIREMENT",
        action="append",
        default=[],
        help="install this too: a requirement or a project's folder; may be repeated",
    )
    parser.add_argument(
        "--keep", action="store_true", help="keep the environments, up to 8 GB each"
    )
    parser.add_argument(
        "--allow-differences",
        action="store_true",
        help="only show what a caller could notice in your programs, and do not fail for it",
    )
    parser.add_argument("--jobs", type=int, default=1, help="environments at a time (default: 1)")
    parser.add_argument(
        "--json", type=Path, help="where the grid goes (default: .tox/matrix/grid.json)"
    )
    parser.add_argument(
        "tests", nargs="*", metavar="PATH", help="after --: another repository's tests"
    )
    options = parser.parse_args(argv)
    try:
        options.releases = None if options.releases is None else choose(options.releases)
        options.iree = [] if options.iree is None else iree_requirements(options.iree)
    except ValueError as error:
        parser.error(str(error))
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if not (options.tests or source.IS_CLONE):
        parser.error("give your tests after --, as in: --with . -- tests")
    if options.tests and not Path(options.tests[0].partition("::")[0]).exists():
        parser.error(f"no such path: {options.tests[0]}")
    if importlib.util.find_spec("tox") is None:
        parser.error(f"it needs tox: install {source.NAME} with the extra `matrix`")
    options.requirements = [_as_requirement(each) for each in options.requirements]
    return options


def _as_requirement(text: str) -> str:
    """Return a path becomes a URL, which may hold spaces and means the same from any folder."""
    path, bracket, extras = text.partition("[")
    is_path = path.startswith((".", "/")) and Path(path).exists()
    return Path(path).resolve().as_uri() + bracket + extras if is_path else text


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
