"""Run one tox environment: install it, test it without and with the shim, and remove it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .grid import Result, read_junit

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".tox" / "matrix"


@dataclass(frozen=True)
class Plan:
    tests: tuple[str, ...] = ()  # pytest's arguments for another repository's tests
    requirements: tuple[str, ...] = ()
    keep: bool = False


def log_of(environment: str) -> Path:
    return WORK / f"{environment}.log"


def run(environment: str, plan: Plan, *, with_control: bool) -> Result:
    """With a control, the tests also run with the shim off, and may fail there."""
    folder = WORK / environment
    folder.mkdir(parents=True, exist_ok=True)
    log_of(environment).write_text("")
    try:
        if not _tox(environment, plan, "--notest"):
            return Result("not installed")
        stock: dict[str, str] = {}
        if with_control:
            selection = plan.tests or ("-m", "mends or behaviour")
            _, stock = _pytest(
                environment, plan, "off", "--continue-on-collection-errors", *selection
            )
        plugin = ("-p", "shim") if plan.tests else ()
        passed, shim = _pytest(environment, plan, "on", *plugin, *plan.tests)
        rows = stock | shim if plan.tests else stock
        behaviours = {
            row: {"stock": stock.get(row, "fail"), "shim": shim.get(row, "fail")} for row in rows
        }
        return Result("passed" if passed else "failed", behaviours)
    finally:
        shutil.rmtree(folder / "cache" if plan.keep else folder, ignore_errors=True)


def _pytest(
    environment: str, plan: Plan, shim: str, *arguments: str
) -> tuple[bool, dict[str, str]]:
    report = WORK / environment / f"shim-{shim}.xml"
    report.unlink(missing_ok=True)
    options = ("-q", "-p", "no:cacheprovider", f"--junit-xml={report}")
    quiet = ("--tb=no",) if shim == "off" else ("--tb=short", "--show-capture=no")
    passed = _tox(
        environment, plan, "--skip-pkg-install", "--", *options, *quiet, *arguments, shim=shim
    )
    return passed, read_junit(report, qualified=bool(plan.tests))


def _tox(environment: str, plan: Plan, *arguments: str, shim: str = "on") -> bool:
    folder = WORK / environment
    command = [sys.executable, "-m", "tox", "run", "-c", str(ROOT), "-e", environment]
    command += ["--workdir", str(folder), "--skip-missing-interpreters=false"]
    for requirement in plan.requirements:
        command += ["--override", f"testenv.deps+={requirement}"]
    if plan.tests:
        command += ["--override", f"testenv.change_dir={Path.cwd()}"]
    variables = os.environ | {
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), *_pyenv_folders()]),
        "TORCH_EXPORT_SHIM": shim,
        # A shared cache would keep each release's 5 GB after its environment has gone.
        "UV_CACHE_DIR": str(folder / "cache"),
    }
    variables.setdefault("OMP_NUM_THREADS", "1")
    with log_of(environment).open("a") as log:
        done = subprocess.run(
            [*command, *arguments], env=variables, stdout=log, stderr=subprocess.STDOUT, check=False
        )
    return done.returncode == 0


def _pyenv_folders() -> list[str]:
    """Pyenv hides the Pythons that are not selected, and uv would download them again."""
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return [str(folder) for folder in sorted(root.glob("versions/3.1*/bin"))]
