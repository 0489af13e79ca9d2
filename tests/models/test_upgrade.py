"""The walk in docs/repositories.md, run outside the checkout with the shim from its wheel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ..support import ROOT

STEP = re.compile(r"```sh\n([^`]*)```\n\n```text\n([^`]*)```")


def test_each_step_prints_what_the_manual_shows(tmp_path):
    folder = shutil.copytree(ROOT / "examples/repository", tmp_path / "toy models")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {name: each for name, each in os.environ.items() if not name.startswith("SHIM_")}
    options = {"cwd": folder, "env": variables | {"PATH": path}, "text": True}
    where = subprocess.check_output(["python", "-c", "import shim; print(shim)"], **options)
    assert "site-packages" in where
    steps = STEP.findall((ROOT / "docs/repositories.md").read_text("utf-8"))
    assert len(steps) == 2
    for command, shown in steps:
        printed = subprocess.check_output(["sh", "-ec", command], **options)
        for part in shown.split("...\n"):
            assert part in printed
