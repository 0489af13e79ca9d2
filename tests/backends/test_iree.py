"""`compile_iree`: compiled code is called like the model."""

import functools
import re

import pytest
import torch
from iree.turbine import aot

import shim

from ..support import Pair, Split, assert_same, dim, module, t


def block(self, image, *, time, scale=2):
    return {"sum": Pair(image.shards[0] + time, image.shards[1] * scale), "sign": [time > 0]}


def call(batch):
    return (Split([t(batch, 3), t(batch, 3).half()]),), {"time": t(batch, 3)}


@pytest.fixture(scope="module")
def compiled():
    (args, kwargs), devices = call(2), {"image": [0, 1], "time": 0}
    options = {"dynamic_shapes": {0: dim(max=16)}, "arg_device": devices}
    return shim.compile_iree(aot.export(module(block), args=args, kwargs=kwargs, **options))


def test_takes_and_gives_the_models_structures(compiled):
    (image,), kwargs = call(5)
    assert_same(compiled.main(image=image, **kwargs), module(block)(image, **kwargs))
    assert len(shim.verify(module(block), compiled.main, *call(2))) > 3
    assert isinstance(compiled.binary, bytes)


@pytest.mark.parametrize(
    ("time", "message"),
    [
        (t(3, 3), "time: axis 0 ('batch') is 3; the program takes batch = 6"),
        (t(6, 3).double(), "time: the program takes torch.float32, the call has torch.float64"),
        ([t(6, 3)], "time: the program takes 1 value, the call has a list"),
    ],
    ids=["size", "dtype", "structure"],
)
def test_a_call_is_checked(compiled, time, message):
    with pytest.raises(shim.StructureError, match=re.escape(message)):
        compiled.main(*call(6)[0], time=time)


class Projection(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3)

    def forward(self, x):
        return self.linear(x)


def step(model, x, cache):
    cache["sum"].add_(x.sum(0))
    return model(x)


def test_a_builders_function_with_an_archive_writes_its_input(tmp_path):
    model = Projection().requires_grad_(False)
    aot.externalize_module_parameters(model)
    aot.save_module_parameters(tmp_path / "weights.irpa", model)
    builder, example = aot.FxProgramsBuilder(model), (t(4, 3), {"sum": torch.zeros(3)})
    builder.export_program(step, args=example, dynamic_shapes={"x": {0: "batch"}})
    compiled = shim.compile_iree(aot.export(builder), parameters=tmp_path / "weights.irpa")
    x, cache = t(7, 3), {"sum": torch.ones(3)}
    assert_same(compiled.step(x, cache), model(x))
    assert_same(cache, {"sum": 1 + x.sum(0)})
    assert len(shim.verify(functools.partial(step, model), compiled.step, example)) > 3


def test_a_failure_names_the_operator_and_the_line():
    model = module(lambda self, x: torch.special.i0e(x).lgamma())
    with pytest.raises(RuntimeError, match=r"test_iree.py:\d+.*torch\.(aten|operator)"):
        shim.compile_iree(aot.export(model, args=(t(3),)))


def test_flags_reach_the_compiler():
    with pytest.raises(RuntimeError, match="no-such-flag"):
        shim.compile_iree(aot.export(torch.nn.ReLU(), args=(t(3),)), flags=["--no-such-flag"])
