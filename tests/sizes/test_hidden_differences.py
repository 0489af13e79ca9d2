"""A trial must be able to fail: seeded models, of which half are wrong at a size of 0 or 1."""

import os
import random
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.export import export

import shim

from ..support import RELEASE, assert_same, module, t

SEEDS = int(os.environ.get("SHIM_TEST_SEEDS", "12"))
WIDTH = 16


class Case(NamedTuple):
    """A `forward` of two inputs, and sizes of those at which its shortcut may be wrong."""

    forward: object
    sizes: tuple[int, int]
    dtype: torch.dtype = torch.float32
    is_on_meta: bool = False


def skipped_window(chance, is_wrong):
    window = chance.choice([12, 48, 64, 200, 1000])

    def forward(self, q, k):
        scores = q @ k.T / WIDTH
        if q.shape[0] > 1 or not is_wrong:
            gap = torch.arange(q.shape[0])[:, None] + k.shape[0] - q.shape[0]
            scores = scores.masked_fill(gap - torch.arange(k.shape[0]) >= window, -1e9)
        return (scores if q.shape[0] > 1 else scores * 1).softmax(-1) @ k

    return Case(forward, (1, 2 * window))


def window_of_the_shortcut(chance, is_wrong):
    window = chance.choice([20, 64, 300])

    def forward(self, x, past):
        if x.shape[0] == 1:
            return x + past[-window:].sum(0) + (0 if is_wrong else past[:-window].sum(0))
        return x + past.sum(0)

    return Case(forward, (1, window + 9))


def further_question(chance, is_wrong):
    number = chance.choice([7, 19, 50, 130])
    question, size = chance.choice(
        [
            (lambda past: past.shape[0] > number, number + 5),
            (lambda past: past.size(0) == number, number),
            (lambda past: past.shape[0] % number == 0, 2 * number),
            (lambda past: past.shape[0] * 2 + 1 >= number * 2, number + 1),
            (lambda past: len(past) > 40, 41),
        ]
    )

    def forward(self, x, past):
        if x.shape[0] == 1 and question(past):
            return x * (2 if is_wrong else 1) + past.sum(0)
        return x + past.sum(0)

    return Case(forward, (1, size))


def two_small_sizes(chance, is_wrong):
    sizes = chance.choice([(1, 1), (1, 0), (0, 1)])

    def forward(self, x, y):
        is_small = x.shape[0] == sizes[0] and y.shape[0] == sizes[1]
        return x.sum(0) + y.sum(0) + (1 if is_small and is_wrong else 0)

    return Case(forward, sizes)


def truth_of_a_size(chance, is_wrong):
    def forward(self, x, y):
        return x.sum(0) + y.sum(0) + (1 if x.shape[0] else 1 + 4 * is_wrong)

    return Case(forward, (0, chance.randrange(2, 9)))


def centred(x, is_wrong):
    return x - x.mean(0) if x.shape[0] > 1 else x * is_wrong


def meta_floats(chance, is_wrong):
    depth = chance.randrange(1, 4)

    def forward(self, x, y):
        for _ in range(depth):
            y = self.up(y)
        gate = nn.functional.silu(self.gate(x) + y.mean(0))
        return x + self.down(gate * centred(self.up(x), is_wrong))

    return Case(forward, (1, 3), chance.choice([torch.bfloat16, torch.float32]), is_on_meta=True)


def meta_integers(chance, is_wrong):
    def forward(self, x, y):
        return centred(x, is_wrong) @ self.quantized.float() + y.sum(0)

    return Case(forward, (1, chance.randrange(2, 9)), is_on_meta=True)


KINDS = (
    *(skipped_window, window_of_the_shortcut, further_question, two_small_sizes),
    *(truth_of_a_size, meta_floats, meta_integers),
)


def built(case, device):
    with torch.device(device):
        model = module(
            case.forward, quantized=torch.randint(1, 9, (WIDTH, WIDTH), dtype=torch.int8)
        )
        for name in "up", "gate", "down":
            model.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False, dtype=case.dtype))
    return model.requires_grad_(False)


@pytest.mark.parametrize("seed", range(max(SEEDS, 2 * len(KINDS))))
def test_a_wrong_size_is_refused_and_a_right_one_is_taken(seed):
    chance, is_wrong = random.Random(seed), seed // len(KINDS) % 2
    case = KINDS[seed % len(KINDS)](chance, is_wrong)
    model = built(case, "cpu")
    example, args = ([t(n, WIDTH).to(case.dtype) for n in x] for x in ((4, 9), case.sizes))
    # Before 2.9, dynamo fixes a size whose truth is asked for.
    is_strict = chance.random() < 0.5 and RELEASE >= (2, 9)
    options = {"dynamic_shapes": ({0: "m"}, {0: "n"}), "strict": is_strict}
    run = export(
        built(case, "meta" if case.is_on_meta else "cpu"), tuple(example), **options
    ).module()
    run.load_state_dict(model.state_dict(), assign=True, strict=False)
    if is_wrong:
        with pytest.raises(shim.StructureError, match="refuses these sizes"):
            run(*args)
    else:
        assert_same(run(*args), model(*args), rtol=2e-2, atol=2e-2)
