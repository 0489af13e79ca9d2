"""An operator gets a line of the model's, and the search for that line harms no trace."""

import gc

import pytest
from torch import fx, nn
from torch.export import export

from ..support import assert_same, module, t

pytestmark = pytest.mark.each_release


def innermost_frames(program):
    """Return the last line that names a file in each operator's stack trace."""
    traces = (node.meta.get("stack_trace") or "" for node in program.graph.nodes)
    frames = ([line for line in each.splitlines() if 'File "' in line] for each in traces)
    return [each[-1] for each in frames if each]


def test_a_layer_of_torchs_gets_no_line_of_its_callers():
    program = export(nn.LayerNorm(3), (t(2, 3),), strict=False)
    for each in (program, program.run_decompositions()):
        assert not [frame for frame in innermost_frames(each) if __file__ in frame]


def test_a_method_of_any_name_gives_its_line():
    class Sine(nn.Module):
        def compute(self, x):
            return x.sin()

        forward = compute

    (frame,) = innermost_frames(export(Sine(), (t(2, 3),), strict=False))
    assert frame.endswith("in compute")


def test_a_decomposition_survives_garbage_collection(monkeypatch):
    model = module(lambda self, x: nn.functional.scaled_dot_product_attention(x, x, x))
    program = export(model, (t(2, 2, 5, 8),), dynamic_shapes=({2: "seq"},))
    run_node = fx.Interpreter.run_node

    def collect_and_run(self, node):
        if node.op == "output":
            gc.collect()
        return run_node(self, node)

    monkeypatch.setattr(fx.Interpreter, "run_node", collect_and_run)
    assert_same(program.run_decompositions().module()(x := t(2, 2, 3, 8)), model(x))
