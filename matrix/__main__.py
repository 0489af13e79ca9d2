"""Run the tests on real torch releases, and draw the grid of results."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import grid, pages, runner
from .releases import RELEASES, UNSUPPORTED, choose


def main(argv: list[str]) -> int:
    options = _parse(argv)
    plan = runner.Plan(tuple(options.tests), tuple(options.requirements), options.keep)
    releases = [release.torch for release in options.releases or RELEASES]
    environments = list(releases)
    if not plan.tests and (options.models or not options.releases):
        environments += [
            n for each in options.releases or RELEASES for n in each.model_environments
        ]
        environments += [] if options.releases else [UNSUPPORTED]

    def run(environment: str) -> grid.Result:
        place = f"[{environments.index(environment) + 1}/{len(environments)}] {environment}"
        print(f"{place} ...\n", end="", flush=True)  # one write, so that jobs do not mix
        start = time.monotonic()
        result = runner.run(environment, plan, with_control=environment in releases)
        log = runner.log_of(environment)
        lines = log.read_text(errors="replace").splitlines()
        if result.outcome == "passed":
            detail = [line for line in lines if " passed" in line][-1:]
        else:
            detail = [*lines[-25:], f"All of it is in {log}"]
        summary = f"{place} {result.outcome} in {time.monotonic() - start:.0f} s"
        print(summary, *detail, sep="\n    ", flush=True)
        return result

    with ThreadPoolExecutor(options.jobs) as pool:
        results = dict(zip(environments, pool.map(run, environments), strict=True))

    print(f"\n{grid.as_markdown(results)}")
    grid.dump(results, options.json)
    print(f"As JSON: {options.json}")
    if not plan.tests:
        pages.record(results)
    passed = sum(result.outcome == "passed" for result in results.values())
    print(f"{passed} passed, {len(results) - passed} failed")
    return int(passed < len(results))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m matrix", description=__doc__)
    parser.add_argument("--releases", metavar="2.5,2.16", help="default: all, and the real models")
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
    parser.add_argument("--jobs", type=int, default=1, help="environments at a time (default: 1)")
    parser.add_argument(
        "--json", type=Path, default=runner.WORK / "grid.json", help="where the grid goes"
    )
    parser.add_argument(
        "tests", nargs="*", metavar="PATH", help="after --: another repository's tests"
    )
    options = parser.parse_args(argv)
    try:
        options.releases = None if options.releases is None else choose(options.releases)
    except ValueError as error:
        parser.error(str(error))
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if options.tests and not Path(options.tests[0].partition("::")[0]).exists():
        parser.error(f"no such path: {options.tests[0]}")
    if importlib.util.find_spec("tox") is None:
        parser.error("it needs tox: pip install tox tox-uv")
    options.requirements = [
        str(Path(each).resolve()) if each.startswith(".") else each for each in options.requirements
    ]
    return options


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
