"""Code that was written for one release, on the others."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim, export, unflatten

import shim

from ..support import (
    BOTH_MODES,
    assert_runs,
    assert_same,
    dim,
    module,
    only_on,
    reloaded,
    t,
)


def assert_exports_for_training():
    model = nn.Linear(3, 2)
    program = torch.export.export_for_training(model, (t(4, 3),), dynamic_shapes=({0: dim()},))
    assert_runs(program, model, t(6, 3))


@only_on("2.3", "2.10", because="the later releases have a row of their own")
@pytest.mark.mends("early-training", fails="no attribute 'export_for_training'")
def test_export_for_training_before_it_came():
    assert_exports_for_training()


@only_on("2.5", because="the earlier releases have a row of their own")
@pytest.mark.mends("late-training", fails="no attribute 'export_for_training'")
def test_export_for_training_after_it_went():
    assert_exports_for_training()


@only_on("2.3", "2.5", because="capture_pre_autograd_graph")
def test_capture_pre_autograd_graph_takes_an_int_and_a_hint():
    from torch._export import capture_pre_autograd_graph as capture

    model, x = module(lambda self, x, factor: x * factor), t(6)
    assert_same(capture(model, (x, 3))(x, 3), x * 3)
    assert_same(capture(nn.ReLU(), (t(4),), dynamic_shapes=({0: Dim.DYNAMIC},))(x), x.relu())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 2), nn.GELU())

    def forward(self, x, gain):
        return self.body(x) * gain


@pytest.mark.behaviour
def test_an_unflattened_or_loaded_module_exports_again_by_name():
    model, args, shapes = Scaled(), (t(4, 3), t(4, 1)), {"x": {0: dim()}, "gain": {0: dim()}}
    program = export(model, args, dynamic_shapes=shapes)
    for again in (unflatten(program), reloaded(program).module()):
        again = export(again, args, dynamic_shapes=shapes, strict=False)
        assert_runs(again, model, t(6, 3), gain=t(6, 1))


@pytest.mark.mends("module-paths", fails=r"L\[|SyntaxError")
def test_unflatten_after_strict_export_of_a_sequential():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Sequential(nn.ReLU(), nn.Linear(2, 2))), t(4, 3)
    run = unflatten(export(model, (x,), strict=True))
    assert [name for name, _ in run.named_modules()] == [name for name, _ in model.named_modules()]
    assert_same(run(x), model(x))


@dataclasses.dataclass
class Verdict:
    score: torch.Tensor


@pytest.mark.mends(
    "unknown-results", fails="^(?!.*StructureError)(?s:.*)(Verdict|AssertionError|unflatten)"
)
def test_a_result_of_an_unregistered_class_is_refused_by_its_path():
    model = module(lambda self, x: (x + 1, {"best": Verdict(x * 2)}))
    message = r"output\[1\]\['best'\]: Verdict is not registered; call .*register_dataclass"
    for strict in BOTH_MODES:
        with pytest.raises(shim.StructureError, match=message):
            export(model, (t(3),), strict=strict)
