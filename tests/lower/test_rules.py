"""The gate on operators, and the rules that real layers need, each compared with eager."""

import pytest
import torch
from iree.turbine import aot
from torch import nn
from torch.export import export
from torch.nn import functional

import shim
from shim._iree.lower import measured, registry

from ..support import assert_same, module, only_on, slow, t

pytestmark = pytest.mark.filterwarnings("error::shim.CompileWarning")
WRONG_OR_FAILS = "not close|not equal|values for attribute|IREE cannot compile"
IMAGE = {0: "batch", 2: "h", 3: "w"}


def compiled(model, example, shapes=None):
    program = export(model, example, dynamic_shapes=shapes, strict=False)
    return shim.compile_iree(program, target="generic", check=False).main


def assert_right(model, example, other=None, shapes=None):
    model = model.eval() if isinstance(model, nn.Module) else module(model)
    args = other or example
    assert_same(compiled(model, example, shapes)(*args), model(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.mends("dynamic-reshapes", fails=WRONG_OR_FAILS)
def test_any_regrouping_of_dynamic_axes():
    def forward(self, x):
        rows = x.shape[0] * x.shape[1]
        return x.reshape(rows, 16) + 1, x.reshape(-1, 4) + 1, x.view(x.shape[1], -1, 2) + 1

    assert_right(forward, (t(3, 5, 2, 8),), (t(4, 7, 2, 8),), {0: "a", 1: "b"})


@slow
@only_on("2.6", because="tracers that can solve the guards of this padding")
def test_windows_of_a_padded_image_and_a_split_at_a_dynamic_size():
    def forward(self, x):
        x = functional.pad(x, (0, 4 - x.shape[2] % 4))
        windows = x.view(x.shape[0], 3, x.shape[2] // 4, 4).transpose(1, 2).reshape(-1, 12)
        first, second = torch.cat([x, -x]).split(x.shape[0])
        return windows.unsqueeze(1) - windows.unsqueeze(2), first - second

    assert_right(forward, (t(2, 3, 9),), (t(3, 3, 14),), {0: "batch", 2: "width"})


@pytest.mark.mends("strided-gathers", fails="not close")
def test_gathers_from_a_slice():
    def forward(self, x, at):
        table = x.unbind(1)[1]
        return x[:, 0].index_select(0, at), x[..., 8:][-at], functional.embedding(at, table)

    assert_right(forward, (t(40, 2, 64), torch.tensor([31, 5])))


@pytest.mark.mends("negative-maxima", fails="not close")
def test_the_largest_of_negative_numbers():
    def forward(self, x):
        return (x[:, :, :1] + x[0]).amax(1), (x[:, :, :1] + x[1]).max(), x.long().amax(1)

    assert_right(forward, (t(3, 5, 4),), (t(4, 7, 4) - 9,), {0: "batch", 1: "seq"})


def test_an_instance_norm_with_statistics_decomposes():
    model = nn.InstanceNorm2d(3, affine=True, track_running_stats=True)
    model(t(4, 3, 5, 5) * 3 + 2)
    x = t(2, 3, 5, 5)
    assert_same(export(model.eval(), (x,)).run_decompositions().module()(x), model(x))


def test_an_encoder_layer_from_one_row_takes_any_batch_and_does_not_warn_at_one():
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    run = compiled(model, (t(1, 5, 16),), {0: "batch", 1: "seq"})
    for x in t(4, 9, 16), t(1, 3, 16):
        assert_same(run(x), model(x), rtol=1e-4, atol=1e-4)


def test_upsampling_by_a_factor_before_a_convolution():
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(3, 4, 3, padding=1))
    assert_right(model, (t(2, 3, 4, 6),), (t(3, 3, 7, 5),), IMAGE)


@slow
@only_on("2.9", because="releases that leave `interpolate` whole")
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_upsampling_by_any_factor(mode):
    def forward(self, x):
        corners = {"align_corners": True} if mode.startswith("bi") else {}
        first = functional.interpolate(x, scale_factor=(1.5, 0.7), mode=mode)
        return first, functional.interpolate(x, scale_factor=3, mode=mode, **corners)

    assert_right(forward, (t(2, 3, 4, 6),), (t(3, 3, 7, 9),), IMAGE)


@only_on("2.5", because="releases that leave `interpolate` whole")
@pytest.mark.parametrize("mode", ["bilinear", pytest.param("nearest", marks=slow)])
def test_upsampling_at_sizes_where_eager_ignores_the_factor(mode):
    def forward(self, x):
        return functional.interpolate(x, scale_factor=(1.125, 2.125), mode=mode)

    assert_right(forward, (t(2, 3, 7, 7),))
    run = compiled(module(forward), (t(2, 3, 20, 12),), IMAGE)
    for x in t(2, 3, 7, 7), t(2, 3, 7, 57), t(2, 3, 7, 58), t(2, 3, 20, 12):
        assert_same(run(x), forward(None, x), rtol=1e-4, atol=1e-4)
    assert_right(forward, (t(2, 4, 7, 70).contiguous(memory_format=torch.channels_last),))


def test_operators_that_iree_gets_wrong_or_lacks():
    def forward(self, x, pixels):
        padded = functional.pad(x, (1, 2, 3, 0), mode="reflect")
        return functional.softshrink(x), self.norm(x), padded, torch.cat([pixels, x[0, 0, 0]])

    model, pixels = module(forward), torch.tensor([200, 3], dtype=torch.uint8)
    model.norm = nn.InstanceNorm2d(3, affine=True, track_running_stats=True)
    model.norm(t(4, 3, 5, 5) * 3 + 2)
    assert_right(model, (t(2, 3, 6, 7), pixels), (t(3, 3, 9, 5), pixels), (IMAGE, None))


@slow
@only_on("2.5", because="hints that let an axis turn out static")
def test_an_axis_that_turns_out_static_and_pooling_to_any_size():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveMaxPool2d((3, 4)), nn.GroupNorm(1, 3))
    shapes = dict.fromkeys(range(4), torch.export.Dim.AUTO)
    assert_right(model, (t(2, 3, 5, 6),), (t(3, 3, 10, 7),), shapes)


@slow
def test_an_lstm_with_frozen_weights():
    model = module(lambda self, x: self.lstm(x)[0])
    model.lstm = nn.LSTM(3, 4).requires_grad_(False)
    assert_right(model, (t(5, 2, 3),))


@slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    model = nn.EmbeddingBag(20, 4, mode=mode, padding_idx=3)
    example = torch.randint(20, (6,)), torch.tensor([0, 2])
    other = torch.tensor([1, 3, 1, 7, 3, 19, 4]), torch.tensor([0, 0, 4, 5])
    assert_right(model, example, other, ({0: "n"}, {0: "bags"}))


@slow
def test_a_bag_with_a_padding_index_from_the_end():
    def forward(self, ids, table):
        options = False, 0, False, None, False
        return torch.embedding_bag(table, ids, torch.tensor([0, 2]), *options, -1)[0]

    assert_right(forward, (torch.tensor([4, 1, 4, 2]), t(5, 3)))


@slow
@only_on("2.9", because="releases that leave `stft` whole")
def test_a_spectrogram():
    def forward(self, x):
        frames = torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True)
        return frames.abs() ** 2, torch.view_as_real(torch.fft.rfft(x[:, :12]))

    assert_right(forward, (t(2, 64),), (t(3, 50),), {0: "batch", 1: "samples"})


