"""Simple writes are made functional without a trace, and all others are left to torch."""

import copy

import pytest
import torch
from torch.export import export

from shim._iree.lower.in_place import without_writes

from ..support import assert_same, module, only_on, t

pytestmark = only_on("2.6", because="releases whose programs keep their writes")


def updates_a_cache(self, x):
    at = self.count + torch.arange(2)
    self.count.add_(2)
    return self.cache.index_copy_(0, at, x[:2]).sum(0) + self.count


def writes_twice(self, x):
    before = self.cache * 1
    self.cache.mul_(0.5).add_(x[0])
    return before, self.cache


def writes_to_a_temporary(self, x):
    y = (x * 2).view(-1)
    before = y + 1
    y.clamp_(max=0.5)
    return before, y[:3] * 3


def writes_to_a_projection(self, x):
    return torch.nn.functional.linear(x, self.cache).relu_(), x * 2


def reads_an_earlier_view(self, x):
    y = x * 2
    row = y[0]
    y.add_(1)
    return row * 1


def writes_through_a_view(self, x):
    y = x * 2
    y[0].add_(1)
    return y


def writes_through_an_undeclared_view(self, x):
    y = x * 2
    torch.broadcast_tensors(x[None] + 1, y)[1].add_(1)
    return y


def writes_to_part_of_a_buffer(self, x):
    self.cache[0].add_(x[0])
    return x * 2


def writes_to_an_input(self, x):
    return x.add_(1) * 2


def keeps_a_narrower_dtype(self, x):
    return (x * 2).half().add_(x)


def exported(forward):
    model = module(forward, cache=t(8, 3), count=torch.tensor(0))
    return model, export(copy.deepcopy(model), (t(4, 3),), strict=False)


@pytest.mark.parametrize(
    "forward", [updates_a_cache, writes_twice, writes_to_a_temporary, writes_to_a_projection]
)
def test_simple_writes_give_the_models_results_and_state(forward):
    model, program = exported(forward)
    functional = without_writes(program)
    calls = [node.target for node in functional.graph.nodes if hasattr(node.target, "_schema")]
    assert not any(each._schema.is_mutable for each in calls)
    run = functional.module()
    for x in t(4, 3), t(4, 3):
        assert_same(run(x), model(x))
        assert_same([run.cache, run.count], [model.cache, model.count])


@pytest.mark.parametrize(
    "forward",
    [
        reads_an_earlier_view,
        writes_through_a_view,
        writes_through_an_undeclared_view,
        writes_to_part_of_a_buffer,
        writes_to_an_input,
        keeps_a_narrower_dtype,
    ],
)
def test_other_writes_are_left_to_torch(forward):
    assert without_writes(exported(forward)[1]) is None
