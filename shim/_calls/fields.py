"""The fields of a registered node that flattening drops, so that a program cannot see them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._specs.arguments.call import Call
from .._specs.arguments.tree import Kind, TreeNode
from .python_state import PythonState


class LostField(NamedTuple):
    """A field that has another value once its node has been flattened and built again."""

    path: str
    own: object
    rebuilt: object

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def __str__(self) -> str:
        return f"is {self.own!r}, and {self.rebuilt!r} once its node is flattened and built again"


def outermost_nodes(roots: Iterable[TreeNode]) -> Iterator[TreeNode]:
    """Yield the registered nodes that lie within no other."""
    for node in roots:
        yield from [node] if node.kind is Kind.REGISTERED else outermost_nodes(node.children)


def lost_fields(node: TreeNode) -> list[LostField]:
    """Return the fields of a node that do not survive a round trip."""
    own = fields_of(node.value, node.path)
    rebuilt = fields_of(_rebuilt_cheaply(node), node.path) if own else {}
    return [LostField(x, own[x], rebuilt.get(x)) for x in own if rebuilt.get(x) != own[x]]


def fields_of(value: object, path: str) -> dict[str, object]:
    """Return the numbers, flags and strings within an object, by path."""
    return PythonState({path: value}).plain_values()


def copied(value: Any, tensors: Mapping[int, torch.Tensor]) -> Any:
    """Copy an object with all its fields. `tensors` has replacements by id; the rest are cloned."""
    held = PythonState({"": value}).tensors.values()
    clones = {id(each): each.detach().clone() for each in held if id(each) not in tensors}
    return copy.deepcopy(value, {**clones, **tensors})


def copied_arguments(call: Call, new: Mapping[TreeNode, Any]) -> list[Any]:
    """Copy each argument deeply, with the fields that flattening drops, and with new tensors."""
    tensors = {id(x.value): new[x] for x in call.tensors() if x in new}
    return [
        copied(node.value, tensors) if any(outermost_nodes([node])) else node.rebuild(new)
        for node in call.arguments
    ]


def _rebuilt_cheaply(node: TreeNode) -> object:
    """Build a node again, on tensors without values if it takes those, since it may copy them."""
    try:
        return node.rebuild({each: each.value.to("meta") for each in node.tensors()})
    except Exception:
        return node.rebuild({})
