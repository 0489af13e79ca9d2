"""Ordinary model code compiles, and is right without the check at sizes far from its example."""

import functools

import pytest
import torch
from torch.export import export
from torch.nn import functional

import shim
from shim._iree.lower import registry

from ..support import IREE, assert_same, module, only_on, slow, t

pytestmark = only_on("2.6", because="tracers that leave these sizes dynamic")
recent_iree = pytest.mark.skipif(IREE < (3, 9), reason="IREE before 3.9 does not compile it")


def assert_right(forward, inputs, sizes, shapes, **weights):
    """The first size is the example's."""
    model = module(forward, **weights)
    program = export(model, inputs(sizes[0]), dynamic_shapes=shapes, strict=False)
    run = shim.compile_iree(program, check=False).main
    for args in map(inputs, sizes):
        assert_same(run(*args), model(*args), rtol=1e-3, atol=1e-3)


def rolled(self, ring, x):
    return ring.roll(-x.shape[0], 1) + 1


def ring_and_length(n):
    return t(2, 6), t(n)


@pytest.mark.mends("size-operands", fails="not close")
def test_a_shift_beyond_a_static_axis():
    assert_right(rolled, ring_and_length, (3, 6, 7, 20), (None, {0: "n"}))


def test_a_half_divided_by_a_count_that_no_half_holds():
    halves = lambda n: (torch.full((n, n), 0.5).half(),)  # noqa: E731
    assert_right(lambda _, x: x.sum() / x.numel(), halves, (24, 256), {0: "h", 1: "w"})


@pytest.mark.parametrize("amounts", [lambda n: (0, 30 - n), lambda n: (15 - n, 1, -1, 2)])
def test_padding_that_turns_into_cutting(amounts):
    def forward(self, x):
        return functional.pad(x, amounts(x.shape[1]), value=2.0)

    assert_right(forward, lambda n: (t(2, n),), (12, 15, 31, 300), {1: "n"})


@recent_iree
def test_a_convolution_whose_padding_is_a_size():
    def forward(self, x, y):
        return functional.conv2d(x, self.weight, padding=(1, y.shape[0]))

    inputs = lambda n: (t(1, 2, 4, 4), t(n))  # noqa: E731
    assert_right(forward, inputs, (3, 2, 5), (None, {0: "n"}), weight=t(2, 2, 3, 3))


def test_a_size_as_a_setting_is_refused_by_its_name():
    model = module(lambda _, x, y: torch.dist(x, x + 1, y.shape[0]))
    program = export(model, (t(4), t(3)), dynamic_shapes=(None, {0: "n"}), strict=False)
    with pytest.raises(RuntimeError, match="`p` depends on a dynamic size"):
        shim.compile_iree(program)


@recent_iree
@pytest.mark.parametrize(
    ("forward", "refused"),
    [
        (lambda _, x, y: functional.adaptive_avg_pool2d(x, (y.shape[0] - 4, 2)), 4),
        (lambda _, x, y: torch.ops.aten.pow.Scalar(y.shape[0], x.half().abs() / 9), 70_000),
    ],
)
def test_a_size_that_iree_cannot_compute_with_is_refused(forward, refused):
    x = t(1, 2, 6, 6)
    program = export(module(forward), (x, t(7)), dynamic_shapes=(None, {0: "n"}), strict=False)
    run = shim.compile_iree(program, check=False).main
    assert_same(run(x, t(9)), forward(None, x, t(9)), rtol=1e-2, atol=1e-2)
    with pytest.raises(shim.StructureError, match=f"is {refused}"):
        run(x, t(refused))


def test_the_check_crosses_a_boundary(monkeypatch):
    rules = [each for each in registry.RULES if each.patch != "size-operands"]
    monkeypatch.setattr(registry, "RULES", rules)
    program = export(module(rolled), ring_and_length(3), dynamic_shapes=(None, {0: "n"}))
    with pytest.raises(RuntimeError, match=r"(?s)on a call with .*float32\[7\].*roll"):
        shim.compile_iree(program, target="generic")


@pytest.mark.mends("dynamic-sorts", fails="IREE cannot compile")
def test_the_largest_along_a_dynamic_axis():
    def forward(self, x):
        return x.topk(3).values, x[0].argsort(0)

    assert_right(forward, lambda n: (t(1, 2, n),), (24, 5, 40), {2: "n"})


