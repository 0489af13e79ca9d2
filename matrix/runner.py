"""Run tox environments: install each, test it without and with the shim, and remove it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import source
from .grid import Result, read_junit


@dataclass(frozen=True)
class Plan:
    releases: Sequence[str]  # oldest first
    tests: Sequence[str] = ()  # pytest's arguments for another repository's tests
    requirements: Sequence[str] = ()
    keep: bool = False
    iree: Sequence[str] = ()  # requirements, in place of each environment's own


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.root = Path.cwd() if plan.tests else source.ROOT
        self.work = self.root / ".tox" / "matrix"
        self._files = self.work / "files"  # the programs that each release saves for the others
        self._saved = {release: threading.Event() for release in plan.releases if not plan.tests}
        shutil.rmtree(self._files, ignore_errors=True)
        self._files.mkdir(parents=True)
        self._first_has_run = threading.Event()
        (self.work / ".gitignore").write_text("*\n")
        for log in self.work.glob("*.log"):
            log.unlink()
        self._project = source.project(self.work)

    def log_of(self, environment: str) -> Path:
        return self.work / f"{environment}.log"

    def kept(self, release: str) -> Path:
        """Return the folder for the programs that a repository's tests export on a release."""
        folder = self._files / f"kept-{release}"
        folder.mkdir(exist_ok=True)
        return folder

    def save_newest_files(self) -> None:
        """Save the newest release's files first, so that the earlier ones can try them."""
        if self._saved:
            self._save_files(self.plan.releases[-1])

    def run(self, environment: str) -> Result:
        """Test an environment. A release's tests also run with the shim off, and may fail."""
        try:
            has_saved = environment not in self._saved or self._wait_for_files(environment)
            if not self._tox(environment, "run", "--notest"):
                return Result("not installed")
            tests = self.plan.tests
            stock = dict[str, str]()
            if environment in self.plan.releases:
                selection = "--continue-on-collection-errors", *(tests or _ROWS_OF_THE_GRID)
                _, stock = self._pytest(environment, "off", *selection)
            plugins = ["-p", "shim"] if tests else []
            if tests and len(self.plan.releases) > 1:
                plugins += ["-p", "shim._upgrades.keeping"]
                if environment != self.plan.releases[0]:
                    self._first_has_run.wait()
            passed, shim = self._pytest(environment, "on", *plugins, *tests)
            behaviours = {
                row: {"stock": stock.get(row, "fail"), "shim": shim.get(row, "fail")}
                for row in (stock | shim if tests else stock)
            }
            is_quick = os.environ.get("SHIM_TEST_SLOW", "1") != "1"
            return Result("passed" if passed and has_saved else "failed", behaviours, is_quick)
        finally:
            if environment == self.plan.releases[0]:
                self._first_has_run.set()
            folder = self.work / environment
            shutil.rmtree(folder / "cache" if self.plan.keep else folder, ignore_errors=True)

    def _wait_for_files(self, release: str) -> bool:
        """Save a release's files and wait for those it reads. Return whether it saved its own."""
        *others, newest = self.plan.releases
        if release != newest:
            self._save_files(release)
        for earlier in others[: self.plan.releases.index(release)]:
            self._saved[earlier].wait()
        self._saved[newest].wait()
        return (self._files / release).exists()

    def _save_files(self, release: str) -> None:
        draft = self.work / release / "files"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            save = "--", "python", "-m", "tests.files.programs", str(draft)
            if self._tox(release, "run", "--notest") and self._tox(release, "exec", *save):
                (draft / release).rename(self._files / release)
        finally:
            self._saved[release].set()

    def _pytest(self, environment: str, shim: str, *arguments: str) -> tuple[bool, dict[str, str]]:
        report = self.work / environment / f"shim-{shim}.xml"
        report.unlink(missing_ok=True)
        options = ["-q", "-p", "no:cacheprovider", f"--junit-xml={report}"]
        options += ["--tb=no"] if shim == "off" else ["--tb=short", "--show-capture=no"]
        command = "run", "--skip-pkg-install", "--", *options, *arguments
        passed = self._tox(environment, *command, shim=shim)
        return passed, read_junit(report, qualified=bool(self.plan.tests))

    def _tox(self, environment: str, verb: str, *arguments: str, shim: str = "on") -> bool:
        folder = self.work / environment
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "tox", verb, "-c", str(source.CONFIGURATION)]
        command += ["-e", environment, "--root", str(self.root), "--workdir", str(folder)]
        command += ["--override", f"tox.package_root={self._project}"]
        command += ["--skip-missing-interpreters=false", *arguments]
        variables = os.environ | self._variables(environment) | {"TORCH_EXPORT_SHIM": shim}
        with self.log_of(environment).open("a") as log:
            done = subprocess.run(command, env=variables, stdout=log, stderr=log, check=False)
        return done.returncode == 0

    def _variables(self, environment: str) -> dict[str, str]:
        folder = self.work / environment
        # Whichever torch and shim the user's project pins, these are the ones on trial.
        overrides = folder / "overrides.txt"
        torch = environment.rpartition("-")[2]
        pins = f"torch=={torch}", f"{source.NAME} @ {self._project.as_uri()}", *self.plan.iree
        overrides.write_text("\n".join(pins) + "\n")
        is_overridden = self.plan.requirements or self.plan.iree
        return {
            "PATH": os.pathsep.join([os.environ.get("PATH", ""), *_pyenv_folders()]),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
            "MATRIX_WITH": "\n".join(self.plan.requirements),
            "SHIM_TEST_FILES": str(self._files),
            **(self._where_to_keep(environment) if self.plan.tests else {}),
            # A shared cache would keep each release's 5 GB after its environment has gone.
            "UV_CACHE_DIR": str(folder / "cache"),
            "UV_PYTHON_INSTALL_DIR": str(self.work / "pythons"),
            **({"UV_OVERRIDE": overrides.as_uri()} if is_overridden else {}),
        }

    def _where_to_keep(self, release: str) -> dict[str, str]:
        first = self.kept(self.plan.releases[0])
        return {"SHIM_TEST_KEPT": str(self.kept(release)), "SHIM_TEST_KEPT_FIRST": str(first)}


_ROWS_OF_THE_GRID = ("-m", "mends or behaviour")


def _pyenv_folders() -> list[str]:
    """Pyenv hides the Pythons that are not selected, and uv would download them again."""
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return [str(folder) for folder in sorted(root.glob("versions/3.1*/bin"))]