@slow
def test_sampling_follows_the_weights():
    def forward(self, p):
        return p.multinomial(1), p.multinomial(2), p[0].multinomial(2000, replacement=True)

    weights = torch.tensor([0.0, 3.0, 1.0]).repeat(2000, 1)
    one, two, many = compiled(module(forward), (weights,))(weights)
    assert (two.sum(1) == 3).all()
    for drawn in one.flatten(), two[:, 0], many:
        assert_same(drawn.bincount() / 2000, torch.tensor([0, 0.75, 0.25]), rtol=0, atol=0.05)


def test_a_write_to_the_start_of_a_cache():
    def prefill(self, x, keys, values):
        keys[:, : x.shape[1]] = x
        before = values.sum()
        values[:, 1] = x[:, 0]
        return before

    ours = t(2, 6, 4), t(2, 16, 4), t(2, 16, 4)
    example, theirs = (tuple(each.clone() for each in ours) for _ in range(2))
    actual, expected = compiled(module(prefill), example)(*ours), prefill(None, *theirs)
    assert_same((actual, ours), (expected, theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.mends("iree-branches", fails="cond")
def test_both_branches_of_cond():
    model = module(lambda self, x: torch.cond(x.sum() > 0, lambda y: y.log(), lambda y: -y, (x,)))
    run = shim.compile_iree(export(model, (torch.ones(3),)), target="generic", check=False).main
    for x in torch.ones(3) * 2, -torch.ones(3):
        assert_same(run(x), model(x))


@only_on("2.6", because="loops that every route exports")
def test_a_loop_is_refused_with_its_line():
    from torch._higher_order_ops.while_loop import while_loop

    model = module(lambda self, x: while_loop(lambda y: y.sum() < 9, lambda y: (y + 1,), (x,))[0])
    with pytest.raises(RuntimeError, match=r"cannot take while_loop, at .*test_rules.py:\d+"):
        aot.export(export(model, (t(3),)))


@pytest.mark.mends("wrong-operators", fails="DID NOT RAISE")
def test_what_the_sweep_found_decides(monkeypatch):
    def mlir(*outcomes):
        for name in "aten.erf.default", "aten.silu.default":
            monkeypatch.setitem(measured.table(), (name, "static"), measured.Measured(outcomes))
        return str(aot.export(program).mlir_module)

    program = export(nn.SiLU(), (t(3),))
    assert "silu" in mlir("right", "right")
    assert "silu" not in mlir("right", "fails")
    program = export(module(lambda self, x: x.erf()), (t(3),))
    with pytest.raises(RuntimeError, match=r"computes aten.erf.default, at .*:\d+ wrongly"):
        mlir("wrong", "wrong")
    with pytest.raises(shim.CompileWarning, match="not been measured right"):
        mlir("", "")


def test_no_rule_has_lost_all_its_operators():
    assert all(each.overloads != frozenset() for each in registry.RULES)


def test_numbers_that_iree_alone_gets_wrong():
    def forward(self, pixels, halves, heads, seen):
        y = heads * 2
        y[-1] = 1.0
        attended = functional.scaled_dot_product_attention(heads, heads, heads, seen, scale=1.0)
        return pixels / 255, halves.sum(1).float() / 1024, y, attended, seen.amax(0)

    pixels, halves = torch.tensor([3, 206], dtype=torch.uint8), torch.ones(2, 1024).bfloat16()
    assert_right(forward, (pixels, halves, t(2, 4, 5, 8), torch.ones(5, 5).bool().triu()))


@pytest.mark.mends("fused-scans", fails="not equal|cannot compile")
def test_a_running_count_of_a_dynamic_mask():
    model = module(lambda self, x: (x > 0).flatten().long().cumsum(0))
    program = export(model, (t(2, 3),), dynamic_shapes=[["rows", "columns"]], strict=False)
    run = shim.compile_iree(program, target="generic", check=False).main
    for x in t(2, 3).abs(), t(1, 1).abs(), t(7, 5):
        assert_same(run(x), model(x))
