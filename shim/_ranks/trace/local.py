"""A module of plain tensors that does what this rank does in a tensor-parallel one.

Export cannot trace through DTensors, but `make_fx` can, since it records what they do to their
local shards. So the model is traced twice. It asks its questions about sizes in the first trace,
and the second takes them over as it does those of any program that a model calls.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ... import _compat
from ..._calls.program.rank import Rank, Sharding
from ..._calls.program.reads import Reads
from ..._calls.sizes import capture
from ..._calls.sizes.code import CodeThatRan
from ..._calls.sizes.contract import Contract
from ..._calls.sizes.expressions import Place
from ..._compat import is_dtensor
from ..._errors import Problems
from ..._patches import patcher
from ..._specs.arguments.call import Arguments
from ..._specs.arguments.tree import TreeNode
from ..._specs.programs.symbols import shape_env_of, sizes_of, static_size
from . import collectives, internals, place, tidying

HEADLINE = "cannot export this tensor-parallel model"


def is_parallel(model: object) -> bool:
    """Return whether it is a module with a DTensor among its parameters."""
    is_loaded = any(f"torch.distributed.{each}" in sys.modules for each in ("tensor", "_tensor"))
    return (
        is_loaded
        and isinstance(model, torch.nn.Module)
        and any(map(is_dtensor, model.parameters()))
    )


class Local(torch.nn.Module):
    """A module with the rank's shards under the model's names. The trace has no backward."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._trace = _Trace(model)
        self.training = model.training
        local = dict[int, torch.Tensor]()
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
                own = local.setdefault(id(buffer), _shard_of(buffer))
                ours.register_buffer(name, own, is_saved)

    @classmethod
    def of(cls, model: torch.nn.Module) -> Local:
        """Make one that has the model's signature, by which torch reads a spec."""

        def forward(self: Local, /, *args: object, **kwargs: object) -> Any:
            return self._trace.replay(self, args, kwargs)

        parameters = inspect.signature(model.forward).parameters.values()
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        forward.__signature__ = inspect.Signature([first, *parameters])  # type: ignore[attr-defined]
        local: Local = type(type(model).__name__, (cls,), {"forward": forward})(model)
        return local

    def trace(self, call: Arguments, dynamic: Collection[Place]) -> dict[Place, str]:
        """Trace the model. Return the axes that it has fixed, each with the line that did."""
        return self._trace.run(call, dynamic)

    def original(self) -> torch.nn.Module:
        return self._trace.model

    def code(self) -> CodeThatRan:
        return self._trace.code

    def reads(self) -> Reads:
        return self._trace.reads

    def largest_mesh_axis(self) -> int:
        return max(size for each in self._trace.weights.values() for size in each.mesh.shape)

    def rank(self) -> Rank:
        trace = self._trace
        outputs = trace.outputs if any(trace.outputs) else ()
        here = place.of_this_process(trace.model, trace.graph, trace.weights)
        return here._replace(outputs=outputs)


