"""Code that was compiled from ordinary numbers is right at awkward ones."""

import itertools
from math import inf, nan

import pytest
import torch
from torch.export import export
from torch.nn import functional

import shim

from ..support import IREE, assert_same, module, only_on, slow, t

FLOATS = torch.tensor(
    [
        nan,
        inf,
        -inf,
        0,
        -0.0,
        1,
        -1,
        2,
        -2,
        3,
        0.1,
        -0.5,
        -7.3,
        90,
        -171,
        -1e-30,
        12345.7,
        1e9,
        -1e20,
    ]
)
INTS = torch.tensor([0, 1, -1, 3, -7, 10, 2**24 + 1, 123456789, -(2**53) - 1, 2**63 - 1])
BOOLS = torch.tensor([False, True])


def pairs(x, y):
    return torch.stack([x, y], 1)


# By the rule that each is for.
ON_FLOATS = {
    "keep_nan": lambda x, y: [x.clamp(0, 1), x.maximum(y), functional.relu6(x)],
    "equal": lambda x, y: [x.isfinite(), x.eq(x)],
    "within_one_turn": lambda x, y: [x.sin(), x.cos(), x.tan()],
    "signbit, copysign": lambda x, y: [x.signbit(), x.copysign(y.nan_to_num())],
    "compare_in_one_dtype": lambda x, y: [
        torch.full_like(x, 3) < 0,
        torch.full_like(x, 3) == 3,
        x > y,
    ],
    "atanh, sinh": lambda x, y: [x.clamp(-1, 1).atanh() * 1e30, x.clamp(-9, 9).sinh() * 1e30],
    "gelu": lambda x, y: [functional.gelu(x, approximate="tanh")],
    "atan2": lambda x, y: [x.atan2(y)],
    "asinh, acosh": lambda x, y: [x.asinh(), x.acosh()],
    "fmod": lambda x, y: [x.fmod(y.where(y.abs() > 1e-9, 0)), x.fmod(3)],
    "floor_divide": lambda x, y: [x // y.where(y.abs() > 1e-9, 0)],
    "power": lambda x, y: [x**y, x**-1, (-2.0) ** x],
    "deviation": lambda x, y: [pairs(x, y).std(1)],
    "sort": lambda x, y: [pairs(x, y).sort().values],
    "place_of_an_extreme": lambda x, y: [pairs(x, y).argmax(1), pairs(x, y).argmin(1)],
    "largest, smallest": lambda x, y: [*pairs(x, y).max(1), *pairs(x, y).min(1)],
    "pool_with_indices": lambda x, y: functional.max_pool2d(
        pairs(x.nan_to_num(), y)[None], (1, 2), return_indices=True
    ),
    "pool_with_indices, adaptive": lambda x, y: [
        functional.adaptive_max_pool1d(pairs(x, y)[None], 1)[0]
    ],
    "as_torch_does": lambda x, y: [functional.logsigmoid(x), x.isclose(y), x.logaddexp(y)],
}
ON_INTS = {
    "negate": lambda x, y: [-x],
    "floor_divide": lambda x, y: [x // 10, x // y.where(y != 0, 5)],
    "fmod": lambda x, y: [x.fmod(10)],
    "shift_left": lambda x, y: [x.bitwise_left_shift(y % 70)],
    "shift_right": lambda x, y: [x.bitwise_right_shift(y % 70)],
    "power": lambda x, y: [x**2],
}
ON_BOOLS = {
    "bools": lambda x, y: [x + True, x + y, x.scatter_reduce(0, torch.arange(4), y, "amax")],
}


def assert_right(values, functions):
    def forward(self, x, y):
        return {name: list(each(x, y)) for name, each in functions.items()}

    x, y = torch.cartesian_prod(values, values).t().contiguous().clone()
    program = export(module(forward), (torch.ones_like(x), torch.ones_like(y)), strict=False)
    actual = shim.compile_iree(program, target="generic", check=False).main(x, y)
    for name, results in forward(None, x, y).items():
        for ours, expected in zip(actual[name], results, strict=True):
            if (
                expected.is_floating_point()
            ):  # where eager makes NaN of an infinity, a limit will do
                is_open = (x.isinf() | y.isinf()) & ~(x.isnan() | y.isnan())
                is_open = is_open.view(-1, 1) if expected.dim() > 1 else is_open
                ours = ours.where(~(is_open & expected.isnan()), nan)
            limits = {"rtol": 1e-4, "atol": 1e-5} if expected.is_floating_point() else {}
            torch.testing.assert_close(
                ours, expected, equal_nan=True, msg=lambda x, at=name: f"{at}: {x}", **limits
            )


@pytest.mark.mends("awkward-values", fails="not close|not equal")
def test_the_commonest():
    assert_right(FLOATS, dict(itertools.islice(ON_FLOATS.items(), 3)))
    assert_right(INTS, ON_INTS)


@slow
def test_the_other_floats():
    assert_right(FLOATS, dict(list(ON_FLOATS.items())[3:]))


@slow
def test_bools():
    assert_right(BOOLS, ON_BOOLS)


def compiled(forward, *example, target="generic"):
    program = export(module(forward), example, strict=False)
    return shim.compile_iree(program, target=target, check=False).main


@pytest.mark.mends("awkward-values", fails="not equal")
def test_a_python_float_is_rounded_to_the_nearest():
    def forward(self, x):
        return (x * (1 / 3)).long(), x > 0.1, x == 0.1, x.clamp(max=0.1), x.masked_fill(x > 5, 0.1)

    x = torch.tensor([3, 6, 0.1])
    assert_same(compiled(forward, torch.ones(3))(x), forward(None, x), rtol=0, atol=0)


@slow
def test_the_smallest_of_infinities():
    assert compiled(lambda self, x: x.min(), t(3))(torch.full((3,), inf)) == inf


@slow
@only_on("2.5", because="releases whose attention IREE imports whole")
@pytest.mark.skipif(IREE < (3, 9), reason="before IREE 3.9 it leaks, as in torch's math kernel")
@pytest.mark.parametrize("target", ["generic", "host"])
@pytest.mark.parametrize("scale", [None, 1.0])
def test_causal_attention_hides_a_nan_in_a_later_key(target, scale):
    def forward(self, q, k):
        return functional.scaled_dot_product_attention(q, k, q, is_causal=True, scale=scale)

    q, k = t(1, 2, 5, 8), t(1, 2, 5, 8)
    run = compiled(forward, q, k, target=target)
    expected = forward(None, q, k)[:, :, :3]
    k[:, :, 3] = nan
    assert_same(run(q, k)[:, :, :3], expected, rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bfloat16])
def test_angles_of_other_dtypes_and_without_axes(dtype):
    def forward(self, x):
        return x.cos(), x[1].sin(), x[:0].tan()

    x = torch.tensor([3, -60000, 0]).to(dtype)
    assert_same(compiled(forward, x)(x), forward(None, x), rtol=1e-2, atol=1e-3)
