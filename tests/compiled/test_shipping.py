"""Compiled code that leaves Python: its own checks, several programs, files and the cache."""

import contextlib
import platform
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from iree import _runtime_libs, runtime
from iree.turbine import aot
from torch import nn
from torch.export import Dim, export

import shim
from shim.__main__ import main
from shim._iree.run.compiler import Compiler
from shim._iree.run.entry import as_array
from shim._iree.run.machine import Invocation, Machine, Setup

from ..support import IREE, RELEASE, ROOT, assert_same, module, reloaded, slow, t

pytestmark = pytest.mark.filterwarnings("error::shim.CompileWarning")


def quickly(program, **options):
    return shim.compile_iree(program, **{"target": "generic", "check": False} | options)


def run_bare(binary, *args):
    return Machine(Setup(binary, 1, 1, {})).run(Invocation("main", list(map(as_array, args))))


@pytest.mark.mends("compiled-sizes", fails="DID NOT RAISE")
def test_the_binary_refuses_what_python_refuses():
    def forward(self, a, b):
        return b.add_(a) * 2 if a.shape[0] <= 32 and a.shape[0] % 2 else a

    bounded, rows = module(forward), {0: 'the "rows" %s'}
    program = export(bounded, (t(5), t(5)), dynamic_shapes=(rows, rows), strict=False)
    binary = quickly(program).binary
    assert [run_bare(binary, t(n), t(n))[0].shape for n in (1, 9)] == [[1], [9]]
    refusals = {
        (33, 33): "<= 32 at",
        (9, 3): "b: axis 0 ('the \"rows\" %s') must be",
        (8, 8): "% 2",
    }
    for sizes, message in refusals.items():
        with pytest.raises(RuntimeError, match=re.escape(message)):
            run_bare(binary, *map(t, sizes))
    stripped = quickly(program, flags=["--iree-opt-strip-assertions"]).binary
    assert run_bare(stripped, t(33), t(33))[0].shape == [33]


def test_a_static_program_has_no_check():
    model = module(lambda self, x: x * 2 if x.shape[0] * 0.3 < 2.5 else x)
    assert "check_ok" not in str(aot.export(export(model, (t(5),))).mlir_module)


def counter():
    torch.manual_seed(0)
    write = module(
        lambda self, x: self.total.add_(self.linear(x).sum(0)) * 1, total=torch.zeros(40)
    )
    read = module(lambda self, x: self.tied(x + self.total), total=write.total)
    write.linear = read.linear = read.tied = nn.Linear(40, 40).requires_grad_(False)
    return {"write": write, "read": read}


def saved_counter(folder):
    for name, model in counter().items():
        shapes = {0: Dim("rows", max=64)}
        torch.export.save(export(model, (t(3, 40),), dynamic_shapes=shapes), folder / f"{name}.pt2")
    return {name: folder / f"{name}.pt2" for name in counter()}


def test_files_share_their_weights_and_state(tmp_path):
    both, models, x = quickly(saved_counter(tmp_path)), counter(), t(5, 40)
    for name in "write", "write", "read":
        assert_same(getattr(both, name)(x), models[name](x), rtol=1e-4, atol=1e-4)
    assert len(both.binary) < 2 * models["read"].linear.weight.nbytes + 60_000


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("one", "other"), "weight: has different values in one and in other"),
        (("one", "binary"), "'binary': cannot name an entry point"),
    ],
)
def test_programs_that_cannot_be_one_module(names, message):
    with pytest.raises(shim.StructureError, match=message):
        shim.compile_iree({name: export(nn.Linear(4, 4), (t(2, 4),)) for name in names})


def test_the_manual_leads_from_files_to_iree_run_module(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "iree.md").read_text("utf-8")
    block = re.search(r"```sh\n(python -m shim compile .*?)```", page, re.DOTALL)[1]
    compile, run = map(shlex.split, block.replace("\\\n", "").splitlines())
    monkeypatch.chdir(tmp_path)
    saved_counter(tmp_path)
    assert main(compile[3:]) == 0
    printed = [shlex.split(x) for x in capsys.readouterr().out.splitlines() if x.startswith(run[0])]
    assert len(printed) == 2
    tool = Path(_runtime_libs.__file__).with_name(run[0])
    for command in run, *printed:
        assert b"x40xf32" in subprocess.check_output([tool, *command[1:]]).replace(
            b"\n40x", b"x40x"
        )
    refused = subprocess.run([tool, *run[1:-1], "--input=65x40xf32=0"], capture_output=True)
    assert b"axis 0 ('rows') must be at most 64" in refused.stderr
    assert b"__shim_get_state" in Path("model.vmfb").read_bytes()  # it is the code that was checked
    stored = [name for name, _ in aot.ParameterArchive("model.irpa").items()]
    assert sorted(each.rpartition(".")[2] for each in stored) == ["bias", "total", "weight"]


