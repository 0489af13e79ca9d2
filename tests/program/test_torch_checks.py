"""Torch's own size checks, which a program without a record keeps."""

from typing import NamedTuple

import pytest
import torch
from torch.export import Dim, export

from ..support import BOTH_MODES, assert_runs, dim, module, t, two, without_record


def test_they_still_refuse(strict):
    program = export(two(), (t(4), t(4)), dynamic_shapes={0: dim(max=9)}, strict=strict)
    with pytest.raises((RuntimeError, AssertionError), match=r"Expected input at|Guard failed"):
        without_record(program).module()(t(10), t(10))


@pytest.mark.mends("compound-sizes", fails="Expected input at")
def test_a_size_that_is_the_sum_of_two():
    model = module(lambda self, past, new, mask: torch.cat([past, new]) * mask)
    for strict in BOTH_MODES:
        program = export(model, (t(5), t(3), t(8)), dynamic_shapes={0: Dim.AUTO}, strict=strict)
        assert_runs(without_record(program), model, t(5), t(3), t(8))
        assert_runs(program, model, t(2), t(9), t(11))


class Quantized(NamedTuple):
    k: torch.Tensor
    k_scale: torch.Tensor


@pytest.mark.mends("guard-fields", fails="SyntaxError")
def test_one_field_name_begins_another():
    model, axes = module(lambda self, cache: cache.k * cache.k_scale), {0: dim()}
    program = export(model, (Quantized(t(4), t(4)),), dynamic_shapes=(Quantized(axes, axes),))
    assert_runs(without_record(program), model, Quantized(t(5), t(5)))
