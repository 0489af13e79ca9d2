"""Examples of size 0 and 1."""

import pytest
import torch
from torch.export import Dim, export

from ..support import BOTH_MODES, assert_runs, dynamic_axes, module, t, two


@pytest.mark.mends("small-examples", fails="use 2 or more")
def test_a_batch_of_one_as_the_example():
    model, example = torch.nn.Linear(3, 2), t(1, 3)
    for strict in BOTH_MODES:
        for dim in ("batch", Dim.DYNAMIC, Dim("batch", min=1, max=9)):
            program = export(model, (example,), dynamic_shapes=({0: dim},), strict=strict)
            assert_runs(program, model, t(1, 3))
            assert_runs(program, model, t(7, 3))
            assert program.example_inputs[0][0] is example


def test_an_empty_cache(strict):
    model = module(lambda self, cache, new: torch.cat([cache, new]).cumsum(0))
    program = export(model, (t(0), t(3)), dynamic_shapes=({0: "past"}, {0: "seq"}), strict=strict)
    for past in (0, 1, 5):
        assert_runs(program, model, t(past), t(4))


@pytest.mark.parametrize("past", [0, 1, 5])
def test_a_size_that_the_model_ties_to_an_enlarged_one(past):
    model = module(lambda self, past, new, mask: torch.cat([past, new]) * mask)
    shapes = ({0: "past"}, {0: "seq"}, {0: "total"})
    program = export(model, (t(past), t(1), t(past + 1)), dynamic_shapes=shapes, strict=False)
    assert_runs(program, model, t(4), t(3), t(7))


def test_a_derived_dim_is_enlarged_with_its_root(strict):
    n = Dim("n", min=1, max=9)
    program = export(two(), (t(1), t(3)), dynamic_shapes=({0: n}, {0: 3 * n}), strict=strict)
    assert_runs(program, two(), t(4), t(12))


def test_auto_keeps_torchs_meaning(strict):
    program = export(two(), (t(1), t(4)), dynamic_shapes={0: Dim.AUTO}, strict=strict)
    assert dynamic_axes(program) == [set(), {0}]


def test_an_axis_that_can_only_be_one_is_refused(strict):
    model = module(lambda self, x: x.view(3))
    with pytest.raises(Exception, match="Axis 0 of x was traced at 3"):
        export(model, (t(1, 3),), dynamic_shapes=({0: "n"},), strict=strict)
