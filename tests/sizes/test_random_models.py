"""Seeded models whose results depend on sizes. A call equals eager, or raises."""

import functools
import itertools
import os
import random

import torch
from torch.export import Dim, export
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..support import ROUTES, assert_same, module, t

SEEDS = range(int(os.environ.get("SHIM_TEST_SEEDS", "12")))
SIZES = [0, 1, 2, 3, 4, 7, 8, 13]
EXAMPLE = (8, 4)


def written(whole, part):
    part(whole).add_(1)
    return whole.sum(0)


def reshaped_before_a_write(whole, width, use):
    flat = whole[:, :width].reshape(-1)
    before = flat.sum()
    whole.add_(1)
    return use(flat, whole.sum(0) + before)


class Branching(torch.Tensor):
    """A subclass whose own code asks about a size, inside a function that is forgiven."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not torch.matmul:
            return super().__torch_function__(func, types, args, kwargs)
        return args[0] * (2 if args[0].shape[0] > 6 else 3)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * 2 if func is torch.relu and result.shape[0] % 2 else result


def under_a_mode(x):
    with Doubling():
        return torch.relu(x)


def written_by_out(whole, part):
    torch.add(part(whole), 1, out=part(whole))
    return whole.sum(0)


WEIGHT = torch.ones(1).as_subclass(Branching)
# Dynamo cannot trace all of these on every release.
WITHOUT_DYNAMO = [
    lambda x, y: torch.matmul(x, WEIGHT),
    lambda x, y: under_a_mode(x),
    lambda x, y: written_by_out(x.repeat(2, 1), lambda z: z[:, :4].reshape(-1)),
    lambda x, y: functional.max_pool2d(x.expand(1, 2, -1), 2).relu_().sum((0, 1)),
    lambda x, y: x + 9 if (z := x.repeat(2, 1)[:, :4]).contiguous() is z else x - 9,
]
OPERATORS = [
    lambda x, y: x[:5],
    lambda x, y: x[1:],
    lambda x, y: x[::2],
    lambda x, y: x[: y.shape[0]],
    lambda x, y: torch.cat([x, y]),
    lambda x, y: x.repeat(2),
    lambda x, y: functional.pad(x, (0, 3)),
    lambda x, y: functional.max_pool2d(x.expand(1, 2, -1), 2)[0, 0],
    lambda x, y: (x[:, None] * y).sum(1),
    lambda x, y: x[:, None].squeeze().reshape(-1),
    lambda x, y: x[:10],
    lambda x, y: x.repeat(2, 1)[:, :6].reshape(-1),
    lambda x, y: x.repeat(2, 1).t().flatten(),
    lambda x, y: x.tensor_split(3)[0],
    lambda x, y: written(x.repeat(2, 1), lambda z: z[:, :4].contiguous()),
    lambda x, y: written(x.repeat(2, 1), lambda z: z[:, :3].reshape(-1)),
    lambda x, y: written(x.repeat(2, 1), lambda z: z[:, :9]),
    lambda x, y: reshaped_before_a_write(x.repeat(2, 1), 3, lambda flat, rest: flat),
    lambda x, y: reshaped_before_a_write(x.repeat(2, 1), 4, lambda flat, rest: rest),
]
USES = [
    lambda x, y: x / x.shape[0],
    lambda x, y: x / y[:3].shape[0],
    lambda x, y: x + 1 if x.shape[0] % 2 else x - 1,
    lambda x, y: x + 2 if x.shape[0] == 1 else x - 2,
    lambda x, y: x + 3 if x.shape[0] > y.shape[0] else x - 3,
    lambda x, y: x + 4 if x.shape[0] // 3 == 4 else x - 4,
    lambda x, y: x + 5 if y.shape[0] > 1 else x - 5,
    lambda x, y: x + 6 if x.numel() + y.numel() < 15 else x - 6,
    lambda x, y: x * min(x.shape[0], 6),
    lambda x, y: x + 7 if x.repeat(2, 1)[:, :4].is_contiguous() else x - 7,
    lambda x, y: x + 8 if x[::2].is_contiguous() else x - 8,
    lambda x, y: x * x.repeat(2, 1)[:, :7].contiguous().stride(0),
    lambda x, y: x + 9 if y.shape[0] > 0 else x - 9,
    lambda x, y: x / max(y.shape[0], 1),
    lambda x, y: x * 1 if y.shape[0] == 1 else x + 0 * y.sum(),
    lambda x, y: x + 10 if x.dtype == torch.float32 else x - 10,
    lambda x, y: x + torch.finfo(y.dtype).bits,
    lambda x, y: x + 11 if y.is_contiguous() else x - 11,
    lambda x, y: x + y.contiguous().add_(1).sum() + y.sum(),
]


def random_model(choose, strict):
    steps = [choose(OPERATORS), choose(USES), choose(OPERATORS), choose(USES)]
    if not strict:
        steps[choose(range(4))] = choose(WITHOUT_DYNAMO)

    def forward(self, x, y):
        for step in steps:
            x = step(x, y)
        return x

    return module(forward)


def inputs(sizes, dtypes=(torch.float32,) * 2, steps=(1, 1)):
    torch.manual_seed(0)
    layouts = zip(sizes, dtypes, steps, strict=True)
    return [(t(size * step) * 3).to(dtype)[::step] for size, dtype, step in layouts]


def is_taken(model, run, make_inputs):
    ours, eagers = make_inputs(), make_inputs()
    try:
        expected, actual = model(*eagers), run(*ours)
    except (RuntimeError, IndexError, ZeroDivisionError):
        return False
    assert_same((actual, ours), (expected, eagers), equal_nan=True)
    return True


def sizes_taken(seed):
    choose = random.Random(seed).choice
    example, strict = tuple(map(t, EXAMPLE)), seed % 3 == 0
    model = random_model(choose, strict)
    program = export(model, example, dynamic_shapes={0: Dim.AUTO}, strict=strict)
    taken = {}
    for route, make in ROUTES.items():
        if "unflatten" in route and program.graph_signature.user_inputs_to_mutate:
            continue  # up to 2.5, `unflatten` fails on a program that writes to an input
        run, taken[route] = make(program), []
        for sizes in itertools.product(SIZES, repeat=2):
            if is_taken(model, run, functools.partial(inputs, sizes)):
                taken[route].append(sizes)
        for dtypes in itertools.product([torch.float32, torch.float64, torch.int64], repeat=2):
            is_taken(model, run, functools.partial(inputs, EXAMPLE, dtypes=dtypes))
        for steps in itertools.product([1, 2], repeat=2):
            is_taken(model, run, functools.partial(inputs, EXAMPLE, steps=steps))
    assert EXAMPLE in taken.pop("decomposed")  # which traces again, and may assume more
    assert all(EXAMPLE in sizes and sizes == taken["module"] for sizes in taken.values())
    return len(taken["module"])


def test_no_route_is_silently_wrong_and_enough_calls_are_taken():
    taken = []
    for seed in SEEDS:
        torch._dynamo.reset()
        try:
            taken.append(sizes_taken(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    assert sum(taken) >= len(SEEDS) * len(SIZES) ** 2 / 7
