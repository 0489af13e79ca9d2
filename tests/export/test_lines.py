"""An operator gets a line of the model's, and never one of the code that asked for the trace."""

import pytest
from torch import nn
from torch.export import export

from ..support import t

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
