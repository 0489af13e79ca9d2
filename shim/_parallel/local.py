"""A module of plain tensors that does what this rank does in a tensor-parallel one.

Export cannot trace through DTensors, but `make_fx` can, since it records what they do to their
local shards. So the model is traced twice. It asks its questions about sizes in the first trace,
and the second takes them over as it does those of any program that a model calls.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from .. import _torch
from .._arguments.errors import Problems
from .._arguments.tree import build
from .._sizes import capture
from .._sizes.contract import Contract
from .._sizes.expressions import Place
from .._sizes.shape_env import shape_env_of, sizes_of, static_size
from .ranks import Ranks

HEADLINE = "cannot export this tensor-parallel model"


def is_dtensor(value: object) -> bool:
    """Costs no import to a user who has none."""
    return type(value).__name__ == "DTensor" and hasattr(value, "to_local")


def is_parallel(model: object) -> bool:
    is_loaded = any(f"torch.distributed.{each}" in sys.modules for each in ("tensor", "_tensor"))
    return (
        is_loaded
        and isinstance(model, torch.nn.Module)
        and any(map(is_dtensor, model.parameters()))
    )


def collectives_in(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for node in module.graph.nodes:
        if "c10d" in getattr(node.target, "namespace", ""):
            yield node


class Local(torch.nn.Module):
    """Has the rank's shards under the model's names, frozen: the trace has lost their backward."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._trace = _Trace(model)
        self.training, local = model.training, dict[int, torch.Tensor]()
        for prefix, theirs in model.named_modules(remove_duplicate=False):
            parent, _, name = prefix.rpartition(".")
            if prefix:
                self.get_submodule(parent).add_module(name, torch.nn.Module())
            ours = self.get_submodule(prefix)
            for name, each in theirs.named_parameters(recurse=False, remove_duplicate=False):
                shard = torch.nn.Parameter(_shard_of(each), requires_grad=False)
                ours._parameters[name] = local.setdefault(id(each), shard)  # type: ignore[assignment]
            for name, buffer in theirs.named_buffers(recurse=False, remove_duplicate=False):
                is_saved = name not in theirs._non_persistent_buffers_set
                ours.register_buffer(
                    name, local.setdefault(id(buffer), _shard_of(buffer)), is_saved
                )

    @classmethod
    def of(cls, model: torch.nn.Module) -> Local:
        """With the model's signature, by which torch reads a spec."""

        def forward(self: Local, /, *args: Any, **kwargs: Any) -> Any:
            return self._trace.replay(self, args, kwargs)

        parameters = inspect.signature(model.forward).parameters.values()
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = inspect.Signature([first, *parameters])  # type: ignore[attr-defined]
        local: Local = type(type(model).__name__, (cls,), {"forward": forward})(model)
        return local

    def trace(self, args: Any, kwargs: Any, dynamic: Collection[Place]) -> set[Place]:
        """Returns those of the axes that stay dynamic."""
        return self._trace.run(args, kwargs, dynamic)

    def ranks(self) -> Ranks:
        sharded = {name: each for name, each in self._trace.state.items() if is_dtensor(each)}
        placements = {name: list(map(repr, each.placements)) for name, each in sharded.items()}
        mesh = max((each.device_mesh for each in sharded.values()), key=lambda each: each.size())
        calls = map(_torch.arguments_of, collectives_in(self._trace.graph))
        names = (each["group_name"] for each in calls if "group_name" in each)
        groups = {name: _torch.members_of_group(name) for name in names}
        return Ranks(dist.get_rank(), dist.get_world_size(), list(mesh.shape), placements, groups)


