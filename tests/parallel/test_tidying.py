"""A rank's graph has the model's own operators, and not the views that DTensor puts around them."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.export import export

import shim

from ..support import assert_same, module, only_on, t
from .ranks import on_each_rank

pytestmark = only_on("2.7", because="`src_data_rank`, which shards under a fake process group")


def ranks_and_whole(forward, x):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def whole():
        torch.manual_seed(0)
        model = module(forward)
        model.up, model.down = nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)
        return model

    def one(rank):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        mesh = init_device_mesh("cpu", (2,))
        return export(parallelize_module(whole(), mesh, plan, src_data_rank=None), (x,))

    return on_each_rank(one), whole()


def test_a_projection_of_a_batch_is_one_linear():
    x = t(2, 3, 8)
    ranks, whole = ranks_and_whole(lambda self, x: self.down(self.up(x).relu()), x)
    assert [node.target for node in ranks[0].graph.nodes].count(torch.ops.aten.linear.default) == 2
    assert_same(shim.link(ranks).module()(x), whole(x))


def test_a_view_that_is_transposed_in_place_stays_apart_from_its_base():
    def forward(self, x):
        base = self.down(self.up(x))
        view = base.view(base.shape)
        view.transpose_(0, 1)
        return base + 1, view + 1

    x = t(2, 3, 8)
    ranks, whole = ranks_and_whole(forward, x)
    assert_same(shim.link(ranks).module()(x), whole(x))
