"""Code for a GPU compiles, and runs on Mesa's software device for Vulkan."""

import shlex
import subprocess
from pathlib import Path

import iree.compiler
import pytest
import torch
from iree import _runtime_libs
from iree.turbine import aot
from torch import nn
from torch.export import export
from torch.nn import functional

import shim
from shim.__main__ import main
from shim._iree.targets import Target

from ..support import IREE, assert_same, module, slow, t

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


def exported(model):
    return export(model, call(0, 4), dynamic_shapes=({1: "seq"}, {0: "seq"}, {0: "seq"}))


@pytest.mark.usefixtures("software_gpu")
def test_a_decoder_runs_from_python():
    model = decoder()
    run = shim.compile_iree(exported(model), target=SOFTWARE).main
    for args in call(0, 7), call(7, 1):
        assert_same(run(*args), model(*args), rtol=1e-4, atol=1e-4)
    with pytest.raises(shim.StructureError, match="at: holds 12"):
        run(*call(11, 2))


@pytest.mark.usefixtures("software_gpu")
def test_the_printed_line_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.export.save(exported(decoder()), "m.pt2")
    assert not main(["compile", "m.pt2", "-o", "m.vmfb", "--weights=m.irpa", "--target", SOFTWARE])
    printed = capsys.readouterr()
    assert "unchecked" not in printed.err
    tool, *words = shlex.split(printed.out.splitlines()[-1])
    tool = Path(_runtime_libs.__file__).with_name(tool)
    assert "1x4x20xf32" in subprocess.check_output([tool, *words], text=True)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", ["hip:gfx942", "cuda:sm_80", "vulkan:rdna3", "metal"])
def test_a_decoder_compiles_for_each_kind(target, dtype, request):
    if dtype is torch.bfloat16 and target.startswith(("vulkan", "metal")):
        request.applymarker(pytest.mark.xfail(reason="IREE 3.14 cannot cast to it in SPIR-V"))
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
    flags = ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942", "--compile-to=stream"]
    stream = iree.compiler.compile_str(str(aot.export(program).mlir_module), extra_args=flags)
    assert stream.count(b"stream.resource.load") == 1
