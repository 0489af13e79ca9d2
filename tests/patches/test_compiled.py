import pytest
import torch
from torch.export import export

from ..support import BOTH_MODES, assert_runs, dim, dynamic_axes, t, two


@pytest.mark.mends("compiled-module")
def test_compiled_module_by_its_own_parameter_names():
    for strict in BOTH_MODES:
        model = torch.nn.Linear(3, 2)
        compiled = torch.compile(model, backend="eager")
        program = export(compiled, (t(4, 3),), dynamic_shapes={"input": {0: dim()}}, strict=strict)
        assert set(program.state_dict) == set(compiled.state_dict())
        assert_runs(program, model, input=t(6, 3))


def test_torch_spelling_for_a_compiled_module(strict):
    compiled, shapes = torch.compile(two(), backend="eager"), {"args": (None, {0: dim()})}
    program = export(compiled, (t(4), t(4)), dynamic_shapes=shapes, strict=strict)
    assert dynamic_axes(program) == [set(), {0}]
