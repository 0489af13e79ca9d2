"""Whatever the model reads of an input is required of each call, and the rest is forgiven."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.export import export

import shim

from ..support import BOTH_MODES, ROUTES, assert_same, module, t

HERE = "test_reads.py"


def runs(forward, *example, strict=False, **buffers):
    program = export(module(forward, **buffers), example, strict=strict)
    return [make(program) for make in ROUTES.values()]


def assert_right_or_refused(forward, example, make_other, strict):
    for run in runs(forward, example, strict=strict):
        ours, eagers = make_other(), make_other()
        expected = forward(None, eagers)
        try:
            actual = run(ours)
        except RuntimeError:
            continue
        assert_same((actual, ours), (expected, eagers))


@pytest.mark.mends("read-inputs", fails="DID NOT RAISE")
def test_a_dtype_that_the_model_read_is_required():
    for strict in BOTH_MODES:
        for run in runs(lambda _, x: x / 255 if x.dtype == torch.uint8 else x, t(4), strict=strict):
            with pytest.raises(shim.StructureError, match=f"x: is torch.uint8.*{HERE}"):
                run(torch.ones(4, dtype=torch.uint8))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x + torch.finfo((x * 2).sin().dtype).bits,
        lambda _, x: x + x.element_size(),
        lambda _, x: x + 1 if torch.is_floating_point(x) else x - 1,
        lambda _, x: x + 1 if x.is_floating_point() else x - 1,
        lambda _, x: x.float() / 3,
        lambda _, x: torch.arange(4).type_as(x) / 3,
        lambda _, x: torch.ones(4).to(x),
        lambda _, x: x.new_tensor([0.1]) + x,
        lambda _, x: x + x.new_ones(4) / 3,
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_another_dtype_is_right_or_refused(forward, dtype):
    if dtype is torch.int64 and "finfo" in forward.__code__.co_names:
        dtype = torch.float16
    for strict in BOTH_MODES:
        assert_right_or_refused(forward, t(4), lambda: torch.arange(4).to(dtype), strict)


def test_a_dtype_that_nobody_read_is_free(strict):
    def forward(self, ids, x):
        hidden = nn.functional.embedding(ids, self.table) * (ids != 0)[:, None]
        return hidden + torch.ones(3, dtype=hidden.dtype), x.sin() + 1

    model, ids = module(forward, table=t(9, 3)), torch.tensor([1, 2])
    program = export(model, (ids, t(4)), strict=strict)
    for make in ROUTES.values():
        assert_same(make(program)(ids.int(), x := t(4).double()), model(ids, x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x.contiguous().add_(1) * 1,
        lambda _, x: x.reshape(-1).add_(1) * 1,
        lambda _, x: x * 2 if (x + 1).is_contiguous() else x * 3,
        lambda _, x: x * x.stride(0),
    ],
    ids=["contiguous", "reshape", "is_contiguous", "stride"],
)
def test_other_strides_are_right_or_refused(forward, strict):
    packed, transposed = (lambda: torch.arange(12.0).view(4, 3)), (lambda: torch.eye(3, 4).T)
    assert_right_or_refused(forward, packed(), transposed, strict)
    assert_right_or_refused(forward, transposed(), packed, strict)


def test_a_layout_that_a_method_reads_by_identity_is_required():
    model = module(lambda self, x: x * 2 if self.is_same(x.contiguous(), x) else x * 3)
    type(model).is_same = lambda self, one, other: self.compare(one, other)
    type(model).compare = lambda self, one, other: one is other
    with pytest.raises(shim.StructureError, match="x: has other strides"):
        export(model, (t(3, 3),), strict=False).module()(t(3, 3).T)


@pytest.mark.mends("strided-inputs", fails="view size is not compatible")
def test_a_transposed_input_to_a_view_works():
    for strict in BOTH_MODES:
        for run in runs(lambda _, x: x.contiguous().view(-1) * 2, t(3, 3), strict=strict):
            assert_same(run(x := t(3, 3).T), x.flatten() * 2)


def test_a_layout_that_no_view_needs_is_passed_on():
    run = export(nn.Conv2d(2, 2, 1), (t(2, 2, 3, 3),)).module()
    result = run(t(2, 2, 3, 3).to(memory_format=torch.channels_last))
    assert result.is_contiguous(memory_format=torch.channels_last)


def same_or_not(self, q, k):
    return q * 2 if q is k else q - k


def test_a_test_for_one_tensor_is_required(strict):
    with pytest.raises(shim.StructureError, match="k: is the same tensor as q"):
        export(module(same_or_not), (x := t(4), x), strict=strict)
    for run in runs(same_or_not, t(4), t(4), strict=strict):
        assert_same(run(x, k := t(4)), x - k)
        with pytest.raises(shim.StructureError, match="k: is the same tensor as q"):
            run(x, x)


def test_a_shortcut_for_one_tensor_does_not_bind(strict):
    x = t(4)
    for run in runs(lambda _, q, k: q * 2 if q is k else q + k, x, x, strict=strict):
        assert_same(run(x, x), x * 2)


def first_of_a_tuple(xs):
    return xs[0] if isinstance(xs, tuple) else xs[0] + xs[1]


def test_a_class_of_container_that_the_model_tells_is_required(strict):
    pair = t(4), t(4)
    for run in runs(lambda _, xs: first_of_a_tuple(xs) * 2, pair, strict=strict):
        with pytest.raises(shim.StructureError, match="xs: is a list, and was a tuple"):
            run(list(pair))
    for run in runs(lambda _, xs: xs[0] + isinstance(xs, (list, tuple)), pair, strict=strict):
        assert_same(run(list(pair)), pair[0] + 1)


def test_a_class_of_mapping_or_an_order_of_keys_that_the_model_tells_is_required():
    feed = {"a": t(4), "b": t(4)}
    for run in runs(lambda _, feed: feed["a"] + isinstance(feed, dict), feed):
        assert_same(run(dict(reversed(feed.items()))), feed["a"] + 1)
        with pytest.raises(shim.StructureError, match="UserDict, and was a dict"):
            run(UserDict(feed))
    for run in runs(lambda _, feed: torch.cat(list(feed.values())), feed):
        with pytest.raises(shim.StructureError, match=r"feed: .* order of its keys"):
            run(dict(reversed(feed.items())))


def test_inputs_that_overlap_are_refused_and_those_that_interleave_are_not():
    def forward(self, a, b):
        a.add_(1)
        return b * 2

    run = export(module(forward), (t(4), t(4))).run_decompositions().module()
    memory = torch.zeros(8)
    with pytest.raises(shim.StructureError, match="a: is written to, and shares memory with b"):
        run(memory[:4], memory[2:6])
    assert_same(run(memory[::2], memory[1::2]), torch.zeros(4))
    assert_same(memory, torch.tensor([1.0, 0] * 4))
