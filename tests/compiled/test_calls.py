"""`compile_iree`: compiled code is called like the model."""

import functools
import re
import sys
import time

import pytest
import torch
from iree.turbine import aot
from torch.export import Dim, export

import shim
from shim import _progress as progress
from shim._iree import targets
from shim._iree.run import compiler

from ..support import IREE, Pair, Split, assert_same, dim, module, only_on, t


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
    with pytest.raises(RuntimeError, match=r"cannot take aten\.[\w.]+, at .*test_calls.py:\d+"):
        shim.compile_iree(aot.export(model, args=(t(3),)))


def test_flags_reach_the_compiler():
    with pytest.raises(RuntimeError, match="no-such-flag"):
        shim.compile_iree(aot.export(torch.nn.ReLU(), args=(t(3),)), flags=["--no-such-flag"])


def test_doubles_inside_and_any_strides():
    model = module(lambda self, x: ((x.double() + 1e9) - 1e9).float())
    run = shim.compile_iree(export(model, (t(1),))).main
    assert_same(run(x := t(1, 6)[:, -1]), x, rtol=0, atol=1e-6)


@only_on("2.8", because="dynamic ints")
def test_a_large_int_is_not_cut():
    model, x = module(lambda self, x, k: x + k), torch.arange(2)
    run = shim.compile_iree(export(model, (x, 3), dynamic_shapes=(None, Dim.DYNAMIC))).main
    if IREE >= (3, 13):
        assert_same(run(x, 2**33), x + 2**33)
    else:
        with pytest.raises(shim.StructureError, match="k: is 8589934592"):
            run(x, 2**33)


@pytest.mark.skipif(IREE != (3, 9), reason="IREE 3.9 only: it warns of this stack frame")
def test_a_stack_frame_that_is_too_large_is_a_failure():
    model, shapes = module(lambda self, x: x.ne(0).cumsum(1)), {0: "batch", 1: "seq"}
    with shim.disabled("fused-scans"), pytest.raises(RuntimeError, match="stack frame"):
        shim.compile_iree(export(model, (t(3, 6),), dynamic_shapes=shapes), check=False)


def test_a_compiler_and_a_runtime_of_different_releases(monkeypatch):
    monkeypatch.setattr(compiler, "installed", lambda name: "3.9.0" if "comp" in name else "3.14.0")
    with pytest.raises(RuntimeError, match=r"compiler is 3\.9\.0 and its runtime 3\.14\.0"):
        shim.compile_iree(export(torch.nn.ReLU(), (t(3),)))


@pytest.mark.parametrize("flags", [[], targets.GENERIC.flags], ids=["none", "named"])
def test_shipped_code_is_compiled_when_it_is_first_read(monkeypatch, flags):
    seen, original = [], compiler.Compiler.compile

    def note(self, target):
        seen.append(target)
        return original(self, target)

    monkeypatch.setattr(compiler.Compiler, "compile", note)
    compiled = shim.compile_iree(export(torch.nn.ReLU(), (t(3),)), flags=flags, check=False)
    assert len(seen) == 1
    assert compiled.binary is compiled.binary
    assert (len(seen), seen[-1]) == ((1, targets.GENERIC) if flags else (2, targets.SHIPPED))


def test_a_long_phase_shows_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_SECONDS_ON_A_TERMINAL", 0.01)
    with progress.phase("compiling"):
        time.sleep(0.3)
    assert "\rshim: compiling, 0 s" in capsys.readouterr().err