class _Trace:
    """The first trace of a model, by `make_fx`, and the way to run its graph again."""

    graph: torch.fx.GraphModule
    code: CodeThatRan
    contract: Contract
    reads: Reads
    out_spec: pytree.TreeSpec
    outputs: tuple[Sharding | None, ...]

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.state: dict[str, Any] = dict(model.named_parameters()) | dict(model.named_buffers())
        named: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
        named |= model.named_buffers(remove_duplicate=False)
        self.weights = {name: place.sharding_of(x) for name, x in named.items() if is_dtensor(x)}

    def run(self, call: Arguments, dynamic: Collection[Place]) -> dict[Place, str]:
        """Trace the model, and return the line that has fixed each dynamic axis that is fixed."""
        from torch._functorch import aot_autograd
        from torch.fx.experimental.proxy_tensor import make_fx

        leaves, self.in_spec = pytree.tree_flatten(call)
        self.constants = [None if torch.is_tensor(each) else each for each in leaves]
        self.tensors = [at for at, each in enumerate(leaves) if torch.is_tensor(each)]
        mode = internals.tracing_mode()
        traced = capture.Capture()
        traced.runs_the_model = True
        self.code = traced.code
        shards = [internals.as_fake(mode, _shard_of(each), ()) for each in self.state.values()]
        inputs = list(leaves)
        for leaf in self.tensors:
            axes = [axis for its_leaf, axis in dynamic if its_leaf == leaf]
            inputs[leaf] = internals.as_fake(mode, leaves[leaf], axes, f"input{leaf}")
        with (
            aot_autograd._detect_attribute_assignment(self.model),  # type: ignore[attr-defined]
            traced.active(),
            collectives.recorded(),
            patcher.hooked("short-axes"),
            internals.tracing_with(mode),
            torch.no_grad(),
        ):
            trace = make_fx(lambda shards, tensors: self._call_model(shards, tensors))
            self.graph = trace(shards, [inputs[at] for at in self.tensors])
            tidying.tidy(self.graph.graph)
        collectives.refuse_unrecorded(self.graph, self._is_lost)
        self.reads = Reads.of(traced, inputs)
        self.contract = traced.contract(self.graph, inputs, {}, is_first_trace=True)
        fixed = {}
        for leaf, axis in dynamic:
            size = inputs[leaf].shape[axis]
            value = static_size(size)
            if value is not None:
                fixed[leaf, axis] = traced.line_that_fixed(size, value)
        return fixed

    def _is_lost(self, node: torch.fx.Node) -> bool:
        return node.op == "get_attr" and _compat.is_traced(getattr(self.graph, str(node.target)))

    def replay(self, local: Local, args: object, kwargs: object) -> Any:
        """Run the graph on the shards of `local`, and hand its contract to the export that runs."""
        leaves = pytree.tree_leaves((args, kwargs))
        outer = capture.current.get()
        if outer:
            outer.called.append((lambda: self.contract, list(map(sizes_of, leaves))))
        shards = [functools.reduce(getattr, name.split("."), local) for name in self.state]
        # The contract has what the operators assume. Torch could not prove it of a named dim.
        shape_env = shape_env_of(leaves)
        quietly = shape_env.suppress_guards() if shape_env else contextlib.nullcontext()
        tensors = [leaves[at] for at in self.tensors]
        with torch.fx.traceback.preserve_node_meta(), quietly:
            results = torch.fx.Interpreter(self.graph).run(shards, tensors)
        return pytree.tree_unflatten(results, self.out_spec)

    def _call_model(self, shards: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[Any]:
        leaves = list(self.constants)
        for at, tensor in zip(self.tensors, tensors, strict=True):
            leaves[at] = tensor
        before = dict(
            zip(self.state, map(_compat.dtensor_like, self.state.values(), shards), strict=True)
        )
        state = dict(before)
        args, kwargs = pytree.tree_unflatten(leaves, self.in_spec)
        with _InPlaceOf({id(self.state[name]): each for name, each in state.items()}):
            output = torch.func.functional_call(self.model, state, args, kwargs)
        for name, shard in zip(state, shards, strict=True):
            if state[name] is not before[name]:  # the model has assigned to a buffer
                shard.copy_(_shard_of(state[name]))
        _refuse_partial(output)
        results, self.out_spec = pytree.tree_flatten(output)
        self.outputs = tuple(place.sharding_of(x) if is_dtensor(x) else None for x in results)
        return [each.to_local() if is_dtensor(each) else each for each in results]


class _InPlaceOf(TorchFunctionMode):
    """Uses the traced tensor for a buffer that the model reaches by another way, as in a cache."""

    def __init__(self, traced: dict[int, torch.Tensor]) -> None:
        super().__init__()
        # The traced tensor for each of the model's tensors, by the id of the original.
        self._traced = traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        if any(id(each) in self._traced for each in pytree.tree_leaves(arguments)):
            arguments = pytree.tree_map(lambda x: self._traced.get(id(x), x), arguments)
        if func is torch.nn.functional.embedding:
            _check_vocabulary(*arguments[0][:2])
        return func(*arguments[0], **arguments[1])


def _check_vocabulary(tokens: Any, table: Any) -> None:
    """Fail on a token that no rank has, as the whole model does. Each rank would give it zeros."""
    if is_dtensor(table) and any(each.is_shard(0) for each in table.placements):
        local = tokens.to_local() if is_dtensor(tokens) else tokens
        is_known = (local >= 0).logical_and(local < table.shape[0])
        torch._assert_async(is_known.all(), f"a token is outside the vocabulary of {len(table)}")


def _shard_of(tensor: Any) -> torch.Tensor:
    shard: torch.Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return shard


def _refuse_partial(output: object) -> None:
    problems = Problems()
    for leaf in TreeNode.of(output, "output").leaves():
        if is_dtensor(leaf.value) and any(each.is_partial() for each in leaf.value.placements):
            problems.add(leaf.path, "is a partial sum; redistribute it, or use full_tensor()")
    problems.raise_any(HEADLINE)
