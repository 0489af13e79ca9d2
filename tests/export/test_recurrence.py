"""The final states of an LSTM that oneDNN does not run: in float64, projected, or on a GPU."""

import pytest
import torch
from torch.export import export

from ..support import assert_same


class Encoder(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 6, dtype=torch.float64, **options)

    def forward(self, x):
        output, (hidden, cell) = self.lstm(x)
        return output, hidden, cell


@pytest.mark.mends("lstm-states", fails="shape|would differ")
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "proj_size": 3}])
def test_a_decomposed_lstm_gives_the_states_of_eager(options):
    model, x = Encoder(**options).eval(), torch.rand(2, 5, 4, dtype=torch.float64)
    program = export(model, (x,), strict=False).run_decompositions()
    assert_same(program.module()(x), model(x))
