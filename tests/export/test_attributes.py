import pytest
import torch
from torch.export import export

from ..support import Sharded, assert_runs, module, only_on, register, t


@register
class Checked(Sharded):
    """Like sharktank's tensors, it looks at its shards when it is built."""

    def __init__(self, shards, layout=None):
        super().__init__(shards, layout)
        self.shape = self.shards[0].shape


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = Checked([t(3), t(3)])
        self.last = t(3)

    def forward(self, x):
        return x * self.weight.shards[0] + self.weight.shards[1]


class Assigns(Scale):
    def forward(self, x):
        self.last = x * 2
        return x + 1


@pytest.mark.mends("node-attributes", fails="'NoneType' object has no attribute 'shape'")
def test_sharded_weight_as_an_attribute():
    model = Scale()
    assert_runs(export(model, (t(3),), strict=False), model, t(3))


@only_on("2.4", "2.7", because="the check that node-attributes wraps")
def test_an_assigned_tensor_is_still_refused():
    model = Assigns()
    weight, last = model.weight, model.last
    with pytest.raises(ValueError, match=r"self\.last"):
        export(model, (t(3),), strict=False)
    assert model.weight is weight
    assert model.last is last


@only_on("2.7", because="non-strict exports that keep a write in place")
def test_a_buffer_that_is_written_through_a_list_decomposes():
    model = module(lambda self, x: self.listed[0].add_(x)[0] + self.total, total=torch.zeros(1))
    model.listed = [model.total]
    run = export(model, (torch.ones(1),), strict=False).run_decompositions().module()
    assert [run(torch.ones(1)).item() for _ in range(2)] == [2, 4]
