import pytest
import torch
from torch.export import export

from ..support import BOTH_MODES, assert_runs, dim, dynamic_axes, t, two


@pytest.mark.mends("compiled-module", fails="using FX to|Guard (check )?failed")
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


def test_the_hooks_of_a_compiled_module_are_traced():
    compiled, x = torch.compile(torch.nn.ReLU(), backend="eager"), t(4)
    compiled.register_forward_hook(lambda _, args, result: result + 100)
    torch.testing.assert_close(export(compiled, (x,), strict=False).module()(x), x.relu() + 100)
