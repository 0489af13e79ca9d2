"""A model on the meta device exports as the program that real weights would give."""

import pytest
import torch
from torch import nn
from torch.export import export

import shim

from ..support import assert_same, module, reloaded, saved, t


def attending():
    def forward(self, ids):
        x = self.embed(ids) + torch.arange(8, device=self.embed.weight.device)
        x = self.norm(x)[:, None]
        return self.head(nn.functional.scaled_dot_product_attention(x, x, x))

    model = module(forward)
    model.embed, model.norm, model.head = nn.Embedding(9, 8), nn.BatchNorm1d(2), nn.Linear(8, 9)
    model.head.weight = model.embed.weight
    return model.eval()


IDS = torch.tensor([[1, 2], [3, 4], [5, 6]])


@pytest.mark.mends("meta-weights", fails="meta|device")
def test_the_graph_is_that_of_real_weights():
    with torch.device("meta"):
        empty = attending()
    ours, real = (export(x, (IDS,), dynamic_shapes={0: "n"}) for x in (empty, attending()))
    assert str(ours.graph) == str(real.graph)
    assert str(ours.run_decompositions().graph) == str(real.run_decompositions().graph)
    assert all(each.is_meta for each in (*empty.parameters(), *ours.state_dict.values()))


def test_the_file_is_small_and_runs_only_once_it_has_weights(strict, caplog):
    real = nn.Linear(1024, 1024)
    empty = nn.Linear(1024, 1024, device="meta")
    empty.bias.data = torch.empty(2048, device="meta")[1024:]
    program, x = export(empty, (t(2, 1024),), strict=strict), t(2, 1024)
    assert len(saved(program).getvalue()) < 50_000
    run = reloaded(program).module()
    assert not caplog.text
    with pytest.raises(shim.StructureError, match="weight is on the meta device"):
        run(x)
    run.load_state_dict(real.state_dict(), assign=True)
    assert_same(run(x), real(x))


@pytest.mark.parametrize(("factor", "is_taken"), [(1, True), (2, False)])
def test_size_1_is_tried_on_random_weights(factor, is_taken):
    model = module(lambda self, x: self.inner(x) * (factor if x.shape[0] == 1 else 1))
    model.inner = nn.Linear(8192, 8192, device="meta")
    program = export(model, (t(3, 8192),), dynamic_shapes={0: "n"}, strict=False)
    (condition,) = shim.explain(program).conditions
    assert condition["compared_at"] == (["n == 1"] if is_taken else [])
    assert model.inner.weight.is_meta


def test_a_call_that_is_all_on_the_meta_device_is_untouched():
    model, x = nn.Linear(4, 2, device="meta"), torch.empty(3, 4, device="meta")
    assert export(model, (x,)).module()(x).is_meta
