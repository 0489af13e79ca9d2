import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export

from ..support import (
    BOTH_MODES,
    Replicated,
    Sharded,
    assert_runs,
    dim,
    dynamic_axes,
    module,
    register,
    t,
    two,
)

pytestmark = pytest.mark.each_release


@pytest.mark.mends("aliased-examples", fails="not close")
def test_one_tensor_as_two_examples():
    model, example = module(lambda self, a, b: a - b), t(4, 3)
    for strict in BOTH_MODES:
        assert_runs(export(model, (example, example), strict=strict), model, t(4, 3), t(4, 3))


def test_replicas_of_one_tensor_take_their_own_specs(strict):
    model, example = module(lambda self, x: (x.shards[0] * 2, x.shards[1] + 1)), t(4, 3)
    replicas = Replicated([example, example])
    program = export(model, (replicas,), dynamic_shapes=([None, {0: dim()}],), strict=strict)
    assert dynamic_axes(program) == [set(), {0}]
    assert replicas.shards[1] is example


def test_a_weight_of_the_model_as_an_example(strict):
    model = torch.nn.Linear(3, 3)
    assert_runs(export(model, (model.weight,), strict=strict), model, t(3, 3))


def test_the_copy_keeps_strides_and_attributes():
    model, x = module(lambda self, x, y: x.sum() + y.contiguous().view(-1)), t(4, 6)[:, :3]
    for strict in BOTH_MODES:
        assert_runs(export(model, (x, x), strict=strict), model, x, x)
    model, x.scale = module(lambda self, x, y: x * y.scale), 3
    assert_runs(export(model, (x, x), strict=True), model, x, x)


def test_a_fake_tensor_as_two_examples(strict):
    model = module(lambda self, a, b: a - b)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(4, 3)
        program = export(model, (x, x), strict=strict)
    assert_runs(program, model, t(4, 3), t(4, 3))


@pytest.mark.mends("tensor-marks", fails="_dynamo_")
def test_export_leaves_no_marks_on_tensors():
    for strict in BOTH_MODES:
        x, y = t(4, 3), t(4, 5)
        torch._dynamo.mark_static(y, 1)
        before = copy.deepcopy([vars(x), vars(y)])
        export(
            two(), (x, y), dynamic_shapes=({0: getattr(Dim, "AUTO", dim())}, None), strict=strict
        )
        assert [vars(x), vars(y)] == before


def test_a_failed_export_leaves_no_marks(strict):
    x = t(4, 3)
    with pytest.raises(ValueError, match="the model fixes it"):
        export(torch.nn.Linear(3, 2), (x,), dynamic_shapes=({1: "width"},), strict=strict)
    assert vars(x) == {}


def overwrite(self, feed):
    feed["ids"] = feed["ids"] * 2
    return feed["ids"] + feed["mask"], feed


def add_key(self, feed):
    feed["sum"] = feed["ids"] + feed["mask"]
    return feed["sum"] * 2, feed


def remove_key(self, feed):
    return feed.pop("ids") - feed["mask"], feed


@pytest.mark.mends("mutated-containers", fails=r"assert (False|\[)")
def test_model_that_changes_its_dict_input():
    for strict in BOTH_MODES:
        for model in map(module, (overwrite, add_key, remove_key)):
            feed = {"ids": t(4), "mask": t(4)}
            before, shapes = dict(feed), (dict.fromkeys(feed, (dim(),)),)
            program = export(model, (feed,), dynamic_shapes=shapes, strict=strict)
            assert list(feed) == list(before)
            assert all(feed[key] is before[key] for key in before)
            fresh = {"ids": t(6), "mask": t(6)}
            torch.testing.assert_close(program.module()(dict(fresh)), model(fresh))


def test_model_that_changes_a_registered_input(strict):
    def forward(self, cache):
        cache.shards[0] = cache.shards[0] * 2
        return cache.shards[0] + 1

    @register
    class Cache(Sharded):
        def __init__(self, shards, layout=None):
            self.shards, self.layout = list(shards), layout

    example = t(4)
    cache = Cache([example])
    program = export(module(forward), (cache,), strict=strict)
    assert cache.shards[0] is example
    with pytest.raises(ValueError, match="cache: is changed by the model"):
        program.module()(cache)
