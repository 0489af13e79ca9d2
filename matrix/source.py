"""Where tox finds its configuration and the shim's source: in a clone, or in an installed wheel."""

from __future__ import annotations

import shutil
from importlib import metadata
from pathlib import Path

_HERE = Path(__file__).resolve().parent

IS_CLONE = not (_HERE / "tox.ini").exists()
ROOT = _HERE.parent  # of the clone, or else the installed package
CONFIGURATION = (ROOT if IS_CLONE else _HERE) / "tox.ini"
NAME = "torch-export-shim"

_PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}"
version = "{version}"
dependencies = {dependencies}

[tool.hatch.build]
packages = ["shim"]
ignore-vcs = true
"""


def project(work: Path) -> Path:
    """Return a folder that pip can install. For a wheel, that is a copy of its package."""
    if IS_CLONE:
        return ROOT
    folder = work / "source"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT, folder / "shim", ignore=shutil.ignore_patterns("__pycache__"))
    needed = [each for each in metadata.requires(NAME) or () if "extra ==" not in each]
    text = _PROJECT.format(name=NAME, version=metadata.version(NAME), dependencies=needed)
    (folder / "pyproject.toml").write_text(text)
    return folder
