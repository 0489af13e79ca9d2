"""Operators that are right alone stay right when IREE fuses, tiles and packs them together."""

import copy
import os
import random

import pytest
import torch
from torch.export import export
from torch.utils import _pytree as pytree

import shim

from ..support import IREE, only_on, slow
from .random_models import made_from

SIZES = 1, 2, 7, 8, 9, 16, 17, 33, 129
# Each of these was once wrong, not compiled or not tuned. `SHIM_TEST_MODELS=50` adds more.
QUICK, SLOW = (100,), (0, 1, 4, 12, 27, 29, 47, 52, 76, 81)
FURTHER = range(1000, 1000 + int(os.environ.get("SHIM_TEST_MODELS", "0")))


def assert_about_as_near(actual, eager, exact):
    """A result may be 8 times as far from the one in float64 as eager's is."""
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype)
    if eager.numel() and eager.isfinite().all():
        ours, eagers = ((each.double() - exact).abs().max() for each in (actual, eager))
        rounding = max(1e-4, 4 * torch.finfo(eager.dtype).eps)
        assert ours <= 8 * eagers + rounding * exact.abs().max().clamp(min=0.1)


@only_on("2.9", because="releases that export these models at any size")
@pytest.mark.skipif(IREE < (3, 14), reason="IREE before 3.14 fails to compile some of them")
@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(x, marks=slow) for x in SLOW), *FURTHER])
def test_a_random_model_is_right_tuned_and_without_the_check(seed, caplog):
    model, example, arguments, shapes, _ = made_from(seed)
    program = export(copy.deepcopy(model), arguments(example), dynamic_shapes=shapes)
    run = shim.compile_iree(program, check=False).main
    assert "cannot be used" not in caplog.text
    in_float64, chance, taken = copy.deepcopy(model).double(), random.Random(seed), 0
    for _ in range(8):
        args = arguments({x: chance.choice(SIZES[:4] if x == "b" else SIZES) for x in example})
        wide = pytree.tree_map(lambda x: x.double() if x.is_floating_point() else x, args)
        try:
            actual = run(*args)
        except shim.StructureError:
            continue
        taken += 1
        for each in zip(actual, model(*args), in_float64(*wide), strict=True):
            assert_about_as_near(*each)
    assert taken >= 3