def test_a_target_that_cannot_run_here_is_said_to_be_unchecked(caplog):
    other = "aarch64" if platform.machine() in ("x86_64", "AMD64") else "x86_64"
    flags = [f"--iree-llvmcpu-target-triple={other}-linux-gnu"]
    compiled = shim.compile_iree(export(nn.ReLU(), (torch.arange(3),)), flags=flags)
    assert compiled.binary
    assert "unchecked: this machine cannot run the target. The same module is right" in caplog.text
    with pytest.raises(RuntimeError, match="cannot call main"):
        compiled.main(torch.arange(3))


def test_the_cache_knows_the_weights_and_mends_itself(tmp_path, monkeypatch):
    def compiles(model):
        seen.clear()
        assert_same(quickly(export(model, (x,)), cache=tmp_path).main(x), model(x).detach())
        return bool(seen)

    model, x, seen, original = nn.Linear(8, 8), t(2, 8), [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *args: seen.append(1) or original(*args))
    assert [compiles(model), compiles(model)] == [True, False]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"IREE", b"EERI"))
    assert [compiles(model), compiles(model), compiles(nn.Linear(8, 8))] == [True, False, True]


def test_an_index_out_of_range_is_refused():
    def forward(self, ids, at):
        return nn.functional.embedding(ids[:, 1:].long(), self.table), self.table[at]

    ids, at = torch.tensor([[99, 1, 49]]).int(), torch.tensor([-50, 49])
    run = quickly(export(module(forward, table=t(50, 8)), (ids, at))).main
    assert run(ids, at)[0].shape == (1, 2, 8)
    with pytest.raises(shim.StructureError, match="ids: holds 50, and must be an index from 0 to"):
        run(ids + 1, at)
    with pytest.raises(shim.StructureError, match="at: holds -51"):
        run(ids, at - 1)


def test_threads_lose_no_update():
    model = module(lambda self, x: self.total.add_(x) * 1, total=torch.zeros(2))
    run = quickly(export(model, (t(2),))).main
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [torch.ones(2)] * 1000))
    assert run(torch.zeros(2)).tolist() == [1000, 1000]


def test_the_first_archive_wins_may_be_a_splat_and_may_be_saved_over(tmp_path, monkeypatch):
    aot.externalize_module_parameters(model := nn.Linear(64, 64, bias=False))
    index, x, first, second = runtime.ParameterIndex(), t(2, 64), "ones.irpa", "own.irpa"
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("random.py").write_text("raise SystemExit(3)")
    index.add_splat("weight", torch.ones(1).numpy().tobytes(), model.weight.nbytes)
    index.create_archive_file(first)
    aot.save_module_parameters(second, model)
    program = export(model, (x,))
    splat = quickly(program, parameters=[first, second], check=True).main
    own = quickly(program, parameters=second).main
    Path(second).write_bytes(b"")
    assert_same((splat(x), own(x)), (x @ torch.ones(64, 64), model(x)), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(IREE < (3, 9), reason="IREE before 3.9: its runtime has no float8")
def test_a_float8_input():
    x = torch.tensor([1.5, -2.0]).to(torch.float8_e4m3fn)
    program = export(module(lambda self, x: x[1:].clone()), (x,))
    if RELEASE >= (2, 7):  # earlier files cannot hold float8
        program = reloaded(program)
    run = quickly(program).main
    assert run(x).float().tolist() == [-2]


@slow
def test_sigterm_leaves_no_compiler_and_no_draft(tmp_path):
    layers = nn.Sequential(*(nn.Linear(size, size + 1) for size in range(8, 72)))
    torch.export.save(export(layers, (t(3, 8),)), tmp_path / "m.pt2")
    words = ["compile", tmp_path / "m.pt2", "-o", tmp_path / "m.vmfb"]
    words += ["--weights", tmp_path / "m.irpa"]
    command = subprocess.Popen([sys.executable, "-m", "shim", *words], cwd=ROOT)
    children = Path(f"/proc/{command.pid}/task/{command.pid}/children")
    compilers = []
    while not compilers and command.poll() is None:
        time.sleep(0.05)
        with contextlib.suppress(OSError):  # a child may end while it is looked at
            lines = [Path("/proc", each, "cmdline") for each in children.read_text().split()]
            compilers = [each for each in lines if b"model.mlirbc" in each.read_bytes()]
    command.terminate()
    assert command.wait() == 128 + signal.SIGTERM
    assert not compilers[0].exists()
    assert [each.name for each in tmp_path.iterdir()] == ["m.pt2"]
