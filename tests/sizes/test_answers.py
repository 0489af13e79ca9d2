"""An answer about a size is required, unless it is known to be safe."""

import contextlib

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import shim
from shim._calls.export.probe import probe
from shim._patches import patcher

from ..support import BOTH_MODES, ROUTES, assert_same, module, only_on, t

pytestmark = pytest.mark.each_release

TORCHS_GUARDS = "DID NOT RAISE|Guard failed|Expected input"


def on_columns(forward, strict, example=6, **buffers):
    model = module(forward, **buffers)
    return model, export(model, (t(3, example),), dynamic_shapes=({1: Dim.AUTO},), strict=strict)


def assert_required(forward, strict, takes, refuses):
    model, program = on_columns(forward, strict)
    for make in ROUTES.values():
        run = make(program)
        assert_same(run(x := t(3, takes)), model(x))
        with contextlib.suppress(shim.StructureError):
            assert_same(run(x := t(3, refuses)), model(x))


def write_through_a_view(self, x):
    y = x.clone()
    y[:, :4].contiguous().add_(1)
    return y


def eighth_or_first(self, x):
    try:
        return x[:, 7]
    except IndexError:
        return x[:, 0]


@pytest.mark.behaviour
def test_a_slice_that_torch_left_out(strict):
    assert_required(lambda self, x: x[:, :8].sum(1), strict, 7, 12)


def test_a_question_about_layout(strict):
    assert_required(lambda self, x: x * 2 if x[:, :4].is_contiguous() else x * 3, strict, 9, 4)


def test_a_view_or_a_copy_that_is_written_to(strict):
    assert_required(write_through_a_view, strict, 9, 4)


def test_a_view_that_is_written_to_and_is_a_copy_at_odd_sizes(strict):
    def forward(self, x):
        y = x.clone()
        y[:, : x.shape[1] // 2 * 2].contiguous().add_(1)
        return y

    assert_required(forward, strict, 8, 7)


@pytest.mark.parametrize(
    "use",
    [lambda flat: flat, lambda flat: flat[1:], lambda flat: flat * 2],
    ids=["itself", "view", "product"],
)
def test_a_view_or_a_copy_that_is_used_after_its_source_is_written(use, strict):
    def forward(self, x):
        whole = x.clone()
        flat = whole[:, :4].reshape(-1)
        whole.add_(1)
        return use(flat)

    assert_required(forward, strict, 9, 4)


@pytest.mark.parametrize("heads", [1, 2])
def test_a_buffer_that_each_layer_fills_takes_its_full_length(heads):
    def forward(self, x):
        keys = x.new_zeros(3, 8, heads, 2)
        for _ in range(3):
            part = keys[:, : x.shape[1]]
            part[...] = x[:, :, None, None]
            x = part.unsqueeze(3).expand(-1, -1, -1, 2, -1).flatten(2, 3).sum((2, 3))
        return x

    model, program = on_columns(forward, strict=False)
    assert_same(program.run_decompositions({}).module()(x := t(3, 8)), model(x))


@only_on("2.7", because="tracers that keep a weight of a wrapper subclass")
def test_a_weight_of_a_wrapper_subclass_gives_stocks_graph():
    from torch.testing._internal.two_tensor import TwoTensor

    model = module(lambda self, x: nn.functional.linear(x.t(), self.weight).a)
    model.weight = nn.Parameter(TwoTensor(t(2, 3), t(2, 3)))

    def code():
        return export(model, (t(3, 6),), dynamic_shapes=({1: Dim.AUTO},), strict=False).graph

    with shim.disabled():
        stock = str(code())
    assert str(code()) == stock


def test_a_decomposed_operator(strict):
    assert_required(lambda self, x: x.tensor_split(4, 1)[-1] * 2, strict, 6, 13)


@only_on("2.9", because="tracers that survive a caught IndexError")
def test_a_caught_error():
    model, program = on_columns(eighth_or_first, strict=False)
    with pytest.raises(shim.StructureError, match="is 9"):
        program.module()(t(3, 9))
    assert_same(program.module()(x := t(3, 5)), model(x))


def test_a_branch_inside_cond(strict):
    def forward(self, x):
        return torch.cond(
            x.sum() > -1e9, lambda y: y * 2 if y.shape[1] % 2 else y * 3, lambda y: y * 1, (x,)
        )

    model, program = on_columns(forward, strict)
    assert_same(program.module()(x := t(3, 8)), model(x))
    with pytest.raises(shim.StructureError, match="is 7"):
        program.module()(t(3, 7))


def test_under_inference_mode():
    with torch.inference_mode():
        model, program = on_columns(write_through_a_view, strict=False)
    with contextlib.suppress(shim.StructureError):
        assert_same(program.module()(x := t(3, 4)), model(x))
    assert_same(program.module()(x := t(3, 9)), model(x))


def assert_a_branch_is_refused_in_our_words():
    _, program = on_columns(lambda self, x: x * 2 if x.shape[1] % 2 else x * 3, strict=False)
    with pytest.raises(shim.StructureError, match="was traced for"):
        program.module()(t(3, 7))


@pytest.mark.mends("size-answers", fails=TORCHS_GUARDS)
def test_the_contract_needs_to_see_answers():
    assert_a_branch_is_refused_in_our_words()


@pytest.mark.mends("operator-answers", fails=TORCHS_GUARDS)
def test_what_an_operator_asked_is_forgiven():
    assert_a_branch_is_refused_in_our_words()
    for strict in BOTH_MODES:
        model, program = on_columns(lambda self, x: nn.functional.max_pool2d(x[None], 2), strict)
        assert_same(program.module()(x := t(3, 7)), model(x))


@pytest.mark.mends("layout-answers", fails=TORCHS_GUARDS)
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * self.table[:, : x.shape[1]].contiguous(),
        lambda self, x: x + self.table[:, : x.shape[1]],
        lambda self, x: x * self.table[:, : x.shape[1]].reshape(-1).sum(),
    ],
    ids=["contiguous", "pointwise", "reshape"],
)
def test_what_only_chose_a_view_or_a_copy_is_forgiven(forward):
    assert_a_branch_is_refused_in_our_words()
    for strict in BOTH_MODES:
        model, program = on_columns(forward, strict, table=t(3, 24))
        assert_same(program.module()(x := t(3, 24)), model(x))


