"""Torch's own guards, which hold wherever a program is called without its record."""

import pytest
from torch.export import Dim, export

from ..support import (
    BOTH_MODES,
    Batch,
    Pair,
    Split,
    assert_runs,
    dim,
    module,
    only_on,
    reloaded,
    t,
    without_record,
)

pytestmark = pytest.mark.each_release


def subtract(self, image, *rest, **extra):
    return image.shards[0] - image.shards[1] + rest[0] * extra["mask"]


def call(n):
    return (Split([t(n, 3), t(n, 3)]), t(n, 3)), {"mask": t(n, 3)}


@pytest.mark.mends("guard-paths", fails="name 'L' is not defined")
def test_shards_and_variadics_that_share_a_dim():
    model, (args, kwargs), axes = module(subtract), call(6), {0: dim()}
    shapes = ((axes, axes), (axes,), {"mask": axes})
    for strict in BOTH_MODES:
        program = export(model, *call(4), dynamic_shapes=shapes, strict=strict)
        for each in (program, program.run_decompositions()):
            assert_runs(without_record(each), model, *args, **kwargs)


def test_mended_guards_are_saved(strict):
    model, (args, kwargs) = module(subtract), call(6)
    program = export(model, *call(4), dynamic_shapes={0: dim()}, strict=strict)
    assert_runs(reloaded(without_record(program)), model, *args, **kwargs)


@only_on("2.9", because="guards in module()")
def test_a_renamed_guard_still_guards(strict):
    def forward(self, image, **extra):
        return image.shards[0] * (2 if extra["mask"].shape[0] % 2 == 0 else 3)

    model, image = module(forward), Split([t(3)])
    shapes = {"mask": {0: Dim.AUTO}}
    program = export(model, (image,), {"mask": t(4)}, dynamic_shapes=shapes, strict=strict)
    assert_runs(without_record(program), model, image, mask=t(6))
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(image, mask=t(5))


def test_fields_that_share_a_dim(strict):
    model = module(lambda self, pair, item: pair[0] + pair.value + item.ids + item.mask)

    def inputs(n):
        return Pair(t(n), t(n)), Batch(t(n), t(n))

    program = export(model, inputs(4), dynamic_shapes={0: dim()}, strict=strict)
    assert_runs(without_record(program), model, *inputs(5))


def test_the_graph_still_belongs_to_its_program(strict):
    program = export(module(subtract), *call(4), dynamic_shapes={0: dim()}, strict=strict)
    assert program.graph.owning_module is program.graph_module
