"""Weights that torchao has quantized are converted inside their products."""

import pytest
import torch
from iree.turbine import aot
from torchao import quantization

import shim
from shim._iree.targets import HOST
from shim._iree.tune.tuning import Tuning

from ..support import IREE, assert_same, t

pytestmark = pytest.mark.skipif(IREE < (3, 14), reason="IREE before 3.14 gets no such tuning")

GROUPS = quantization.PerGroup(32)
CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig(),
    "int4": quantization.IntxWeightOnlyConfig(torch.int4, GROUPS),
    "int4 with zero points": quantization.IntxWeightOnlyConfig(
        torch.int4, GROUPS, mapping_type=quantization.MappingType.ASYMMETRIC
    ),
}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_row_and_a_prefill(name, dtype, error, caplog):
    model = torch.nn.Sequential(torch.nn.Linear(96, 50)).to(dtype)
    quantization.quantize_(model, CONFIGS[name])
    row = t(1, 1, 96).to(dtype)
    programs = {
        "row": torch.export.export(model, (row,)),
        "rows": torch.export.export(model, (row,), dynamic_shapes={0: "batch", 1: "seq"}),
    }
    for program in programs.values():
        assert "mmt4d" in str(Tuning.of(HOST).applied_to(aot.export(program).mlir_module))
    compiled = shim.compile_iree(programs, check=False)
    assert "not tuned" not in caplog.text
    assert_same(compiled.row(row), model(row), rtol=error, atol=error)
    for x in row, t(3, 7, 96).to(dtype):
        assert_same(compiled.rows(x), model(x), rtol=error, atol=error)
