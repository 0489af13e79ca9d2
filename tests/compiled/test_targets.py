"""A target names the machine, and alone decides how the code is tuned."""

import platform

import pytest
import torch
from iree.turbine import aot
from torch import nn
from torch.export import export
from torch.nn.functional import scaled_dot_product_attention as attend

import shim
from shim._iree import targets
from shim._iree.run.compiler import CompileError, Compiler
from shim._iree.tune.tuning import Tuning

from ..support import IREE, assert_same, module, only_on, slow, t

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="any release, on x86-64")
fuses_masks = pytest.mark.skipif(IREE < (3, 9), reason="IREE before 3.9: masks are spelt out")
tiles = pytest.mark.skipif(IREE < (3, 14), reason="IREE before 3.14: its tiling can be wrong")


def relu():
    return export(nn.ReLU(), (t(3),))


@pytest.mark.parametrize(
    ("target", "flag", "message"),
    [
        ("hip", "", "needs its GPU, as in hip:gfx942"),
        ("tpu:v5", "", "there is no target 'tpu:v5'"),
        ("no-such-cpu", "", "does not know this target"),
        ("host", "--iree-llvmcpu-target-cpu=generic", "contradicts the target host"),
        ("cuda:sm_80", "--iree-cuda-target=sm_90", "contradicts"),
        ("cuda:sm_80", "--iree-hal-target-device=hip", "contradicts"),
        ("vulkan:rdna3", "--iree-llvmcpu-target-cpu=host", "contradicts"),
        (None, "--iree-rocm-target=gfx942", "names only half of a target"),
        (None, "--iree-hal-target-backends=cuda", "names only half of a target"),
    ],
)
def test_what_names_no_one_machine_is_refused(target, flag, message):
    with pytest.raises(shim.StructureError, match=message):
        shim.compile_iree(relu(), target=target, flags=flag.split())


def masked():
    def forward(self, q, k, mask):
        return self.out(attend(self.query(q), k, k, mask))

    model = module(forward)
    model.query, model.out = nn.Linear(16, 16), nn.Linear(16, 16)
    shapes = {2: "seq"}, {2: "total"}, {2: "seq", 3: "total"}
    args = t(1, 2, 3, 16), t(1, 2, 5, 16), t(1, 1, 3, 5) > 0
    return model.requires_grad_(False), args, shapes


@fuses_masks
@only_on("2.5", because="attention as IREE takes it")
@pytest.mark.parametrize(
    "target",
    ["hip:gfx942", *(pytest.param(x, marks=slow) for x in ("cuda:sm_80", "vulkan:rdna3", "metal"))],
)
def test_code_for_a_gpu_is_unchecked_and_its_module_is_checked_here(target, caplog):
    built = shim.compile_iree(export(nn.Linear(4, 4), (t(2, 4),)), target=target)
    assert target.partition(":")[0].encode() in built.binary
    assert "unchecked: it is for" in caplog.text
    assert "The same module is right on this machine's CPU" in caplog.text
    with pytest.raises(RuntimeError, match="cannot call main"):
        built.main(t(2, 4))
    model, args, shapes = masked()
    mlir = aot.export(export(model, args, dynamic_shapes=shapes)).mlir_module
    tuned = str(Tuning.of(targets.Target.named(target)).applied_to(mlir))
    assert ("attention" in tuned) == target.startswith(("hip", "cuda"))


@on_x86
def test_a_processor_that_lacks_the_instructions_runs_nothing(monkeypatch):
    monkeypatch.setattr(targets, "features_here", lambda: {"avx": True, "avx2": False})
    built = shim.compile_iree(relu(), target="x86-64-v3", check=False)
    with pytest.raises(RuntimeError, match="this processor lacks avx2, of x86-64-v3"):
        built.main(t(3))


@tiles
def test_a_masked_decoder_gets_the_tuned_code(caplog):
    model, args, shapes = masked()
    built = shim.compile_iree(aot.export(export(model, args, dynamic_shapes=shapes)))
    assert b"mmt4d" in built.binary
    assert b"attention" not in built.binary.replace(b"scaled_dot_product_attention", b"")
    assert "tuned" not in caplog.text


