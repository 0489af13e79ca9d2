"""Operators that are right alone stay right when IREE fuses, tiles and packs them together."""

import contextlib
import random

import pytest
import torch
from torch.export import export
from torch.nn import functional

import shim

from ..support import assert_same, module, slow, t

# Each takes two earlier values, and gives a new one.
STEPS = {
    "matmul": lambda self, a, b: a @ b / 4,
    "scores": lambda self, a, b: a @ b.mT / 4,
    "outer": lambda self, a, b: a.mT @ b / 4,
    "linear": lambda self, a, b: functional.linear(a, self.weight, self.bias) / 4,
    "back": lambda self, a, b: a @ self.weight / 4,
    "vector": lambda self, a, b: (a @ self.weight[0])[..., None],
    "einsum": lambda self, a, b: torch.einsum("...ij,...ij->...i", a, b)[..., None, :],
    "convolve": lambda self, a, b: functional.conv1d(a.mT, self.kernel, padding=1).mT / 4,
    "attend": lambda self, a, b: functional.scaled_dot_product_attention(a, b, b),
    "causal": lambda self, a, b: functional.scaled_dot_product_attention(a, a, a, is_causal=True),
    "softmax": lambda self, a, b: a.softmax(-1),
    "down": lambda self, a, b: a.log_softmax(-2),
    "norm": lambda self, a, b: a * (a.square().mean(-1, keepdim=True) + 1).rsqrt(),
    "mean": lambda self, a, b: a.mean(-2, keepdim=True),
    "amax": lambda self, a, b: a.amax(-1, keepdim=True),
    "cumsum": lambda self, a, b: a.cumsum(-2) / 4,
    "add": lambda self, a, b: a + b,
    "gate": lambda self, a, b: a.sigmoid() * b,
    "where": lambda self, a, b: torch.where(a > 0.25, b, -1.0),
    "tril": lambda self, a, b: a.tril(),
    "transpose": lambda self, a, b: a.mT,
    "batch": lambda self, a, b: torch.stack([a, b]),
    "lift": lambda self, a, b: a[None],
    "merge": lambda self, a, b: a.flatten(0, -2),
    "heads": lambda self, a, b: a.unflatten(-1, (2, 4)).transpose(-2, -3),
    "rows": lambda self, a, b: torch.cat([a, b], -2),
    "columns": lambda self, a, b: torch.cat([a, b], -1),
    "last": lambda self, a, b: a[..., -1:, :],
    "first": lambda self, a, b: a[..., :1],
    "flip": lambda self, a, b: a.flip(-2),
    "pad": lambda self, a, b: functional.pad(a, (0, 0, 1, 2), value=0.5),
    "pick": lambda self, a, b: a.index_select(-1, self.places),
    "put": lambda self, a, b: torch.ones_like(a).index_copy(-1, self.places, b[..., :3]),
    "write": lambda self, a, b: a.slice_scatter(b[..., :1, :], -2, 0, 1),
}
SHAPES = {"x": {0: "n"}, "y": {0: "m"}, "row": None, "batch": {0: "b", 1: "n"}}


def inputs(n, m, b):
    return t(n, 8), t(m, 8), t(1, 8), t(b, n, 8)


def random_model(seed, length=7):
    """A model of steps that fit at any size. It returns each value that no later step reads."""
    chance = random.Random(seed)
    steps = []

    def values_for(self, values):
        values = list(values)
        for name, one, other in steps:
            values.append(STEPS[name](self, values[one], values[other]))
        return values

    def forward(self, x, y, row, batch):
        values = values_for(self, (x, y, row, batch))
        read = {one for _, one, _ in steps}
        return [values[at] for at in range(4, len(values)) if at not in read]

    weights = {"weight": t(20, 8), "bias": t(20), "kernel": t(8, 8, 3)}
    model = module(forward, places=torch.tensor([7, 0, 2]), **weights)
    while len(steps) < length:
        count = 4 + len(steps)
        one = count - 1 if chance.random() < 0.6 else chance.randrange(count)
        steps.append((chance.choice(list(STEPS)), one, chance.randrange(count)))
        fits = False
        with contextlib.suppress(RuntimeError, IndexError):
            trials = (values_for(model, inputs(*x)) for x in ((1, 1, 1), (5, 7, 3), (13, 11, 6)))
            fits = all([values[-1].dim() <= 4 for values in trials])  # noqa: C419
        if not fits:
            steps.pop()
    model.steps = steps
    return model


def assert_right_at_any_size(model, target):
    program = export(model, inputs(5, 7, 3), dynamic_shapes=SHAPES, strict=False)
    run = shim.compile_iree(program, target=target, check=False).main
    for sizes in (5, 7, 3), (33, 18, 2), (1, 1, 1), (2, 1, 4), (1, 40, 1), (16, 16, 2):
        args = inputs(*sizes)
        assert_same(run(*args), model(*args), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=slow) for x in (1, 4, 6, 12))])
def test_random_graphs(seed):
    assert_right_at_any_size(random_model(seed), "host")
