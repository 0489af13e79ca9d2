"""Upsampling by a factor that eager ignores at some sizes."""

import pytest
import torch
from torch.export import export
from torch.nn import functional

import shim

from ..support import RELEASE, assert_same, module, t

UPSAMPLINGS = [torch.ops.aten.upsample_nearest2d, torch.ops.aten.upsample_bilinear2d]


def upsampling(mode, factor):
    return module(lambda _, x: functional.interpolate(x, scale_factor=factor, mode=mode))


def decomposed(program):
    return program.run_decompositions(torch._decomp.get_decompositions(UPSAMPLINGS)).module()


@pytest.mark.mends("ignored-factors", fails="not close|not equal")
@pytest.mark.parametrize(
    ("mode", "factor"), [("nearest", 1.125), ("nearest", 2.125), ("bilinear", 1.125)]
)
def test_a_factor_that_eager_ignores(mode, factor):
    model, x = upsampling(mode, factor), t(1, 2, 7, 5)
    assert_same(decomposed(export(model, (x,), strict=False))(x), model(x))


def test_a_large_image_keeps_its_factor():
    model, x = upsampling("nearest", 1.125), t(1, 2, 7, 200)
    assert_same(decomposed(export(model, (x,), strict=False))(x), model(x))


@pytest.mark.skipif(RELEASE == (2, 4), reason="2.4 cannot export a dynamic size times a fraction")
def test_a_decomposed_program_refuses_the_sizes_at_which_eager_would_ignore_its_factor():
    model = upsampling("bilinear", 1.125)
    run = decomposed(export(model, (t(1, 2, 12, 9),), dynamic_shapes=[{2: "h"}], strict=False))
    x = t(1, 2, 8, 9)
    assert_same(run(x), model(x))
    with pytest.raises(shim.StructureError, match="h > 7"):
        run(t(1, 2, 7, 9))
