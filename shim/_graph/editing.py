"""Put other calls in the place of a node, in the copy of a program that goes to IREE."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

from . import internals

aten = torch.ops.aten


class Before:
    """Call it with an operator and its arguments, to add that call ahead of a node."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._mode = internals.fake_mode_of(node.graph)

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Node:
        values: Any = torch.fx.node.map_arg((args, kwargs), value_of)
        with internals.without_guards(self._mode):
            value = function(*values[0], **values[1])
        with self._node.graph.inserting_before(self._node):
            new = self._node.graph.call_function(function, args, kwargs)
        new.meta = {"val": value, "stack_trace": self._node.meta.get("stack_trace")}
        return new

    def cast(self, tensor: Node, dtype: torch.dtype) -> Node:
        if value_of(tensor).dtype == dtype:
            return tensor
        return self(torch.ops.prims.convert_element_type.default, tensor, dtype)

    def size(self, tensor: Node, axis: int) -> Node | int:
        value = value_of(tensor)
        size = value.shape[axis]
        return size if type(size) is int else self(aten.sym_size.int, tensor, axis % value.dim())

    def where(self, condition: Node, tensor: Node, number: float) -> Node:
        other = self(aten.scalar_tensor.default, number, **kind_of(tensor))
        return self(aten.where.self, condition, tensor, other)


def replace(node: Node, *results: Node) -> None:
    """Each new node takes the name of the old one, by which the program's signature may know it."""
    if isinstance(value_of(node), tuple | list):
        for item in list(node.users):
            assert item.target is operator.getitem
            if item.users:
                replace(item, results[value_of(item.args[1])])
            else:
                node.graph.erase_node(item)
    else:
        node.replace_all_uses_with(results[0])
        node.name, results[0].name = results[0].name, node.name
    node.graph.erase_node(node)


def spans_devices(graph: torch.fx.Graph) -> bool:
    return any(map(names_a_device, graph.nodes))


def names_a_device(node: Node) -> bool:
    """Whether it is one of turbine's transfers or barriers, which take a device and a tensor."""
    return "logical_device" in str(node.target)


def value_of(argument: Any) -> Any:
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def kind_of(tensor: Node) -> dict[str, Any]:
    return {"dtype": value_of(tensor).dtype, "device": value_of(tensor).device}
