"""A program is right at a size or refuses it, by every way to call it."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import shim
from shim._calls.sizes.replay import Replay

from ..support import (
    BOTH_MODES,
    ROUTES,
    assert_same,
    dim,
    module,
    t,
    two,
)

pytestmark = pytest.mark.each_release


def runs(program, but=""):
    return [make(program) for name, make in ROUTES.items() if name != but]


def line_of(model):
    return f"test_contract.py:{model.forward.__code__.co_firstlineno}"


@pytest.mark.mends("size-contract", fails="DID NOT RAISE|Guard failed")
def test_a_branch_on_a_size_is_required_by_every_route():
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 == 0 else x * 3)
    for strict in BOTH_MODES:
        for run in runs(export(model, (t(6),), dynamic_shapes=({0: Dim.AUTO},), strict=strict)):
            assert_same(run(x := t(8)), model(x))
            with pytest.raises(shim.StructureError, match=f"x: axis 0 is 7, .*{line_of(model)}"):
                run(t(7))


@pytest.mark.parametrize(
    ("condition", "holds", "fails"),
    [
        (lambda m, n: m != 40, (41, 3), (40, 3)),
        (lambda m, n: m + n < 100, (50, 49), (50, 50)),
        (lambda m, n: m * 0.5 < 4.2, (8, 3), (9, 3)),
    ],
    ids=["hole", "sum", "float"],
)
def test_other_decisions(strict, condition, holds, fails):
    model = module(lambda self, x, y: x * 2 if condition(x.shape[0], y.shape[0]) else x * 3)
    program = export(model, (t(6), t(4)), dynamic_shapes=({0: "m"}, {0: "n"}), strict=strict)
    for run in runs(program):
        args = tuple(map(t, holds))
        assert_same(run(*args), model(*args))
        with pytest.raises(shim.StructureError, match="'m'"):
            run(*map(t, fails))


@pytest.mark.behaviour
def test_a_convnet_takes_odd_sizes(strict):
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, shapes = nn.Sequential(*layers).eval(), ((Dim.AUTO, None, Dim.AUTO, Dim.AUTO),)
    program = export(model, (t(3, 2, 12, 8),), dynamic_shapes=shapes, strict=strict)
    for run in runs(program, but="decomposed"):
        assert_same(run(x := t(1, 2, 7, 13)), model(x))


def test_what_an_operator_asks_about_one_does_not_bind():
    model = module(lambda self, x, key: x @ key.mT @ key)
    program = export(model, (t(3, 1, 8), t(3, 5, 8)), dynamic_shapes={0: "batch"}, strict=False)
    assert_same(program.module()(x := t(1, 1, 8), key := t(1, 5, 8)), model(x, key))


def test_a_table_takes_its_full_length_and_no_more(strict):
    model = module(lambda self, x: x * self.table[:, : x.shape[0]].contiguous(), table=t(2, 24))
    program = export(model, (t(6),), dynamic_shapes=({0: "seq"},), strict=strict)
    for run in runs(program, but="decomposed"):
        assert_same(run(x := t(24)), model(x))
        with pytest.raises(shim.StructureError, match=r"\('seq'\) is 25, where aten.slice"):
            run(t(25))


def test_a_shape_that_the_model_read_is_required(strict):
    model = module(lambda self, x: x.sum() / x[None, ..., :4].shape[1])
    for run in runs(export(model, (t(6),), dynamic_shapes=({0: "n"},), strict=strict)):
        assert_same(run(x := t(9)), model(x))
        with pytest.raises(shim.StructureError, match=r"x: axis 0 \('n'\) is 3, where"):
            run(t(3))


def test_a_refusal_names_the_argument_the_dim_the_size_and_the_bound():
    program = export(two(), (t(4, 3), t(4)), dynamic_shapes={0: dim("seq", max=16)})
    refusals = {
        "x: axis 0 ('seq') is 17; the program takes at most 16": (t(17, 3), t(17)),
        "y: axis 0 ('seq') is 1; the program takes seq = 5": (t(5, 3), t(1)),
        "x: axis 1 is 2; the program takes only 3": (t(5, 2), t(5)),
        "y: the program takes 1 axis, the call has 2": (t(5, 3), t(5, 1)),
    }
    for run in runs(program):
        for message, args in refusals.items():
            with pytest.raises(shim.StructureError, match=re.escape(message)):
                run(*args)


def test_a_refusal_is_of_the_class_that_torch_raises():
    program = export(two(), (t(4), t(4)), dynamic_shapes={0: dim(max=16)})
    with shim.disabled(), pytest.raises((RuntimeError, AssertionError)) as stock:
        program.module()(t(17), t(17))
    with pytest.raises(stock.type):
        program.module()(t(17), t(17))


def test_the_contract_outlives_compiling_and_exporting_again():
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 == 0 else x * 3)
    run = export(model, (t(6),), dynamic_shapes=({0: "n"},)).module()
    again = export(run, (t(6),), dynamic_shapes=({0: "n"},), strict=False).module()
    for each in (again, torch.compile(run, backend="eager", dynamic=True)):
        assert_same(each(x := t(8)), model(x))
        with pytest.raises(shim.StructureError, match="is 7"):
            each(t(7))


def test_the_graph_is_replayed_once_and_only_outside_torchs_guards(monkeypatch):
    """On every release, tracing assumes that the slice is not the whole table."""
    model = module(lambda self, x: x * self.table[:, : x.shape[0]].contiguous(), table=t(2, 24))
    run, replays = export(model, (t(6),), dynamic_shapes=({0: "seq"},)).module(), []
    monkeypatch.setattr(Replay, "first_difference", lambda _, sizes, *__: replays.append(sizes))
    for size in (5, 9, 24, 24, 23):
        run(t(size))
    assert replays == [((24,),)]


def test_verdicts_are_bounded_and_right_between_threads():
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 == 0 else x * 3)
    run, sizes = export(model, (t(6),), dynamic_shapes=({0: "n"},)).module(), range(2, 1200)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(run, torch.ones(size)) for size in sizes]
    assert [bool(call.exception()) for call in calls] == [size % 2 == 1 for size in sizes]
    assert run.forward.check.sizes.refusal.cache_info().currsize < len(sizes)
