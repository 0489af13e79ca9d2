import torch
from toy_models import Sum


def test_one_spec_for_all_shards():
    program = torch.export.export(Sum(), ([torch.ones(2), torch.ones(2)],), dynamic_shapes={0: "n"})
    assert program.module()([torch.ones(5), torch.ones(5)]).tolist() == [2] * 5
