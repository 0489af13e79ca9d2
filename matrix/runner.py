"""Run tox environments: install each, test it without and with the shim, and remove it."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import source
from .grid import Grid, Result, read_junit
from .releases import torch_of


@dataclass(frozen=True)
class Plan:
    releases: Sequence[str]  # oldest first
    tests: Sequence[str] = ()  # pytest's arguments for another repository's tests
    requirements: Sequence[str] = ()
    keep: bool = False
    iree: Sequence[str] = ()  # requirements, in place of each environment's own
    environments: Sequence[str] = ()  # all that will run
    in_part: Sequence[str] = ()  # the releases that run only the tests which depend on a release


class Runner:
    def __init__(self, plan: Plan, earlier: Grid | None = None) -> None:
        """Prepare a run. Stock's outcomes are taken from an `earlier` one where they still hold."""
        self.plan = plan
        self._earlier = earlier or {}
        self._unfinished = list(plan.environments)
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
            digest = self._stock_digest(environment)
            stock = self._on_stock(environment, digest) if environment in self.plan.releases else {}
            plugins = ["-p", "shim"] if tests else []
            if tests and len(self.plan.releases) > 1:
                plugins += ["-p", "shim._upgrades.keeping"]
                if environment != self.plan.releases[0]:
                    self._first_has_run.wait()
            selection = _FOR_EACH_RELEASE if environment in self.plan.in_part else tests
            passed, shim = self._pytest(environment, "on", *plugins, *selection)
            behaviours = {
                row: {"stock": stock.get(row, "fail"), "shim": shim.get(row, "fail")}
                for row in (stock | shim if tests else stock)
            }
            is_quick = os.environ.get("SHIM_TEST_SLOW", "1") != "1"
            outcome = "passed" if passed and has_saved else "failed"
            # A failed run may have been cut short, so its outcomes are not used again.
            return Result(outcome, behaviours, is_quick, digest if outcome == "passed" else "")
        finally:
            if environment == self.plan.releases[0]:
                self._first_has_run.set()
            self._clean_up(environment)

    def _on_stock(self, release: str, digest: str) -> dict[str, str]:
        """Return each row's outcome without the shim."""
        earlier = self._earlier.get(release)
        if earlier and digest and earlier.stock_digest == digest:
            return {row: cell["stock"] for row, cell in earlier.behaviours.items()}
        selection = self.plan.tests or _ROWS_OF_THE_GRID
        return self._pytest(release, "off", "--continue-on-collection-errors", *selection)[1]

    def _stock_digest(self, environment: str) -> str:
        """Return a digest of our tests and of the releases. Another repository's tests get none."""
        if self.plan.tests or environment not in self.plan.releases:
            return ""
        files = [source.CONFIGURATION, *sorted((source.ROOT / "tests").rglob("*.py"))]
        choices = self.plan.releases, self.plan.requirements, os.environ.get("SHIM_TEST_SLOW", "1")
        contents = [str(choices).encode(), *(each.read_bytes() for each in files)]
        return hashlib.sha256(b"\0".join(contents)).hexdigest()[:16]

    def _clean_up(self, environment: str) -> None:
        """Remove an environment, and with the last one of its release the 5 GB of downloads."""
        if not self.plan.keep:
            shutil.rmtree(self.work / environment, ignore_errors=True)
        if environment in self._unfinished:
            self._unfinished.remove(environment)
        if torch_of(environment) not in map(torch_of, list(self._unfinished)):
            shutil.rmtree(self._downloads(environment), ignore_errors=True)

    def _downloads(self, environment: str) -> Path:
        return self.work / f"downloads-{torch_of(environment)}"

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
        torch = torch_of(environment)
        pins = f"torch=={torch}", f"{source.NAME} @ {self._project.as_uri()}", *self.plan.iree
        overrides.write_text("\n".join(pins) + "\n")
        is_overridden = self.plan.requirements or self.plan.iree
        return {
            "PATH": os.pathsep.join([os.environ.get("PATH", ""), *_pyenv_folders()]),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
            "MATRIX_WITH": "\n".join(self.plan.requirements),
            "SHIM_TEST_FILES": str(self._files),
            **(self._where_to_keep(environment) if self.plan.tests else {}),
            # One cache for all releases would grow to 40 GB, so only the user can ask for that.
            "UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR") or str(self._downloads(environment)),
            "UV_PYTHON_INSTALL_DIR": str(self.work / "pythons"),
            **({"UV_OVERRIDE": overrides.as_uri()} if is_overridden else {}),
        }

    def _where_to_keep(self, release: str) -> dict[str, str]:
        first = self.kept(self.plan.releases[0])
        return {"SHIM_TEST_KEPT": str(self.kept(release)), "SHIM_TEST_KEPT_FIRST": str(first)}


_ROWS_OF_THE_GRID = ("-m", "mends or behaviour")
_FOR_EACH_RELEASE = ("-m", "mends or behaviour or each_release")


def _pyenv_folders() -> list[str]:
    """Pyenv hides the Pythons that are not selected, and uv would download them again."""
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    return [str(folder) for folder in sorted(root.glob("versions/3.1*/bin"))]
