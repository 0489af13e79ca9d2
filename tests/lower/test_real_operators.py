"""What real models do comes out of IREE as in eager. Each mend is for some releases of IREE."""

import contextlib
import copy
import functools
import textwrap

import pytest
import torch
from iree.turbine import (
    aot,
    ops,
)
from torch import nn
from torch.export import export
from torch.nn import functional

import shim
from shim._iree.tune.tuning import Tuning

from ..support import IREE, RELEASE, assert_same, module, only_on, output_of, python, slow, t

WRONG = "not close|not equal"
FAILS = "IREE cannot compile|Verification failed"
attend = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    """Compile what lowering gives, as a user's own `iree-compile` does."""
    monkeypatch.setattr(Tuning, "applied_to", lambda self, mlir: mlir)


def assert_right(model, *args, shapes=None, tolerance=1e-4, route=export):
    """Over two calls, with what they write to their inputs."""
    model = model if isinstance(model, nn.Module) else module(model)
    eager, ours, theirs = copy.deepcopy((model, args, copy.deepcopy(args)))
    program = route(model, copy.deepcopy(args), dynamic_shapes=shapes, strict=False)
    run = shim.compile_iree(program, target="generic", check=False).main
    for _ in range(2):
        assert_same((run(*ours), ours), (eager(*theirs), theirs), rtol=tolerance, atol=tolerance)


def by_turbine(model, args, dynamic_shapes, strict):
    return aot.export(model, args=args, dynamic_shapes=dynamic_shapes)


def heads():
    return t(2, 4, 5, 8), t(2, 4, 5, 8), t(2, 4, 5, 8)


def left_padded():
    return torch.ones(5, 5, dtype=torch.bool).tril() & (torch.arange(5) > 0)


def with_masks(self, q, k, v, padded):
    seen = padded if RELEASE >= (2, 5) else ~padded  # before, eager gives NaN too
    return [
        attend(q, k, v, seen),
        attend(q, k, v, seen[-1].expand(2, 1, 1, 5), scale=0.3),
        attend(q, k, v, torch.where(seen, 0.5, -torch.inf)[None]),
        attend(q, k, v, torch.where(padded, 0.0, torch.finfo().min)[None, None]),
        attend(q[0, 0, :3], k[0, 0], v[0, 0], is_causal=True),
    ]


@pytest.mark.mends("attention-masks", fails=f"{WRONG}|{FAILS}")
def test_attention_with_any_mask():
    assert_right(with_masks, *heads(), left_padded())


def test_attention_that_turbine_has_decomposed():
    assert_right(with_masks, *heads(), left_padded(), route=by_turbine)


@only_on("2.5", because="releases whose attention IREE imports whole")
@pytest.mark.mends("attention-scale", fails=f"{WRONG}|{FAILS}")
def test_attention_with_any_scale():
    def forward(self, q, k, v):
        return attend(q, k, v, scale=1.0), attend(q, k, v, scale=0.1, is_causal=True)

    assert_right(forward, *heads(), shapes={0: "batch", 2: "seq"})


@only_on("2.5", because="releases whose attention IREE imports whole")
def test_spelling_out_attention_costs_no_size():
    def forward(self, q, k):
        return attend(q, k.expand_as(q), k.expand_as(q), scale=0.1, is_causal=True)

    program = export(module(forward), (t(1, 2, 5, 8), t(1, 1, 5, 8)), dynamic_shapes={2: "seq"})
    run = shim.compile_iree(program, target="generic", check=False).main
    args = t(1, 2, 1, 8), t(1, 1, 1, 8)
    assert_same(run(*args), forward(None, *args), rtol=1e-4, atol=1e-4)


@only_on("2.5", because="grouped queries")
@pytest.mark.mends("attention-heads", fails=FAILS)
def test_attention_with_grouped_queries():
    def forward(self, q, k, v):
        return attend(q, k[:, :2], v[:, :2], enable_gqa=True), attend(q, k[:, :1], v[:, :1])

    assert_right(forward, *heads())


def test_operands_that_broadcast_or_lack_a_batch():
    def forward(self, q, k, v):
        dots = torch.einsum("...ij,...ij->...i", q, k[0, 0, :1])
        return attend(q, k[0, 0], v[0, 0]), attend(q[:, :1], k, v), dots, q @ k[0, 0, 0]

    assert_right(forward, *heads(), shapes={0: "batch", 2: "seq"})


@only_on("2.5", because="releases whose attention IREE imports whole")
def test_attention_that_iree_gets_right_stays_fused():
    program = export(module(lambda self, q, k, v: attend(q, k, v, is_causal=True)), heads())
    assert "scaled_dot_product_attention" in str(aot.export(program).mlir_module)


