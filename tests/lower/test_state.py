"""Whatever a program does to its buffers, compiled code keeps them as eager does."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.export import export

import shim

from ..support import assert_same, module, only_on, slow, t


def assert_keeps_state(model, check=False):
    program = export(copy.deepcopy(model), (t(4),), strict=False)
    run = shim.compile_iree(program, target="generic", check=check).main
    for x in t(4), t(4), t(4):
        assert_same(run(x), model(x), rtol=1e-4, atol=1e-4)
        assert_same(run._state(), dict(model.named_buffers()), rtol=1e-4, atol=1e-4)


@pytest.mark.mends("stored-state", fails="not close|Cannot store|KeyError|cannot import")
def test_buffers_that_are_given_an_input_only_written_swapped_or_of_bools():
    def forward(self, x):
        before = self.last + self.one
        self.last.copy_(x)
        self.unread.copy_(x.abs())
        old = self.one.clone()
        self.one.copy_(self.other)
        self.other.copy_(old)
        return before + self.seen.logical_or_(x > 0)

    state = {name: t(4) for name in ("last", "unread", "one", "other")}
    assert_keeps_state(module(forward, seen=torch.zeros(4, dtype=torch.bool), **state), check=True)


@only_on("2.6", because="releases that export a write to a view of another buffer")
def test_a_buffer_that_views_another_is_refused_by_name():
    whole = torch.zeros(8)
    model = module(lambda self, x: self.part.add_(x) + self.whole[:4], whole=whole, part=whole[:4])
    with pytest.raises(shim.StructureError, match=r"(?s)part.*whole|whole.*part"):
        shim.compile_iree(export(model, (t(4),), strict=False))


@pytest.mark.mends("bfloat16-weights", fails="failed to verify")
def test_a_small_table_of_bfloat16():
    model, tokens = nn.Embedding(10, 8).bfloat16().requires_grad_(False), torch.tensor([1, 7, 3])
    run = shim.compile_iree(export(model, (tokens,)), target="generic", check=False).main
    assert_same(run(tokens), model(tokens))


@pytest.mark.mends("constant-scatters", fails="not close|cannot compile")
def test_a_scatter_into_a_constant():
    model = module(lambda self, x: self.table.scatter(0, x.topk(2).indices, x[:2]), table=t(4))
    assert_keeps_state(model)

    def into_two_equal_ones(self, k, v):
        keys, values = (torch.arange(k.shape[0])[:, None, None] + torch.ones(2, 8) for _ in "kv")
        keys[:, :1] = k * 2
        values[:, :1] = v * 3
        return keys @ values.mT

    args = t(5, 1, 8), t(5, 1, 8)
    program = export(module(into_two_equal_ones), args, dynamic_shapes={0: "n"}, strict=False)
    run = shim.compile_iree(program, target="generic", check=False).main
    assert_same(run(*args), into_two_equal_ones(None, *args), rtol=1e-4, atol=1e-4)


def test_a_write_to_a_buffer_that_has_just_been_filled():
    def forward(self, x):
        self.rows.zero_().index_copy_(0, x.argmax()[None], x[:1])
        self.slices.zero_()[1:3].copy_(x[:2])
        return x + self.rows.sum() + self.slices.sum()

    assert_keeps_state(module(forward, rows=t(4), slices=t(4)))


STEPS = (
    lambda one, other, x: one.copy_(x),
    lambda one, other, x: one.copy_(other),
    lambda one, other, x: one.add_(x),
    lambda one, other, x: one.mul_(other.tanh()),
    lambda one, other, x: one.zero_(),
    lambda one, other, x: one[1:3].copy_(x[:2]),
    lambda one, other, x: one.copy_(one.flip(0)),
    lambda one, other, x: one.index_copy_(0, x.argmax()[None], other[:1].clone()),
    lambda one, other, x: one.masked_fill_(x > 0, 2.0),
    lambda one, other, x: one.sum(),
)


def random_model(seed):
    chance = random.Random(seed)
    steps = [(chance.choice(STEPS), chance.sample("abc", 2)) for _ in range(chance.randint(2, 6))]

    def forward(self, x):
        total = x
        for step, names in steps:
            total = total + step(*(getattr(self, name) for name in names), x).sum()
        return total

    return module(forward, a=t(4), b=t(4), c=t(4))


@pytest.mark.parametrize(
    "seed", [6, 8, 34, 81, *(pytest.param(x, marks=slow) for x in range(9, 33))]
)
def test_random_programs_with_state(seed):
    assert_keeps_state(random_model(seed))
