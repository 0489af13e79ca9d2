import torch


class Sum(torch.nn.Module):
    def forward(self, xs):
        return xs[0] + xs[1]