@pytest.mark.mends("dynamic-softmax", fails=FAILS)
def test_a_softmax_over_a_dynamic_axis():
    assert_right(lambda self, x: x.softmax(-1), t(2, 4, 5, 8), shapes={0: "b", 2: "q", 3: "k"})


@pytest.mark.mends("unsigned-bytes", fails=f"{WRONG}|{FAILS}")
def test_bytes_are_unsigned():
    def forward(self, x):
        return x / 255, x.sum(), x > 100, x >> 1, x.max(1), x * 2, (x * 0.9).to(torch.uint8), x.t()

    assert_right(forward, torch.tensor([[3, 206], [255, 128]], dtype=torch.uint8))


def test_false_is_sorted_before_true():
    assert_right(lambda self, x: x.sort().values, torch.tensor([[True, False, True, False]]))


def long_rows():
    return (torch.rand(2, 4096) + 0.5).bfloat16()


@pytest.mark.mends("half-reductions", fails=f"{WRONG}|{FAILS}")
def test_reductions_accumulate_in_float32():
    def forward(self, x):
        return x.sum(1), x.mean(1), x[0].cumsum(0), x.norm(dim=1), functional.layer_norm(x, (4096,))

    assert_right(forward, long_rows(), tolerance=0.03)


@pytest.mark.mends("half-products", fails=WRONG)
def test_products_accumulate_in_float32():
    assert_right(
        lambda self, x: (functional.linear(x[None], x), x @ x[0]), long_rows(), tolerance=0.03
    )


@pytest.mark.mends("weight-norm", fails=FAILS)
def test_weight_norm():
    norm = nn.utils.parametrizations.weight_norm
    assert_right(nn.Sequential(*(norm(nn.Conv1d(4, 4, 3), dim=at) for at in (2, 0))), t(1, 4, 9))


def test_one_number_in_a_list_stands_for_all_axes():
    def forward(self, x):
        return functional.max_pool2d(x, (2,), (), (1,)), functional.avg_pool2d(x, (2,), (2,))

    assert_right(forward, t(2, 3, 8, 6), shapes={2: "height", 3: "width"})


def assigns_the_last_row(self, x, row):
    y = x * 2
    y[-1] = row
    return y


def test_a_write_to_the_end_of_a_dynamic_axis():
    def forward(self, x):
        y = x * 2
        y[:, -1] = x[:, 0]
        return y, x.exp().select_scatter(x[:, 0], 1, 1 - x.shape[1])

    assert_right(forward, t(3, 5, 8), shapes={0: "batch", 1: "seq"})


@pytest.mark.mends("negative-indices", fails=WRONG)
def test_a_write_at_a_negative_index():
    # This comes first, since without the patch the next one crashes the process.
    assert_right(assigns_the_last_row, t(300, 4), t(4))
    args, shapes = (t(9, 4), torch.tensor([-1, 0, -3]), t(3, 4)), ({0: "n"}, None, None)
    assert_right(lambda self, x, at, rows: x.index_put((at,), rows), *args, shapes=shapes)


@only_on("2.6", because="releases that keep the three sizes apart")
@pytest.mark.parametrize("index", [torch.tensor([0, 2]), torch.tensor([True, False, True])])
def test_values_that_would_broadcast_in_a_write_are_refused(index):
    if IREE <= (3, 5) and index.dtype != torch.bool:
        pytest.skip("up to IREE 3.5 this write does not compile")
    model = module(lambda self, x, at, row: x.index_put((at,), row))
    auto = torch.export.Dim.AUTO
    program = export(model, (t(3, 4), index, t(4)), dynamic_shapes=({1: auto}, None, {0: auto}))
    run = shim.compile_iree(program, target="generic", check=False).main
    assert_same(run(x := t(3, 6), index, row := t(6)), model(x, index, row))
    with pytest.raises(shim.StructureError, match="row: axis 0 is 1"):
        run(x, index, t(1))


def overwrites(self, x, y, square, rows, new):
    before = x.clone()
    x.copy_(y)
    y.copy_(before)
    square.copy_(square.t() + 1)
    x.copy_(new)
    rows[1:] = rows[:-1] + 1
    return before, square.clone(), rows.sum(1)


@pytest.mark.mends("copied-inputs", fails=f"{WRONG}|{FAILS}")
def test_a_write_does_not_overtake_a_read():
    assert_right(overwrites, t(3, 4), t(3, 4), t(300, 300), t(300, 40), t(3, 4), tolerance=1e-3)


