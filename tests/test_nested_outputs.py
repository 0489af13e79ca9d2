"""Structures that torch keeps by itself. These tests hold it to that on every release."""

import pytest
import torch
from iree.turbine import aot
from torch._higher_order_ops.wrap import wrap
from torch.export import export

from .support import assert_same, module, only_on, t


def wrapped(self, x):
    return wrap(lambda y: [{"a": -y}, (y.sin(), y.cos())], x)


def branched(self, x):
    return torch.cond(
        x.sum() > 0,
        lambda y: {"a": y.sin(), "b": (y + 1, y * 2)},
        lambda y: {"a": y.cos(), "b": (y - 1, y * 3)},
        (x,),
    )


def filled(self, x):
    out = {}
    out["doubled"] = x * 2
    out["pair"] = (x + 1, x - 1)
    return out


@pytest.mark.parametrize(
    "forward",
    [wrapped, pytest.param(branched, marks=only_on("2.4", because="containers from cond")), filled],
)
def test_outputs_keep_their_structure(forward, strict):
    model = module(forward)
    run = export(model, (t(3),), strict=strict).module()
    for x in (torch.ones(3), -torch.ones(3)):
        assert_same(run(x), model(x))


# Neither turbine 3.1 nor 3.9 imports `cond`.
@pytest.mark.parametrize("forward", [wrapped, filled])
def test_turbine_returns_every_leaf(forward):
    output = aot.export(module(forward), args=(t(3),))
    output.verify()
    main = next(line for line in str(output.mlir_module).splitlines() if "@main" in line)
    assert main.partition("->")[2].count("vtensor<[3],f32>") == 3
