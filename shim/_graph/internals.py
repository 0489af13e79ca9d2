"""The private names of torch that only this folder needs."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

if TYPE_CHECKING:
    pass


def fake_mode_of(graph: torch.fx.Graph) -> Any:
    from torch._subclasses import FakeTensor

    values = (each for node in graph.nodes for each in pytree.tree_leaves(node.meta.get("val")))
    return next(each.fake_mode for each in values if isinstance(each, FakeTensor))


@contextmanager
def without_guards(mode: Any) -> Iterator[None]:
    """Compute with a program's fake tensors, and leave its symbols as they are."""
    from torch._dispatch.python import enable_python_dispatcher

    quietly = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, quietly, enable_python_dispatcher(), torch.no_grad():
        yield


def with_graph_module(program: ExportedProgram, module: torch.fx.GraphModule) -> ExportedProgram:
    """Torch's constructor would verify the graph, and run passes on it."""
    copied = copy.copy(program)
    copied._graph_module, copied._constants = module, dict(program.constants)
    signature = copied._graph_signature = copy.copy(program.graph_signature)
    signature.input_specs = list(signature.input_specs)
    signature.output_specs = list(signature.output_specs)
    return copied