def test_a_cache_that_is_written_beside_its_length_and_returned():
    def forward(self, cache, length, new):
        places = length + torch.arange(2)
        length.add_(2)
        return cache.index_copy_(0, places, new), length

    assert_right(forward, t(9, 4), torch.tensor(1), t(2, 4))


def test_an_update_of_a_cache_stays_in_place():
    model = module(lambda self, cache, at, new: cache.index_put_((at,), new).sum())
    program = export(model, (t(9, 4), torch.tensor([1]), t(1, 4)))
    lines = str(aot.export(program).mlir_module).splitlines()
    assert not [line for line in lines if "barrier" in line and "9x4" in line]


@pytest.mark.mends("shared-indices", fails=WRONG)
def test_two_sorts_of_one_length():
    def forward(self, x, y):
        places = x.argsort().argsort()
        return places, *x.topk(2), *y.topk(2, largest=False), *y.sort(descending=True)

    assert_right(forward, torch.randperm(15).view(3, 5), torch.randperm(15).view(3, 5))
    assert_right(forward, torch.randn(3, 5), torch.randn(3, 5))


@pytest.mark.mends("lost-transfers", fails="silently wrong")
def test_gathered_shards_are_right_or_refused():
    def forward(self, x, y):
        x, y, move = x.sin(), y.cos(), ops.iree.transfer_to_logical_device
        return torch.cat([x, move("0", y)], 1) * 2, torch.cat([move("1", x), y], 1) * 2

    model, args = module(forward), (t(3, 40), t(3, 40))
    try:
        output = aot.export(model, args=args, arg_device={"x": 0, "y": 1})
    except shim.StructureError as refusal:
        if IREE == (3, 2) and "Use IREE 3.3" in str(refusal):
            return
        raise
    results = shim.compile_iree(output, target="generic", check=False).main(*args)
    assert torch.allclose(torch.cat(results), torch.cat(model(*args)), atol=1e-4), "silently wrong"


@pytest.mark.mends("masks-across-devices", fails="DID NOT RAISE|Regex")
def test_a_mask_across_devices_is_refused_up_to_iree_3_8():
    def forward(self, x, mask):
        moved = ops.iree.transfer_to_logical_device("1", x)
        return functional.scaled_dot_product_attention(moved, moved, moved, mask)

    refusal = pytest.raises(RuntimeError, match=r"patch 'masks-across-devices'")
    with refusal if IREE < (3, 9) else contextlib.nullcontext():
        assert aot.export(module(forward), args=(t(1, 2, 4, 8), t(4, 4) > 0)).mlir_module


@only_on("2.6", because="releases that are tried with IREE 3.9 or later")
def test_rows_shift_from_a_copy_across_devices():
    def forward(self, x, y):
        old = x.clone()
        x[:-1] = old[1:]
        x[-1] = ops.iree.transfer_to_logical_device("0", y)
        return old

    ours, y = t(5, 40), t(40)
    theirs = ours.clone()
    output = aot.export(module(forward), args=(ours.clone(), y), arg_device={"x": 0, "y": 1})
    run = shim.compile_iree(output, target="generic", check=False).main
    assert_same((run(ours, y), ours), (forward(None, theirs, y), theirs))


def test_a_hidden_row_across_devices_is_right_or_refused():
    def forward(self, x, mask):
        x = ops.iree.transfer_to_logical_device("0", x)
        return functional.scaled_dot_product_attention(x, x, x, mask)

    model, args = module(forward), (t(1, 2, 4, 8), torch.ones(1, 2, 4, 4).bool().tril(-1))
    exported = functools.partial(aot.export, model, args=args, arg_device={"x": 1, "mask": 0})
    if IREE < (3, 9):
        with pytest.raises(shim.StructureError, match="Use IREE"):
            exported()
    else:
        result = shim.compile_iree(exported(), target="generic", check=False).main(*args)
        assert not result.isnan().any()


@pytest.mark.mends("written-integers", fails=FAILS)
def test_a_write_to_an_integer_input():
    def forward(self, counts, length):
        return counts.clone(), counts.add_(length.add_(1)) * 2

    assert_right(forward, torch.arange(4).int(), torch.tensor(4), shapes=({0: "n"}, None))


@only_on("2.9", because="releases that export a write to a parameter")
@pytest.mark.mends("written-parameters", fails=WRONG)
def test_a_write_to_a_parameter():
    model = module(lambda self, x: self.total.add_(x) * 1)
    model.total = nn.Parameter(torch.zeros(2), requires_grad=False)
    assert_right(model, t(2))


