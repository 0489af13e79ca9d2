"""The private names of torch that only this folder needs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from ..._compat import OpOverload

__all__ = ["FakeTensor", "FakeTensorMode"]


def fake_mode_of(graph: torch.fx.Graph) -> FakeTensorMode:
    values = (each for node in graph.nodes for each in pytree.tree_leaves(node.meta.get("val")))
    return next(each.fake_mode for each in values if isinstance(each, FakeTensor))


@contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[None]:
    """Compute with a program's fake tensors, and leave its symbols as they are."""
    quietly = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, quietly, enable_python_dispatcher(), torch.no_grad():
        yield


def trace(
    function: Callable[..., object], values: Sequence[object], mode: FakeTensorMode
) -> GraphModule:
    """Return a graph without writes or dead code, of what a function does with traced values."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with without_guards(mode), torch._C._DisableAutocast():
        # The tracer knows a tensor by its identity, and two nodes may hold the same one.
        inputs = [each.detach() if torch.is_tensor(each) else each for each in values]
        module: GraphModule = make_fx(function)(*inputs)
        if any(_writes(node.target) for node in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module))(*inputs)
    module.graph.eliminate_dead_code()
    return module


def _writes(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def with_graph_module(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """Copy a program with another module. Torch's constructor would run passes on it."""
    copied = copy.copy(program)
    copied._graph_module = module
    copied._constants = dict(program.constants)
    signature = copy.copy(program.graph_signature)
    signature.input_specs = list(signature.input_specs)
    signature.output_specs = list(signature.output_specs)
    copied._graph_signature = signature
    return copied
