import functools

import pytest
import torch
from torch.export import export

import shim

from ..support import BOTH_MODES, assert_runs, bounds, dim, input_sizes, module, t, two

pytestmark = pytest.mark.each_release


@pytest.mark.mends("keyword-bounds", fails=r"assert \[9, 50\]")
def test_keywords_keep_their_bounds():
    few, many = {0: dim("few", max=9)}, {0: dim("many", max=50)}
    for strict in BOTH_MODES:
        for shapes in ({"x": few, "y": many}, (few, many)):
            kwargs = {"y": t(4, 5), "x": t(4, 3)}
            program = export(two(), (), kwargs, dynamic_shapes=shapes, strict=strict)
            assert [shape[1] for shape in input_sizes(program)] == [5, 3]
            assert [bounds(program, index, 0).upper for index in (0, 1)] == [50, 9]


@pytest.mark.behaviour
def test_star_kwargs_between_named_keywords(strict):
    model = module(lambda self, x, y, **extra: (x * 2, y + 1, extra["a"] - 1, extra["b"] * 3))
    kwargs = {"b": t(4), "y": t(4), "a": t(4)}
    shapes = {name: {0: dim(name, max=10 + index)} for index, name in enumerate("xbya")}
    program = export(model, (t(4),), kwargs, dynamic_shapes=shapes, strict=strict)
    assert [bounds(program, index, 0).upper for index in range(4)] == [10, 11, 12, 13]
    assert_runs(program, model, t(10), a=t(13), b=t(11), y=t(12))


@pytest.mark.mends("partial-forward", fails="missing a required argument")
def test_a_forward_that_is_a_partial():
    model = module(lambda _, latent, step: latent + step)
    inner, feed = model.forward, {"latent": t(3), "step": t(1)}

    def hooked(module, *args, **kwargs):
        return inner(*args, **kwargs) * 2

    model.forward = functools.update_wrapper(functools.partial(hooked, model), hooked)
    before = dict(vars(model.forward))
    program = export(model, (), feed, dynamic_shapes={0: torch.export.Dim.STATIC}, strict=False)
    assert_runs(program, model, **feed)
    assert vars(model.forward) == before


def test_an_argument_that_a_hook_supplies_is_refused_by_name_until_it_has_a_default():
    def hooked(forward):
        model = module(forward)
        model.register_forward_pre_hook(lambda _, args: (*args, 2))
        return model

    with pytest.raises(shim.StructureError, match=r"'scale'.*pre-hooks"):
        export(hooked(lambda _, x, scale: x * scale), (t(3),), strict=False)
    model = hooked(lambda _, x, scale=1: x * scale)
    assert_runs(export(model, (t(3),), strict=False), model, t(3))