@pytest.mark.mends("shared-state", fails=WRONG)
def test_an_entry_point_sees_what_a_later_one_writes():
    builder, x = aot.FxProgramsBuilder(module(lambda self: None, total=torch.zeros(2))), t(2)
    add = functools.partial(builder.export_program, args=(x,), strict=False)
    add(lambda model, x: model.total + x, name="read")
    add(lambda model, x: model.total.add_(x) * 1, name="write")
    both = shim.compile_iree(aot.export(builder), check=False)
    both.write(x)
    assert_same(both.read(x), x * 2)


@pytest.mark.mends("scalar-state", fails=FAILS)
def test_state_of_one_element():
    assert_right(module(lambda self, x: x * self.calls.add_(1), calls=torch.ones(1)), t(3))
    assert_right(nn.BatchNorm1d(4), t(5, 4))  # without the mend, this crashes the process


@pytest.mark.mends("unused-arguments", fails="the compiled code crashes")
def test_an_input_whose_values_are_not_read():
    def forward(self, x, like, unread):
        return x.index_select(1, self.places).sum() + torch.zeros_like(like)

    model, args = module(forward, places=torch.tensor([2, 0])), (t(5, 8), t(3, 8), t(2))
    # The check makes its calls in another process, so that a crash does not end this one.
    run = shim.compile_iree(export(model, args), target="generic").main
    assert_same(run(*args), model(*args))


@pytest.mark.mends("unused-arguments", fails="the compiled code crashes")
def test_an_unread_input_whose_copy_is_filled():
    def forward(self, x, filled):
        return x.index_select(1, self.places).sum() + filled.clone().fill_(2)

    model, args = module(forward, places=torch.tensor([2, 0])), (t(5, 8), t(2, 3))
    run = shim.compile_iree(export(model, args), target="generic").main
    assert_same(run(*args), model(*args))


def test_an_unread_input_that_is_empty():
    assert_right(lambda self, x, empty: x * 2, t(5, 8), t(0, 3))


@pytest.mark.mends("bfloat16-weights", fails="unsupported ScalarType")
def test_weights_in_bfloat16():
    model = module(lambda self, x: x * self.scale, scale=long_rows())
    assert_right(model, long_rows(), tolerance=0.01)


@pytest.mark.mends("mlir-isinstance", fails="no attribute 'isinstance'")
def test_turbine_transfers_and_jits_and_keeps_globals():
    class Counter(aot.CompiledModule):
        total = aot.export_global(torch.zeros(3), mutable=True, name="total")

        def add(self, x=aot.AbstractTensor(3)):  # noqa: B008
            self.total = aot.jittable(torch.add)(self.total, x)
            return aot.IREE.tensor_slice(self.total, (0, 2))

    assert "util.global.store" in str(aot.export(Counter).mlir_module)
    if IREE == (3, 2):
        pytest.skip("IREE 3.2 loses transfers between devices")
    move = torch.ops.iree.transfer_to_logical_device
    program = export(module(lambda self, x: move("1", x * 2) + 1), (x := t(3),))
    assert_same(shim.compile_iree(aot.export(program, arg_device={"x": 0})).main(x), x * 2 + 1)


@slow
@pytest.mark.mends("importer-dtype", fails="float8_e8m0fnu")
def test_turbine_can_be_imported(left_out):
    code = f"""
        import shim
        if {left_out is not None}:
            shim.install(without="importer-dtype")
        import iree.turbine.aot, torch, warnings
        warnings.simplefilter("error")
        torch.overrides.get_overridable_functions()  # which reads torch's deprecated names
        print(hasattr(torch, "float8_e8m0fnu"))
    """
    assert output_of(code) == f"{RELEASE >= (2, 7)}\n"


@slow
@pytest.mark.mends("mlir-exit", fails="Python does not exit")
def test_python_exits_after_an_export(left_out):
    code = f"""
        import shim
        if {left_out is not None}:
            shim.install(without="mlir-exit")
        import signal, torch
        from iree.turbine import aot
        aot.export(torch.nn.Linear(8, 8), args=(torch.ones(2, 8),))
        print("exported", flush=True)
        signal.alarm(20)
    """
    result = python("-c", textwrap.dedent(code))
    assert result.stdout == "exported\n", result.stderr
    assert result.returncode == 0, "Python does not exit"


def test_status_shows_the_releases_of_iree():
    (line,) = [each for each in str(shim.status()).splitlines() if "attention-scale" in each]
    assert line.endswith("IREE 3.1 to 3.11")
    assert ("not needed" in line) == (IREE > (3, 11))