class _Trace:
    graph: torch.fx.GraphModule
    contract: Contract
    out_spec: pytree.TreeSpec

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.state: dict[str, Any] = dict(model.named_parameters()) | dict(model.named_buffers())

    def run(self, args: Any, kwargs: Any, dynamic: Collection[Place]) -> set[Place]:
        from torch.fx.experimental.proxy_tensor import make_fx

        leaves, self.in_spec = pytree.tree_flatten((args, kwargs))
        self.constants = [None if torch.is_tensor(each) else each for each in leaves]
        self.tensors = [place for place, each in enumerate(leaves) if torch.is_tensor(each)]
        mode, traced = _torch.tracing_mode(), capture.Capture()
        shards = [_torch.as_fake(mode, _shard_of(each), ()) for each in self.state.values()]
        inputs = list(leaves)
        for leaf in self.tensors:
            axes = [axis for its_leaf, axis in dynamic if its_leaf == leaf]
            inputs[leaf] = _torch.as_fake(mode, leaves[leaf], axes, f"input{leaf}")
        with traced.active(), _torch.tracing_with(mode), torch.no_grad():
            self.graph = make_fx(lambda shards, tensors: self._call_model(shards, tensors))(
                shards, [inputs[at] for at in self.tensors]
            )
            _erase_dead_code(self.graph.graph)
        for node in self.graph.graph.nodes:  # 2.13 and 2.14 record one `mul` of three sizes
            if node.target is operator.mul and len(node.args) > 2:
                node.target, node.args = math.prod, (node.args,)
        self.contract = traced.contract(self.graph, inputs, {}, is_first_trace=True)
        return {
            (leaf, axis) for leaf, axis in dynamic if static_size(inputs[leaf].shape[axis]) is None
        }

    def replay(self, local: Local, args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        if outer := capture.current.get():
            outer.called.append((lambda: self.contract, list(map(sizes_of, leaves))))
        shards = [functools.reduce(getattr, name.split("."), local) for name in self.state]
        # The contract has what the operators assume. Torch could not prove it of a named dim.
        shape_env = shape_env_of(leaves)
        quietly = shape_env.suppress_guards() if shape_env else contextlib.nullcontext()
        with torch.fx.traceback.preserve_node_meta(), quietly:
            results = torch.fx.Interpreter(self.graph).run(
                shards, [leaves[at] for at in self.tensors]
            )
        return pytree.tree_unflatten(results, self.out_spec)

    def _call_model(self, shards: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[Any]:
        leaves = list(self.constants)
        for place, tensor in zip(self.tensors, tensors, strict=True):
            leaves[place] = tensor
        before = dict(zip(self.state, map(_like, self.state.values(), shards), strict=True))
        state = dict(before)
        output = torch.func.functional_call(
            self.model, state, *pytree.tree_unflatten(leaves, self.in_spec)
        )
        for name, shard in zip(state, shards, strict=True):
            if state[name] is not before[name]:  # the model has assigned to a buffer
                shard.copy_(_shard_of(state[name]))
        _refuse_partial(output)
        results, self.out_spec = pytree.tree_flatten(output)
        return [each.to_local() if is_dtensor(each) else each for each in results]


def _erase_dead_code(graph: torch.fx.Graph) -> None:
    """To learn a result's shape, DTensor calls each operator on empty tensors of the whole size."""
    for node in reversed(graph.nodes):
        if getattr(node.target, "namespace", None) == "aten":
            schema = _torch.schema_of(node.target)
            is_pure = bool(schema.returns) and not schema.is_mutable
        else:
            is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
            is_pure = is_size or node.target is operator.getitem
        if is_pure and node.op == "call_function" and not node.users:
            graph.erase_node(node)


def _shard_of(tensor: Any) -> torch.Tensor:
    shard: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return shard


def _like(tensor: Any, shard: torch.Tensor) -> Any:
    if not is_dtensor(tensor):
        return shard
    whole = {"shape": tensor.shape, "stride": tensor.stride()}  # shards may be uneven
    return type(tensor).from_local(
        shard, tensor.device_mesh, tensor.placements, run_check=False, **whole
    )


def _refuse_partial(output: Any) -> None:
    problems = Problems()
    for leaf in build(output, "output").leaves():
        if is_dtensor(leaf.value) and any(each.is_partial() for each in leaf.value.placements):
            problems.add(leaf.path, "is a partial sum; redistribute it, or use full_tensor()")
    problems.raise_any(HEADLINE)
