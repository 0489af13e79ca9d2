import torch

import shim  # noqa: F401


class Attend(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.query = torch.nn.Linear(8, 8)

    def forward(self, x, cache):
        keys, values = cache
        return (self.query(x) @ keys.mT).softmax(-1) @ values
