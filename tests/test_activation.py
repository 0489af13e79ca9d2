"""How the shim is switched on, each time in a fresh process."""

import shutil

import pytest

from .support import IREE, RELEASE, ROOT, output_of, python

EXPORT = """
class Model(torch.nn.Module):
    def forward(self, xs):
        return xs[0] + 1
program = export(Model(), ([torch.ones(4)],), dynamic_shapes={"xs": {-1: "n"}}, strict=False)
print(len(program.range_constraints), program.module()((torch.ones(5),)).shape[0])
"""
IS_ACTIVE = "import sys; print('shim' in sys.modules and sys.modules['shim'].status().active)"


def test_import_loads_neither_torch_nor_the_tools():
    code = """
        import sys, shim
        shim.status(), shim.StructureError
        print([name for name in sys.modules if name.startswith(("torch", "iree", "shim._verify"))])
    """
    assert output_of(code) == "[]\n"


def test_before_torch_silently_and_without_turbine():
    hide_turbine = "import sys; sys.modules['iree'] = None"
    code = f"{hide_turbine}\nimport shim, torch\nfrom torch.export import export{EXPORT}"
    result = python("-W", "ignore", "-c", code)
    assert (result.stdout, result.stderr) == ("1 5\n", "")


@pytest.mark.skipif(
    RELEASE < (2, 7) and IREE >= (3, 12),
    reason="up to torch 2.6, turbine cannot be imported first with IREE 3.12 or later",
)
def test_after_torch_and_turbine_for_names_bound_earlier():
    code = f"""
import torch, torch.export._trace
from iree.turbine.aot import export as to_mlir
from torch.export import export
import shim
{EXPORT}
print("__device_1" in str(to_mlir(program, arg_device={{"xs": 1}}).mlir_module))
"""
    assert output_of(code) == "1 5\nTrue\n"


def test_two_vendored_copies(tmp_path):
    for owner in ("one", "two"):
        shutil.copytree(ROOT / "shim", tmp_path / owner / "shim")
    code = f"""
import sys, torch
from torch.export import _trace, export
stock = _trace._export
from one import shim as first
from two import shim as second
{EXPORT}
first.uninstall()
{EXPORT}
second.uninstall()
print(_trace._export is stock, "shim" in sys.modules)
"""
    assert output_of(code, cwd=tmp_path) == "1 5\n1 5\nTrue False\n"


def test_the_variable_leaves_the_import_inactive():
    code = "import shim; print(shim.status().active); shim.install(); print(shim.status().active)"
    assert output_of(code, TORCH_EXPORT_SHIM="off") == "False\nTrue\n"


def test_installing_alone_activates_nothing():
    assert output_of(IS_ACTIVE) == "False\n"


def test_status_command():
    result = python("-m", "shim", "status")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("shim is active\n")
    assert "layer specs\nspec-structure        applied" in result.stdout
    assert "waiting" not in result.stdout


@pytest.mark.parametrize("how", [["tool/script.py"], ["-m", "tool.script"]])
def test_run_command(tmp_path, how):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "neighbour.py").touch()
    neighbour = "import tool.neighbour" if "-m" in how else "import neighbour"
    script = f"{IS_ACTIVE}; {neighbour}; print(__name__, sys.argv[1:]); sys.exit(3)"
    (tmp_path / "tool" / "script.py").write_text(script)
    result = python("-m", "shim", "run", *how, "--help", "--", "-m", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (3, "True\n__main__ ['--help', '--', '-m']\n")


@pytest.mark.parametrize("arguments", [[], ["missing.py"], ["-m"]])
def test_run_command_without_anything_to_run(arguments):
    result = python("-m", "shim", "run", *arguments)
    assert result.returncode == 2
    assert "usage: python -m shim" in result.stderr


def test_pytest_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text(f"def test_it():\n    {IS_ACTIVE}")
    result = python("-m", "pytest", "-p", "shim", "-qs", cwd=tmp_path)
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "True")
