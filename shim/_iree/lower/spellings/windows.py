"""Operators that slide a window: pools and convolutions."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ...._calls.graph.editing import Emitter
from ...._calls.graph.nodes import NodeInfo
from ...._calls.graph.programs import Graphs
from ...._patches.steps import step
from ..rules import aten, overloads_of, spelling

_PLANAR = overloads_of("avg_pool2d max_pool2d max_pool2d_with_indices conv2d conv_transpose2d")
_SPATIAL = overloads_of("avg_pool3d max_pool3d max_pool3d_with_indices conv3d conv_transpose3d")


@step("iree-operators")
def write_out_lists(program: ExportedProgram) -> None:
    """Repeat each list that has one number for all axes, as in `padding=(1,)`. IREE misreads it."""
    for node in (each for each in Graphs(program).calls() if each.target in _PLANAR | _SPATIAL):
        for name, value in NodeInfo(node).arguments.items():
            if isinstance(value, list | tuple) and len(value) == 1:
                Emitter(node).set_argument(name, list(value) * (2 if node.target in _PLANAR else 3))


@spelling("iree-operators", aten.adaptive_max_pool2d.default)
def adaptive_max_pool(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """Take the largest in each window, along one axis at a time. Give no indices."""
    for size in reversed(sizes):
        length = x.shape[-1]
        places = torch.arange(length, device=x.device) * size
        starts = torch.arange(size, device=x.device)[:, None] * length
        is_inside = (places + size > starts).logical_and(places < starts + length)
        x = torch.where(is_inside, x[..., None, :], -math.inf).amax(-1).transpose(-1, -2)
    return [x]
