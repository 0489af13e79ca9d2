import functools

import pytest
import torch
from torch.export import Dim, export
from torch.testing._internal.two_tensor import TwoTensor

import shim

from ..support import (
    BOTH_MODES,
    Split,
    assert_runs,
    bounds,
    dim,
    dynamic_axes,
    input_sizes,
    module,
    only_on,
    reloaded,
    t,
    two,
)

pytestmark = pytest.mark.each_release


class Positions(torch.nn.Module):
    """Its sequence axis is bounded by a table, so an unbounded `Dim` fails."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", t(1, 32))

    def forward(self, x):
        return x + self.table[:, : x.shape[1]]


@pytest.mark.mends("named-axes", fails="Unexpected (dimension|item)")
def test_a_string_names_a_dim():
    for strict in BOTH_MODES:
        shapes = ({0: "batch"}, ("batch", "sequence length"))
        program = export(two(), (t(4, 3), t(4, 5)), dynamic_shapes=shapes, strict=strict)
        assert dynamic_axes(program) == [{0}, {0, 1}]
        assert len(program.range_constraints) == 2
        for each in (program, reloaded(program), program.run_decompositions()):
            assert_runs(each, two(), t(7, 3), t(7, 9))
            with pytest.raises(shim.StructureError):
                each.module()(t(7, 3), t(6, 9))


@pytest.mark.mends("dim-hints", fails="no attribute '(STATIC|DYNAMIC)'")
def test_hints_beside_a_named_dim():
    model = module(lambda self, x, y: torch.cat([x, y], dim=1) @ torch.ones(8, 2))
    for strict in BOTH_MODES:
        shapes = ((dim(max=20), Dim.STATIC), (Dim.DYNAMIC, Dim.AUTO))
        program = export(model, (t(4, 3), t(4, 5)), dynamic_shapes=shapes, strict=strict)
        assert dynamic_axes(program) == [{0}, {0}]
        assert bounds(program, 1, 0).upper == 20
        assert_runs(program, model, t(7, 3), t(7, 5))


@pytest.mark.mends("hint-bounds", fails="'_DimHint' object is not callable")
def test_hint_with_bounds():
    for strict in BOTH_MODES:
        shapes = ({0: Dim.AUTO(min=3, max=9)}, {0: Dim.DYNAMIC(max=12)})
        program = export(two(), (t(4), t(5)), dynamic_shapes=shapes, strict=strict)
        assert (bounds(program, 0, 0).lower, bounds(program, 0, 0).upper) == (3, 9)
        assert bounds(program, 1, 0).upper == 12
        with pytest.raises(shim.StructureError):
            program.module()(t(10), t(5))


@only_on("2.5", because="torch's own AUTO")
def test_torchs_own_hints_are_used():
    with shim.disabled():
        stock = Dim.AUTO
    assert Dim.AUTO is stock


@pytest.mark.parametrize("hinted", [False, True], ids=["string", "AUTO"])
def test_the_range_is_the_widest_that_the_model_allows(strict, hinted):
    model, shapes = Positions(), {"x": {0: dim(), 1: Dim.AUTO if hinted else "seq"}}
    program = export(model, (t(4, 5),), dynamic_shapes=shapes, strict=strict)
    assert bounds(program, 0, 1).upper in (31, 32)  # a slice of the whole table is another branch
    assert_runs(program, model, t(3, 31))


def test_a_string_and_a_dim_of_one_name_are_one_size(strict):
    shapes = ({0: "batch"}, {0: dim("batch", max=9)})
    program = export(two(), (t(4), t(4)), dynamic_shapes=shapes, strict=strict)
    assert bounds(program, 0, 0).upper == 9
    assert len(program.range_constraints) == 1


def test_one_name_takes_the_narrower_range(strict):
    model = module(lambda self, x, y: (x * 2, y + 1 if y.shape[0] <= 10 else y))
    program = export(model, (t(4), t(4)), dynamic_shapes={0: "n"}, strict=strict)
    assert bounds(program, 0, 0).upper == 10


def test_sizes_that_the_model_relates(strict):
    model = module(lambda self, x, y, z: (torch.cat([x, x]) + y, x[1:] + z))
    shapes = ({0: "n"}, {0: "twice"}, {0: Dim.AUTO})
    program = export(model, (t(5), t(10), t(4)), dynamic_shapes=shapes, strict=strict)
    assert_runs(program, model, t(7), t(14), t(6))
    assert_runs(reloaded(program), model, t(7), t(14), t(6))


def test_a_hinted_size_that_is_the_sum_of_two(strict):
    model = module(lambda self, past, new, mask: torch.cat([past, new]) * mask)
    program = export(model, (t(5), t(3), t(8)), dynamic_shapes=[{0: Dim.AUTO}] * 3, strict=strict)
    assert_runs(program, model, t(5), t(3), t(8))
    assert_runs(program, model, t(2), t(9), t(11))


def test_a_named_size_that_is_the_sum_of_two(strict):
    model = module(lambda self, past, new, mask: torch.cat([past, new]) * mask)
    shapes = ({0: "past"}, {0: "new"}, {0: "total"})
    program = export(model, (t(5), t(3), t(8)), dynamic_shapes=shapes, strict=strict)
    assert_runs(reloaded(program), model, t(2), t(9), t(11))


@pytest.mark.mends("unread-inputs", fails=r"assert \[\{0\}, set\(\)\]|the model fixes it")
def test_a_shard_that_forward_does_not_read():
    model, args = module(lambda self, x: x.shards[0] * 2), (Split([t(4), t(4)]),)
    for each in (dim(), Dim.AUTO):
        program = export(model, args, dynamic_shapes=(({0: each}, {0: each}),), strict=True)
        assert dynamic_axes(program) == [{0}, {0}]


@pytest.mark.parametrize("named", [dim(), "batch"], ids=["Dim", "string"])
def test_an_unread_shard_stays_dynamic_in_derived_programs(named):
    model = module(lambda self, x: x.shards[0] * 2)
    program = export(model, (Split([t(4), t(4)]),), dynamic_shapes={0: named}, strict=True)
    for each in (reloaded(program), program.run_decompositions()):
        assert_runs(each, model, Split([t(6), t(6)]))


def test_a_named_axis_that_the_model_fixes(strict):
    with pytest.raises(ValueError, match="input: axis 1 is 'width', but the model fixes it at 3"):
        export(torch.nn.Linear(3, 2), (t(4, 3),), dynamic_shapes=({1: "width"},), strict=strict)


def test_dynamic_on_an_axis_that_the_model_fixes(strict):
    with pytest.raises(Exception, match=r"axis 1|(size\(\)|shape)\[1\]"):
        export(torch.nn.Linear(3, 2), (t(4, 3),), dynamic_shapes=({1: Dim.DYNAMIC},), strict=strict)


def test_the_line_that_fixes_an_axis_is_named(strict):
    model = module(lambda self, x: sum(x[place] for place in range(x.shape[0])))
    line = f"test_dims.py:{model.forward.__code__.co_firstlineno}"
    for each in ("n", dim(), Dim.DYNAMIC):
        with pytest.raises(Exception, match=f"fixes .* at 3, at .*{line}"):
            export(model, (t(3),), dynamic_shapes=({0: each},), strict=strict)


def test_a_named_dim_on_a_subclass_is_dynamic_or_refused(strict):
    args = (TwoTensor(t(4, 3), t(4, 3)),)
    attempt = functools.partial(export, torch.nn.ReLU(), args, strict=strict)
    attempt = functools.partial(attempt, dynamic_shapes=({0: dim()},))
    try:
        with shim.disabled():
            expected = None if dynamic_axes(attempt()) == [{0}] else shim.StructureError
    except Exception as stocks:  # some releases export no subclass at all
        expected = type(stocks)
    if expected:
        with pytest.raises(expected):
            attempt()
    else:
        assert dynamic_axes(attempt()) == [{0}]


def test_axes_that_are_equal_by_chance_stay_apart(strict):
    program = export(two(), (t(4), t(4)), dynamic_shapes={0: Dim.AUTO}, strict=strict)
    assert_runs(program, two(), t(5), t(6))


def test_a_named_dim_beside_a_hint_is_still_checked(strict):
    shapes = {"x": {0: Dim.AUTO, 1: dim("seq", max=64)}}
    with pytest.raises(Exception, match=r"Constraints violated \(seq\)"):
        export(Positions(), (t(4, 5),), dynamic_shapes=shapes, strict=strict)


def test_a_size_as_a_dim(strict):
    program = export(two(), (t(4, 3), t(5)), dynamic_shapes=((dim(), 3), (5,)), strict=strict)
    assert input_sizes(program)[1] == (5,)
    assert dynamic_axes(program) == [{0}, set()]


def test_the_model_is_traced_once():
    runs = []
    model = module(lambda self, x: runs.append(1) or x @ torch.ones(3, 2))
    export(model, (t(4, 3),), strict=False)
    once = len(runs)
    export(model, (t(4, 3),), dynamic_shapes=(("batch", Dim.AUTO),), strict=False)
    assert len(runs) == 2 * once
