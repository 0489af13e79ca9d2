"""Try the checks of a call on a torch that is newer than the tested ones."""

from __future__ import annotations

import contextlib

import torch

from ..._errors import SizeError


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


class _Reading(torch.nn.Module):
    """A model that differs for no rows, for one row, and for another dtype."""

    def forward(self, empty: torch.Tensor, one: torch.Tensor, typed: torch.Tensor) -> torch.Tensor:
        total = empty.sum() + (2 if empty.shape[0] > 0 else 3)
        total = total + one.sum() * (2 if one.shape[0] == 1 else 3)
        return total + typed.sum() * (2 if typed.dtype == torch.float32 else 3)


# The hooks would take code in the shim's folder for a library's, and not for a model's.
_Reading.forward.__code__ = _Reading.forward.__code__.replace(co_filename="<probe>")


def of_empty_sizes() -> None:
    _raise_if_wrong(torch.ones(0), torch.ones(4), torch.ones(4))


def of_small_sizes() -> None:
    _raise_if_wrong(torch.ones(4), torch.ones(1), torch.ones(4))


def of_read_inputs() -> None:
    _raise_if_wrong(torch.ones(4), torch.ones(4), torch.ones(4, dtype=torch.float64))


def _raise_if_wrong(*call: torch.Tensor) -> None:
    model = _Reading()
    example = torch.ones(4), torch.ones(4), torch.ones(4)
    shapes = [{0: torch.export.Dim.AUTO}] * 3
    program = torch.export.export(model, example, dynamic_shapes=shapes, strict=False)
    with contextlib.suppress(SizeError):
        if program.module()(*call) != model(*call):
            raise AssertionError("a program takes a call that it gets wrong")
