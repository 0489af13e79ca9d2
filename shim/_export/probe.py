"""Try the size contract on a torch that is newer than the tested ones."""

from __future__ import annotations

import torch

from .._errors import SizeError


class _Asking(torch.nn.Module):
    """A model that asks about the size of each input, each time by another route."""

    def forward(
        self, branch: torch.Tensor, cut: torch.Tensor, layout: torch.Tensor
    ) -> torch.Tensor:
        total = branch.sum() * (2 if branch.shape[1] % 2 else 3) + cut[:, :8].sum()
        return total + layout.sum() * (2 if layout[:, :4].is_contiguous() else 3)


def probe() -> None:
    """Raise if a program takes a call that it gets wrong."""

    def inputs(*columns: int) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ones(2, each) for each in columns)

    model = _Asking()
    shapes = [{1: torch.export.Dim.AUTO}] * 3
    for strict in (False, True):
        run = torch.export.export(model, inputs(6, 6, 6), dynamic_shapes=shapes, strict=strict)
        for columns in [(7, 6, 6), (6, 12, 6), (6, 6, 4)]:
            try:
                result = run.module()(*inputs(*columns))
            except SizeError:
                continue
            if result != model(*inputs(*columns)):
                raise AssertionError(f"a program is wrong at {columns} columns")