@only_on("2.5", because="releases whose eager attention gives 0 for a row that sees no key")
@pytest.mark.parametrize("is_tuned", [True, False], ids=["tuned", "fused"])
def test_masks_that_hide_a_whole_row(is_tuned, monkeypatch):
    def forward(self, q, bools, floats):
        return attend(q, q, q, bools), attend(q, q, q, floats)

    monkeypatch.setattr(targets, "HOST", targets.HOST._replace(is_tuned=is_tuned))
    bools, floats = t(40, 40) > 0, t(1, 1, 40, 40)
    bools[0], bools[1, :35] = False, False
    floats[..., 0, :], floats[..., 1, :35] = -torch.inf, -torch.inf
    floats[..., 2, :], floats[..., 3, :35] = (torch.finfo().min,) * 2
    model, args = module(forward), (t(1, 2, 40, 16), bools, floats)
    run = shim.compile_iree(export(model, args), check=False).main
    assert_same(run(*args), model(*args), rtol=1e-4, atol=1e-4)


@tiles
@pytest.mark.parametrize("target", ["host", pytest.param("x86-64-v3", marks=[slow, on_x86])])
@pytest.mark.parametrize("shapes", [None, {0: "n", 2: "h", 3: "w"}], ids=["static", "dynamic"])
def test_convolutions_as_products(target, shapes, caplog):
    model = nn.Sequential(
        nn.Conv2d(3, 20, (3, 2), stride=2, padding=(1, 0)),
        nn.Conv2d(20, 4, 1, stride=(2, 1), bias=False),
        nn.Conv2d(4, 4, 3, padding=1, groups=2),
        nn.Conv2d(4, 1, 2, padding=2, dilation=2),
        nn.Flatten(2),
        nn.Conv1d(1, 3, 3, stride=3),
    ).requires_grad_(False)
    program = export(model, (t(1, 3, 12, 10),), dynamic_shapes=shapes)
    tuned = Tuning.of(targets.Target.named(target)).applied_to(aot.export(program).mlir_module)
    assert str(tuned).count("torch.aten.conv") == 1
    x = t(3, 3, 17, 39) if shapes else t(1, 3, 12, 10)
    assert_same(shim.compile_iree(program, target=target).main(x), model(x), rtol=1e-4, atol=1e-4)
    assert "tuned" not in caplog.text


@tiles
@pytest.mark.parametrize("shapes", [None, {0: "batch", 2: "tokens"}], ids=["static", "dynamic"])
def test_a_batch_is_projected_as_one_matrix(shapes, caplog):
    model = nn.Sequential(nn.Linear(24, 20), nn.ReLU(), nn.Linear(20, 1, bias=False))
    program = export(model, (t(1, 3, 5, 24),), dynamic_shapes=shapes)
    built = shim.compile_iree(program, check=False)
    assert b"mmt4d" in built.binary
    assert b"batch_mmt4d" not in built.binary
    for batch, tokens in [(1, 1), (4, 17)] if shapes else [(1, 5)]:
        x = t(batch, 3, tokens, 24)
        assert_same(built.main(x), model(x), rtol=1e-4, atol=1e-4)
    assert "tuned" not in caplog.text


@tiles
def test_a_fallback_to_slower_code_is_said_each_time(monkeypatch, caplog, tmp_path):
    def fail_if_tuned(self, target):
        if target.is_tuned:
            raise CompileError(["cannot tile"])
        return original(self, target)

    original = Compiler.compile
    monkeypatch.setattr(Compiler, "compile", fail_if_tuned)
    for _ in range(2):
        shim.compile_iree(relu(), cache=tmp_path)
    assert [caplog.text.count(x) for x in ("cannot tile", "may be several times slower")] == [1, 2]


@pytest.mark.mends("padded-products", fails="not close")
@pytest.mark.parametrize("product", [torch.mm, lambda x, y: torch.bmm(x[None], y[None])])
def test_a_product_with_one_row_keeps_its_dynamic_length(product):
    model = module(lambda self, x, keys: product(x, keys.mT).softmax(-1) @ keys)
    program = export(model, (t(1, 8), t(5, 8)), dynamic_shapes={"keys": {0: "past"}})
    run = shim.compile_iree(program, check=False).main
    for past in 3, 17:
        args = t(1, 8), t(past, 8)
        assert_same(run(*args), model(*args), rtol=1e-4, atol=1e-4)


def test_a_product_with_a_slice_of_a_convolution():
    def forward(self, x):
        convolved = torch.nn.functional.conv1d(x.mT, self.kernel, padding=2, groups=8)
        return x.mT @ convolved[:, :1].mT

    model, x = module(forward, kernel=t(8, 1, 3)), t(1, 8)
    run = shim.compile_iree(export(model, (x,)), check=False).main
    assert_same(run(x), model(x), rtol=1e-4, atol=1e-4)