@recent_iree
def test_the_last_token_of_each_row():
    def forward(self, x, lengths):
        rows = torch.arange(x.shape[0])
        return x[rows, lengths - 2], x[rows, :, lengths % 4]

    shapes = {0: "batch", 1: "seq"}, {0: "batch"}
    assert_right(forward, lambda n: (t(n, n + 2, 4), torch.arange(n) + 1), (3, 2, 9), shapes)


@slow
@recent_iree
@pytest.mark.parametrize("options", [(2, 0, 0, 2, 1), (3, 2, 1, 4, 2), (1, 3, 0, 2, 1)])
def test_a_grouped_transposed_convolution(options):
    def forward(self, x):
        return functional.conv_transpose2d(x, self.weight, None, *options)

    assert_right(forward, lambda n: (t(1, 4, n, 11),), (12, 7), {2: "h"}, weight=t(4, 2, 3, 3))


@slow
@recent_iree
def test_resizing_to_a_skip_connection():
    def forward(self, x):
        return x + functional.interpolate(x[..., ::2, ::2], size=x.shape[2:], mode="bilinear")

    assert_right(forward, lambda n: (t(1, 3, n, 8),), (12, 10, 16), {2: "h"})


@recent_iree
def test_a_product_of_a_slice_with_a_stride():
    def forward(self, x):
        return x[:, :, -1] @ self.weight, x[0, :, -8:].mT @ self.weight

    assert_right(forward, lambda n: (t(1, 16, n),), (12, 20), {2: "n"}, weight=t(16, 10))


@slow
@recent_iree
def test_attention_with_a_mask_by_hand_stays_tuned(caplog):
    def forward(self, q, k):
        hidden = torch.arange(q.shape[1])[:, None] < torch.arange(k.shape[1])
        return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ k

    assert_right(forward, lambda n: (t(1, n, 8), t(1, n, 8)), (12, 20), {1: "seq"})
    assert "cannot be used" not in caplog.text


def test_an_input_of_a_dtype_that_iree_lacks_is_refused_by_its_path():
    model = module(lambda _, feed: feed["depth"].float())
    program = export(model, ({"depth": torch.ones(3, dtype=torch.uint16)},), strict=False)
    with pytest.raises(shim.StructureError, match=r"feed\['depth'\]: is torch.uint16"):
        shim.compile_iree(program)


@recent_iree
def test_a_shift_along_an_axis_of_one():
    def forward(self, x):
        y = x.clone()
        y[:, 1:, :3] = x[:, :-1, :3]
        y[:, 0] += 1
        return y * 2

    assert_right(forward, lambda n: (t(n, 1, 6),), (2, 5), {0: "n"})


@pytest.mark.mends("grouped-products", fails="IREE cannot compile")
def test_tokens_are_counted_for_each_expert():
    edges = torch.tensor([-1, 0, 0.74, 0.75, 3, 3.5, torch.nan])
    inputs = lambda n: (torch.cat([edges, torch.arange(n) % 4]),)  # noqa: E731
    assert_right(lambda _, x: x.histc(4, 0, 3), inputs, (3, 0, 50), {0: "n"})


@only_on("2.10", because="releases with a grouped product for the CPU")
@pytest.mark.parametrize("ends", [(2, 5, 9), (0, 0, 9), (9, 9, 9)])
def test_each_expert_multiplies_its_own_rows(ends):
    model = module(
        lambda self, x, ends: torch._grouped_mm(x, self.w, ends), w=t(3, 8, 16).bfloat16()
    )
    example = t(4, 8).bfloat16(), torch.tensor([1, 2, 4]).int()
    run = shim.compile_iree(export(model, example, dynamic_shapes=({0: "n"}, None))).main
    args = t(9, 8).bfloat16(), torch.tensor(ends).int()
    assert_same(run(*args), model(*args), rtol=2e-2, atol=2e-2)


@slow
def test_a_hundred_checks_in_one_call():
    model = module(lambda _, x, at: functools.reduce(lambda y, n: y[(at + n) % 5], range(100), x))
    indices = torch.arange(5)
    run = shim.compile_iree(export(model, (t(5), indices)), target="generic", check=False).main
    x = t(5)
    assert_same(run(x, indices), model(x, indices), rtol=1e-4, atol=1e-4)


def test_a_histogram_of_doubles_is_not_counted_in_float32():
    program = export(module(lambda _, x: x.histc(2, 0, 1)), (t(3).double(),))
    with pytest.raises(RuntimeError, match="histc"):
        shim.compile_iree(program, check=False)
