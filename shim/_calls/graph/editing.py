"""Add calls to a graph, and put them in the place of a node."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg

from . import internals
from .nodes import NodeInfo, value_of

aten = torch.ops.aten

Size = Node | int
# What takes the place of a node: one node, or one for each of its results.
Replacement = Node | Sequence[Node]


class Emitter:
    """Edits a graph at one node. Calling it adds a call of an operator ahead of that node."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __call__(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Node:
        return self._add(function, args, kwargs, self.result_of(function, args, kwargs))

    def replace(self, replacement: Replacement) -> None:
        """Erase the node, and let its users read the replacement."""
        node = self._node
        if isinstance(replacement, Node):
            node.replace_all_uses_with(replacement)
        else:
            for item in list(node.users):
                if item.users:
                    item.replace_all_uses_with(replacement[value_of(item.args[1])])
                node.graph.erase_node(item)
        node.graph.erase_node(node)

    def become(self, function: Callable[..., Any], *args: Argument) -> None:
        """Change the node's call. It keeps its name, by which the signature may know it."""
        self._node.target = function
        self._node.args = args

    def set_argument(self, name: str, value: Argument) -> None:
        """Set an argument of the node by its name in the schema, however it was passed."""
        at = list(NodeInfo(self._node).arguments).index(name)
        if at < len(self._node.args):
            self._node.update_arg(at, value)
        else:
            self._node.update_kwarg(name, value)

    def renew_value(self) -> None:
        """Trace the node itself again, from the values that its inputs now have."""
        node = self._node
        node.meta["val"] = self.result_of(NodeInfo(node).target, node.args, node.kwargs)
        node.meta.pop("tensor_meta", None)

    def compute(self, function: Callable[..., Any], *args: object) -> Any:
        """Add arithmetic on sizes. If all arguments are plain numbers, return the number."""
        value = function(*_values_of(args))
        if not any(isinstance(each, Node) for each in args):
            return value
        return self._add(function, args, {}, value)

    def effect(self, function: Callable[..., Any], *args: object) -> Node:
        """Add a call that has no result, such as an assertion."""
        return self._add(function, args, {}, None)

    def cast(self, tensor: Node, dtype: torch.dtype) -> Node:
        if value_of(tensor).dtype == dtype:
            return tensor
        return self(torch.ops.prims.convert_element_type.default, tensor, dtype)

    def size(self, tensor: Node, axis: int) -> Size:
        value = value_of(tensor)
        size = value.shape[axis]
        return size if type(size) is int else self(aten.sym_size.int, tensor, axis % value.dim())

    def sizes(self, tensor: Node) -> list[Size]:
        return [self.size(tensor, axis) for axis in range(value_of(tensor).dim())]

    def product(self, sizes: Sequence[Size]) -> Size:
        multiply = functools.partial(self.compute, operator.mul)
        factors = [each for each in sizes if each != 1]
        return functools.reduce(multiply, factors) if factors else 1

    def where(self, condition: Node, tensor: Node, number: float) -> Node:
        value = value_of(tensor)
        other = self(aten.scalar_tensor.default, number, dtype=value.dtype, device=value.device)
        return self(aten.where.self, condition, tensor, other)

    def inline(self, module: GraphModule, inputs: Sequence[Argument]) -> list[Node]:
        """Add the nodes of a traced module, called with `inputs`, and return its results."""
        graph = self._node.graph
        placeholders = [each for each in module.graph.nodes if each.op == "placeholder"]
        copies: dict[Node, Any] = dict(zip(placeholders, inputs, strict=True))
        *nodes, output = module.graph.nodes
        with graph.inserting_before(self._node):
            for node in nodes[len(placeholders) :]:
                if node.op == "get_attr":
                    copies[node] = self._hold(getattr(module, node.target))
                else:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = self._meta(value_of(node)) | _line_of(node)
        return list(map_arg(output.args[0], copies.__getitem__))

    def trace(self, function: Callable[..., Any]) -> Replacement:
        """Add what a function of tensors does when it is given the node's arguments."""
        node = self._node

        def call(*values: object) -> list[object]:
            given: dict[Node, Any] = dict(zip(node.all_input_nodes, values, strict=True))
            args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
            results = function(*args, **kwargs)
            if results is NotImplemented:
                raise NotImplementedError(f"{function} declines these arguments")
            return [results] if torch.is_tensor(results) else list(results)

        module = internals.trace(call, _values_of(node.all_input_nodes), self._mode)
        given = len(value_of(list(module.graph.nodes)[-1].args[0]))
        if any(x.users and value_of(x.args[1]) >= given for x in _items_of(node)):
            raise NotImplementedError(f"{function} lacks a result that is read")
        results = [
            # The importer needs a node of its own for each value that is written.
            self(aten.clone.default, each) if each in node.all_input_nodes else each
            for each in self.inline(module, node.all_input_nodes)
        ]
        return results[0] if torch.is_tensor(value_of(node)) else results

    @functools.cached_property
    def _mode(self) -> internals.FakeTensorMode:
        return internals.fake_mode_of(self._node.graph)

    def result_of(self, function: Callable[..., Any], args: object, kwargs: object) -> Any:
        """Return what a call gives for the traced values. No node is added."""
        values, named_values = _values_of((args, kwargs))
        with internals.without_guards(self._mode):
            return function(*values, **named_values)

    def _add(self, function: Callable[..., Any], args: Any, kwargs: Any, value: object) -> Node:
        with self._node.graph.inserting_before(self._node):
            new = self._node.graph.call_function(function, args, kwargs)
        new.meta = self._meta(value)
        return new

    def _hold(self, attribute: object) -> Node:
        """Give the graph's module a constant or a branch, under a new name."""
        graph = self._node.graph
        name = f"_inlined_{len(graph.nodes)}_{self._node.name}"
        setattr(graph.owning_module, name, attribute)
        return graph.create_node("get_attr", name)

    def _meta(self, value: object) -> dict[str, object]:
        meta = self._node.meta
        origin = {key: meta[key] for key in ("nn_module_stack", "stack_trace") if key in meta}
        return origin | {"val": value}


def restrided(value: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """Return a view of a traced value, made without a guard."""
    assert isinstance(value, internals.FakeTensor)
    with internals.without_guards(value.fake_mode):
        return value.as_strided(sizes, strides)


def _items_of(node: Node) -> list[Node]:
    return [each for each in node.users if each.target is operator.getitem]


def _values_of(arguments: Any) -> Any:
    return map_arg(arguments, value_of)


def _line_of(node: Node) -> dict[str, object]:
    return {"stack_trace": node.stack_trace} if node.stack_trace else {}
