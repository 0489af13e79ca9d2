"""Weights of int8 stay so, however the model spells their product."""

import pytest
import torch
from iree.turbine import aot
from torch.export import export
from torch.nn import functional

import shim
from shim._iree.targets import HOST
from shim._iree.tune.tuning import Tuning

from ..support import IREE, assert_same, module, t

pytestmark = pytest.mark.skipif(IREE < (3, 14), reason="IREE before 3.14 gets no such tuning")

SPELLINGS = {
    "cast_last": lambda self, x: x @ self.w.t().to(x.dtype) * self.scale.T,
    "cast_first": lambda self, x: x @ self.w.to(x.dtype).transpose(0, 1),
    "scaled": lambda self, x: functional.linear(x, self.w * self.scale, self.scale[:, 0]),
    "scaled_cast": lambda self, x: functional.linear(x, self.w.to(x.dtype) * self.scale),
    "by_columns": lambda self, x: x @ (self.w.T.contiguous().to(x.dtype) * self.scale[:, 0]),
}


def model_of(forward, dtype=torch.float32):
    weight = torch.randint(-128, 128, (21, 70), dtype=torch.int8)
    return module(forward, w=weight, scale=(t(21, 1) / 99).to(dtype))


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_converts_inside_the_product(name):
    program = export(model_of(SPELLINGS[name]), (t(2, 3, 70),), strict=False)
    tuned = str(Tuning.of(HOST).applied_to(aot.export(program).mlir_module))
    assert "linalg.batch_mmt4d" in tuned


def test_a_scale_for_each_input_is_not_taken_for_one_of_the_outputs():
    weight = torch.randint(-128, 128, (8, 8), dtype=torch.int8)
    model = module(lambda self, x: functional.linear(x, self.w.float() * self.s), w=weight, s=t(8))
    x = t(3, 8)
    run = shim.compile_iree(export(model, (x,)), check=False).main
    assert_same(run(x), model(x), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(
    ("example", "others"), [((1, 1), []), ((2, 3), [(1, 1), (3, 7)])], ids=["a row", "dynamic"]
)
def test_they_compute_what_eager_does(example, others, caplog):
    model = model_of(lambda self, x: [each(self, x) for each in SPELLINGS.values()])
    shapes = {0: "batch", 1: "seq"} if others else None
    program = export(model, (t(*example, 70),), dynamic_shapes=shapes, strict=False)
    run = shim.compile_iree(program, check=False).main
    for x in (t(*each, 70) for each in (example, *others)):
        assert_same(run(x), model(x), rtol=1e-4, atol=1e-2)
    assert "not tuned" not in caplog.text
