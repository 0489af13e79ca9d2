import torch
from toy_models import Attend


def inputs(past):
    return torch.rand(1, 8), (torch.rand(past, 8), torch.rand(past, 8))


def test_the_cache_may_grow():
    model = Attend()
    past = torch.export.Dim("past", max=64)
    shapes = {"x": None, "cache": [{0: past}, {0: past}]}
    program = torch.export.export(model, inputs(5), dynamic_shapes=shapes)
    longer = inputs(9)
    torch.testing.assert_close(program.module()(*longer), model(*longer))
