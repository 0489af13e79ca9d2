"""After an export, failed or not, the model works as before."""

import contextlib
import itertools
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch.export import export

from ..support import BOTH_MODES, assert_same, module, t


@pytest.fixture(autouse=True)
def own_hooks(monkeypatch):
    """Without the patch, a hook would stay for the tests that follow."""
    monkeypatch.setattr(torch.nn.modules.module, "_global_buffer_registration_hooks", OrderedDict())


def remembering(self, x):
    if not self.is_filled:
        self.memo["bias"], self.is_filled = self.table * 2, True
        self.last = x
    return x + self.memo["bias"]


@pytest.mark.mends("leaked-tracing", fails="Fake|Functional")
def test_no_fake_tensor_stays_in_the_model():
    failing = module(lambda self, x: x if x.sum() > 0 else -x)
    for strict, after in itertools.product(BOTH_MODES, (torch.nn.ReLU(), failing)):
        inner = module(remembering, table=torch.ones(3))
        inner.memo, inner.is_filled = {}, False
        with contextlib.suppress(Exception):
            export(torch.nn.Sequential(inner, after), (t(3),), strict=strict)
        stored = [*inner.memo.values(), getattr(inner, "last", t(3))]
        assert {type(each).__name__ for each in stored} == {"Tensor"}
        assert_same(inner(torch.ones(3)), torch.full((3,), 3.0))


@pytest.mark.parametrize("strict", BOTH_MODES)
def test_nor_in_a_plain_object_that_it_holds(strict):
    def forward(self, x):
        if not self.is_filled:
            self.cache.bias, self.is_filled = self.table * 2, True
        return x + self.cache.bias

    model = module(forward, table=torch.ones(3))
    model.cache, model.is_filled = SimpleNamespace(bias=None), False
    with contextlib.suppress(Exception):
        export(model, (t(3),), strict=strict)
    result = model(torch.ones(3))
    assert type(result) is torch.Tensor
    assert_same(result, torch.full((3,), 3.0))


def test_a_failed_export_leaves_no_hook_and_runs_the_model_once():
    calls = []

    def forward(self, x):
        calls.append(1)
        self.total = self.total + x
        return self.total if x.sum() > 0 else -x

    model = module(forward, total=torch.zeros(3))
    with pytest.raises(Exception, match=r"data-dependent|DataDependent"):
        export(model, (torch.ones(3),), strict=False)
    assert len(calls) == 1
    assert not torch.nn.modules.module._global_buffer_registration_hooks
    assert not model._forward_hooks
    assert_same(model(torch.ones(3)), torch.ones(3))
