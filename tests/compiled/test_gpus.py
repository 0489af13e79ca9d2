"""Code for a GPU compiles, and runs on Mesa's software device for Vulkan."""

import shlex
import subprocess
from pathlib import Path

import iree.compiler
import pytest
import torch
import torch.distributed as dist
from iree import _runtime_libs
from iree.turbine import aot
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.export import export
from torch.nn import functional

import shim
from shim.__main__ import main
from shim._iree.targets import Target

from ..parallel.ranks import on_each_rank
from ..support import IREE, assert_same, module, only_on, slow, t

pytestmark = pytest.mark.skipif(IREE < (3, 14), reason="IREE before 3.14 is not tried on GPUs")
SOFTWARE = "vulkan:llvmpipe"


@pytest.fixture
def software_gpu():
    if Target.named(SOFTWARE).why_not_here():
        pytest.skip("on every release: it needs Debian's mesa-vulkan-drivers and libvulkan1")


def decoder(dtype=torch.float32):
    def forward(self, ids, mask, at):
        x = self.embed(ids).unflatten(-1, (2, 8)).transpose(1, 2)
        keys = self.cache.index_copy_(2, at, x)
        attended = functional.scaled_dot_product_attention(x, keys, keys, mask)
        return self.head(attended.transpose(1, 2).flatten(2)), mask.logical_not()

    model = module(forward, cache=torch.zeros(1, 2, 12, 8))
    model.embed, model.head = nn.Embedding(20, 16), nn.Linear(16, 20)
    return model.to(dtype).requires_grad_(False)


def call(start, count):
    at = torch.arange(start, start + count)
    return at[None] + 3, torch.arange(12) <= at[:, None], at


def run_printed_line(printed):
    tool, *words = shlex.split(printed.splitlines()[-1])
    tool = Path(_runtime_libs.__file__).with_name(tool)
    return subprocess.check_output([tool, *words], text=True)


def exported(model):
    return export(model, call(0, 4), dynamic_shapes=({1: "seq"}, {0: "seq"}, {0: "seq"}))


@pytest.mark.usefixtures("software_gpu")
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-4), pytest.param(torch.bfloat16, 3e-2, marks=slow)]
)
def test_a_decoder_runs_from_python(dtype, error):
    model = decoder(dtype)
    run = shim.compile_iree(exported(model), target=SOFTWARE).main
    for args in call(0, 7), call(7, 1):
        assert_same(run(*args), model(*args), rtol=error, atol=error)
    with pytest.raises(shim.StructureError, match="at: holds 12"):
        run(*call(11, 2))


@pytest.mark.usefixtures("software_gpu")
def test_the_printed_line_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(exported(decoder()), "m.pt2")
    assert not main(["compile", "m.pt2", "-o", "m.vmfb", "--weights=m.irpa", "--target", SOFTWARE])
    printed = capsys.readouterr()
    assert "unchecked" not in printed.err
    assert "1x4x20xf32" in run_printed_line(printed.out)


def test_the_printed_line_takes_each_dtype(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = "bool uint8 int8 int32 float16 bfloat16 float64 complex64"
    inputs = [torch.ones(2, dtype=getattr(torch, each)) for each in names.split()]
    torch.export.save(export(module(lambda _, xs: [x.flip(0) for x in xs]), (inputs,)), "m.pt2")
    assert not main(["compile", "m.pt2", "-o", "m.vmfb", "--target=generic", "--no-check"])
    assert "result[7]" in run_printed_line(capsys.readouterr().out)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", ["hip:gfx942", "cuda:sm_80", "vulkan:rdna3", "metal"])
def test_a_decoder_compiles_for_each_kind(target, dtype):
    assert shim.compile_iree(exported(decoder(dtype)), target=target, check=False).binary


@pytest.mark.parametrize(
    ("target", "words"), [("vulkan", "needs its GPU"), ("cuda:sm_999", "It knows .*cuda:sm_80")]
)
def test_a_gpu_has_to_be_one_that_iree_knows(target, words):
    with pytest.raises(shim.StructureError, match=words):
        shim.compile_iree(export(nn.ReLU(), (t(3),)), target=target)


def test_an_arm_cpu_brings_its_triple():
    binary = shim.compile_iree(export(nn.ReLU(), (t(3),)), target="neoverse-n1", check=False).binary
    assert b"arm_64" in binary


def test_a_call_reads_the_outcome_of_all_checks_at_once():
    def forward(self, x, at):
        for step in range(6):
            x = x + x[at + step]
        return x

    program = export(module(forward), (t(9, 4), torch.tensor([1])))
    assert reads_in(program, devices=1) == 1


@only_on("2.9", because="releases that link")
def test_a_linked_call_reads_each_device_once():
    def forward(self, x, at):
        for step in range(6):
            x = funcol.all_reduce(x[(at + step) * self.factor], "sum", dist.group.WORLD)
        return x

    def one(rank):
        model = module(forward, factor=torch.tensor(rank + 1))
        return export(model, (t(9, 4), torch.arange(9)), strict=False)

    assert reads_in(shim.link(on_each_rank(one)), devices=2) == 2


def reads_in(program, devices):
    flags = [f"--iree-hal-target-device=hip[{at}]" for at in range(devices)]
    flags += ["--iree-rocm-target=gfx942", "--compile-to=stream", "--iree-opt-const-eval=false"]
    stream = iree.compiler.compile_str(str(aot.export(program).mlir_module), extra_args=flags)
    return stream.count(b"stream.resource.load")