@pytest.mark.mends("tracer-answers", fails=TORCHS_GUARDS)
def test_what_the_tracer_asked_for_its_records_is_forgiven():
    assert_a_branch_is_refused_in_our_words()
    for strict in BOTH_MODES:
        model, program = on_columns(lambda self, x: x[:, 1:] * 2, strict)
        assert_same(program.module()(x := t(3, 2)), model(x))


def test_an_encoder_takes_one_token(strict):
    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    program = export(model, (t(3, 5, 16),), dynamic_shapes={0: "batch", 1: "seq"}, strict=strict)
    assert_same(program.module()(x := t(1, 1, 16)), model(x))


@only_on("2.8", because="backed_size_oblivious")
def test_a_size_oblivious_program_is_not_silently_wrong_on_its_example():
    model = module(lambda self, x, y: x[:, None].squeeze(0) * 2 + y.sum())
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        with contextlib.suppress(shim.StructureError):
            args = t(1), t(3)
            run = export(model, args, dynamic_shapes={0: Dim.DYNAMIC}, strict=False).module()
            assert_same(run(*args), model(*args))
        args = t(4), t(3)
        run = export(model, args, dynamic_shapes={0: Dim.DYNAMIC}, strict=False).module()
        assert_same(run(*args), model(*args))


def test_the_probe_passes_on_a_tested_release():
    assert probe() is None


@only_on("2.9", because="torch's own guards in `module()`")
def test_torchs_guards_stay_on_if_the_probe_fails(monkeypatch, caplog):
    _, program = on_columns(
        lambda self, x: x * self.table[:, : x.shape[1]].contiguous(), False, table=t(3, 24)
    )
    program.module()(t(3, 24))
    monkeypatch.setattr("shim._calls.export.probe.probe", lambda: 1 / 0)
    monkeypatch.setattr(patcher, "_unprobed", {"size-contract"})
    monkeypatch.setattr(patcher, "failures", {})
    patcher.run_probes()
    (warning,) = [each.message for each in caplog.records if each.name == "shim"]
    assert warning.endswith("torch's own guards stay on")
    assert "torch's own guards stay on" in shim.status().notes
    with pytest.raises(AssertionError, match=r"^Guard failed"):
        program.module()(t(3, 24))
