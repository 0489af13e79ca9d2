"""A module that is called like the whole model, and runs the graphs of all ranks in turn."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, traceback
from torch.utils import _pytree as pytree

from ..._calls.graph.nodes import NodeInfo
from ..._calls.sizes.hooks import discarding_guards
from ..._calls.sizes.inheriting import inherit
from . import transfers
from .parts import Part
from .plan import Plan
from .schedule import Collective, Step
from .splits import Split


def module_of(plan: Plan) -> torch.nn.Module:
    """Return a module for one trace, with the weights of rank 0 under `rank0`, and so on."""

    def forward(self: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        with traceback.preserve_node_meta():
            return _Run(plan, self).results(pytree.tree_leaves((args, kwargs)))

    forward.__signature__ = _as_method(plan.call.signatures[-1])  # type: ignore[attr-defined]
    name = plan.parts[0].place.model.partition(" ")[0] or "Linked"
    whole: torch.nn.Module = type(name, (torch.nn.Module,), {"forward": forward})()
    for part in plan.parts:
        whole.add_module(f"rank{part.rank}", _weights_of(part, plan))
    return whole


def _as_method(signature: Signature) -> Signature:
    """Return the signature with `self`, and with defaults for what the call may have left out."""
    variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    parameters = [
        each if each.kind in variadic else each.replace(default=None)
        for each in signature.parameters.values()
    ]
    return inspect.Signature([Parameter("_self", Parameter.POSITIONAL_ONLY), *parameters])


def _weights_of(part: Part, plan: Plan) -> torch.nn.Module:
    """Make a module of a rank's weights. It copies those that are written, and shares the rest."""
    root = torch.nn.Module()
    signature = part.program.graph_signature
    parameters = set(signature.parameters)
    buffers = set(signature.buffers)
    written = {
        id(part.tensors[name]) for node, name in part.weights.items() if node in plan.written
    }
    tied: dict[int, Tensor] = {}
    for name in part.weights.values():
        theirs = part.tensors[name]
        if id(theirs) not in tied:
            data = theirs.detach().clone() if id(theirs) in written else theirs.detach()
            tied[id(theirs)] = torch.nn.Parameter(data, False) if name in parameters else data
        *path, last = name.split(".")
        owner = root
        for step in path:
            if step not in owner._modules:
                owner.add_module(step, torch.nn.Module())
            owner = owner.get_submodule(step)
        if name in buffers or (id(theirs) in written and name not in parameters):
            owner.register_buffer(last, tied[id(theirs)], name in part.program.state_dict)
        else:
            setattr(owner, last, tied[id(theirs)])
    return root


class _Run:
    """Runs all ranks for one call, whose inputs and results are on the first device."""

    def __init__(self, plan: Plan, whole: torch.nn.Module) -> None:
        self._plan = plan
        self._values: dict[Node, Any] = {}
        for part in plan.parts:
            for node, name in part.weights.items():
                self._values[node] = _attribute(whole, f"rank{part.rank}.{name}")

    def results(self, leaves: Sequence[Any]) -> object:
        plan = self._plan
        for number, leaf in enumerate(leaves):
            self._scatter(number, leaf)
        for part in plan.parts:
            inherit(part.contract, [self._values[node] for node in part.inputs])
        for step in plan.steps:
            if isinstance(step, Collective):
                self._collective(step)
            else:
                self._step(step)
        results = [
            self._gather(split, {part.rank: part.results[number] for part in plan.parts})
            for number, split in enumerate(plan.outputs)
        ]
        for part in plan.parts:
            for old, new in part.new_values.items():
                self._values[old].copy_(self._values[new])
        for number, leaf in enumerate(leaves):
            if plan.is_written(number):
                shards = {part.rank: part.inputs[number] for part in plan.parts}
                leaf.copy_(self._gather(plan.inputs[number], shards))
        return pytree.tree_unflatten(results, plan.parts[0].program.call_spec.out_spec)

    def _scatter(self, number: int, whole: object) -> None:
        plan = self._plan
        split = plan.inputs[number]
        if not isinstance(whole, Tensor):
            self._values |= {part.inputs[number]: whole for part in plan.parts}
            return
        shapes = plan.shard_shapes[number]
        for dim in split.dims:
            if isinstance(whole.shape[dim], torch.SymInt):
                # Asking this during the trace makes it a condition of every call.
                bool(whole.shape[dim] % split.count_along(dim) == 0)
        for part in plan.parts:
            shard = discarding_guards(split.cut, whole, split.indices[part.rank], shapes)
            shard = shard.contiguous() if split.dims else shard
            self._values[part.inputs[number]] = transfers.transfer(shard, plan.devices[part.rank])

    def _gather(self, split: Split, by_rank: Mapping[int, object]) -> object:
        shards = {}
        for index, (rank, *_) in split.holders().items():
            shard = self._value_of(by_rank[rank])
            is_elsewhere = isinstance(shard, Tensor) and self._plan.devices[rank] != 0
            shards[index] = transfers.transfer(shard, 0) if is_elsewhere else shard
        return split.join(shards)

    def _step(self, step: Step) -> None:
        part, node = step
        if node.op == "get_attr":
            self._values[node] = _attribute(part.program.graph_module, str(node.target))
        elif NodeInfo(node).is_collective:
            self._values[node] = self._value_of(node.args[0])
        else:
            args, kwargs = self._value_of((node.args, node.kwargs))
            with _line_of(node):
                self._values[node] = NodeInfo(node).target(*args, **kwargs)

    def _collective(self, collective: Collective) -> None:
        calls = [self._value_of(NodeInfo(step.node).arguments) for step in collective.steps]
        devices = [self._plan.devices[step.part.rank] for step in collective.steps]
        nodes = [step.node for step in collective.steps]
        with _line_of(nodes[0]):
            results = transfers.results(nodes[0], calls, devices)
        self._values |= zip(nodes, results, strict=True)

    def _value_of(self, argument: Any) -> Any:
        return torch.fx.node.map_arg(argument, self._values.__getitem__)


@contextmanager
def _line_of(node: Node) -> Iterator[None]:
    """Give the nodes that are recorded meanwhile this one's line of the model."""
    meta = traceback.get_current_meta()
    meta["stack_trace"] = node.meta.get("stack_trace")
    try:
        yield
    finally:
        del meta["stack_trace"]


def _attribute(module: torch.nn.Module, path: str) -> object:
    owner, _, name = path.rpartition(".")
    return getattr(module.get_submodule(owner), name)
