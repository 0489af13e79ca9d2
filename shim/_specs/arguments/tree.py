"""The argument tree: one immutable node for each container, tensor and constant of a call."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree as pytree

from ... import _compat
from ..._errors import Problems, StructureError

MAX_DEPTH = 100
MAX_NODES = 1_000_000
Key = Hashable  # a key of a mapping, or the name of a field


class Kind(enum.Enum):
    """What a node of the tree stands for."""

    TENSOR = enum.auto()
    CONSTANT = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    REGISTERED = enum.auto()
    NOT_PASSED = enum.auto()


_KINDS: dict[Any, Kind] = {
    **dict.fromkeys([list, tuple, deque, namedtuple], Kind.SEQUENCE),
    **dict.fromkeys([dict, OrderedDict, defaultdict], Kind.MAPPING),
}
# Tracing leaves fx's frozen containers in a program's inputs, where callers pass plain ones.
_THAWED = {immutable_list: Kind.SEQUENCE, immutable_dict: Kind.MAPPING}


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class TreeNode:
    """A container or a leaf of a call. `path` is how the user would write it."""

    path: str
    kind: Kind
    value: Any = None
    children: tuple[TreeNode, ...] = ()
    keys: tuple[Key, ...] = ()  # of a mapping, or field names; empty if children only have places
    type: Any = None  # the entry in torch's pytree registry; None for a leaf
    context: Any = None

    @classmethod
    def of(cls, value: object, path: str, above: tuple[int, ...] = ()) -> TreeNode:
        """Return the tree of a Python value."""
        node_type = _compat.node_type(value)
        if node_type not in pytree.SUPPORTED_NODES:
            kind = Kind.TENSOR if isinstance(value, torch.Tensor) else Kind.CONSTANT
            return cls(path, kind, value)
        if id(value) in above or len(above) >= MAX_DEPTH:
            problems = Problems()
            reason = "holds itself" if id(value) in above else f"nests deeper than {MAX_DEPTH}"
            problems.add(path, reason)
            raise StructureError(problems.message("an argument cannot be flattened"))
        above = (*above, id(value))
        values, keys, context = open_container(value)
        paths = _child_paths(path, node_type, keys, len(values))
        children = tuple([cls.of(*child, above) for child in zip(values, paths, strict=True)])
        kind = _KINDS.get(node_type, Kind.REGISTERED)
        return cls(path, kind, value, children, keys, node_type, context)

    @property
    def is_constant(self) -> bool:
        return self.kind is Kind.CONSTANT

    def walk(self) -> Iterator[TreeNode]:
        """Yield this node and all below it, in the order in which torch flattens them."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += node.children[::-1]

    def leaves(self) -> list[TreeNode]:
        return [node for node in self.walk() if node.type is None]

    def tensors(self) -> list[TreeNode]:
        return [node for node in self.walk() if node.kind is Kind.TENSOR]

    def holding(self, values: Iterable[object]) -> Any:
        """Return a new container like this node's, with `values` for its children."""
        return pytree.SUPPORTED_NODES[self.type].unflatten_fn(list(values), self.context)

    def replace(self, new: Mapping[TreeNode, Any]) -> Any:
        """Replace some leaves of the value, and rebuild only the containers above them."""
        if self.type is None:
            return new.get(self, self.value)
        values = [child.replace(new) for child in self.children]
        if all(value is child.value for value, child in zip(values, self.children, strict=True)):
            return self.value
        return self.holding(values)

    def rebuild(self, new: Mapping[TreeNode, Any]) -> Any:
        """Replace some leaves of the value, and rebuild every container for a model to fill."""
        if self.type is None:
            return new.get(self, self.value)
        return self.holding(child.rebuild(new) for child in self.children)


def refuse_too_large(value: object, title: str) -> None:
    """Raise if containers that are shared within a value unfold into more than can be walked."""
    if _count_nodes(value, {}, 0) > MAX_NODES:
        raise StructureError(
            f"{title} unfolds into more than {MAX_NODES:,} containers and leaves, since it holds "
            "the same container many times over"
        )


def _count_nodes(value: object, known: dict[int, int], depth: int) -> int:
    """Count the nodes of plain containers, and visit each once."""
    if not isinstance(value, list | tuple | dict):
        return 1
    if depth > MAX_DEPTH + 2:
        raise StructureError(f"an argument or a spec nests deeper than {MAX_DEPTH}")
    if id(value) not in known:
        # Count it before its children, so that a container which holds itself ends the walk.
        known[id(value)] = 1
        children = value.values() if isinstance(value, dict) else value
        known[id(value)] += sum(_count_nodes(each, known, depth + 1) for each in children)
    return known[id(value)]


def build_from_spec(spec: pytree.TreeSpec, path: str, leaf: Callable[[str], TreeNode]) -> TreeNode:
    """Return the tree of an exported program's input. Only its leaves have values."""
    if spec.is_leaf():
        return leaf(path)
    specs = _compat.child_specs(spec)
    kind = _THAWED.get(spec.type) or _KINDS.get(spec.type, Kind.REGISTERED)
    keys = _keys_in_context(spec.type, spec.context, len(specs))
    paths = _child_paths(path, spec.type, keys, len(specs))
    children = tuple([build_from_spec(*child, leaf) for child in zip(specs, paths, strict=True)])
    return TreeNode(path, kind, None, children, keys, spec.type, spec.context)


def open_container(value: object) -> tuple[list[Any], tuple[Key, ...], Any]:
    """Flatten one level of a pytree node into its children, their keys and its context."""
    node_type = _compat.node_type(value)
    entry = pytree.SUPPORTED_NODES[node_type]
    children, context = entry.flatten_fn(value)
    children = list(children)
    keys = _keys_in_context(node_type, context, len(children))
    if not keys and node_type not in _KINDS and entry.flatten_with_keys_fn:
        entries = [key for key, _ in entry.flatten_with_keys_fn(value)[0]]
        if all(isinstance(key, pytree.GetAttrKey | pytree.MappingKey) for key in entries):
            keys = tuple(getattr(key, "name" if hasattr(key, "name") else "key") for key in entries)
    if not keys and dataclasses.is_dataclass(value):  # flattened by a function of the user's
        fields = dataclasses.fields(value)
        names = {id(getattr(value, field.name, None)): field.name for field in fields}
        if len(names) == len(fields) and all(id(child) in names for child in children):
            keys = tuple(names[id(child)] for child in children)
    return children, keys if len(set(keys)) == len(children) else (), context


def is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _keys_in_context(node_type: object, context: Any, count: int) -> tuple[Key, ...]:
    """Return the keys of a node's children, where its pytree context holds them."""
    if node_type is namedtuple:
        return tuple(context._fields)
    if node_type is defaultdict:
        return tuple(context[1])
    if node_type in (dict, OrderedDict, immutable_dict):
        return tuple(context)
    if dataclasses.is_dataclass(node_type):
        match context:  # register_dataclass keeps the children's names, then the fields set to None
            case [[*names], [*_]] if len(names) == count and all(type(n) is str for n in names):
                return tuple(names)
    return ()


def _child_paths(path: str, node_type: Any, keys: tuple[Key, ...], count: int) -> list[str]:
    if not keys:
        return [f"{path}[{index}]" for index in range(count)]
    if node_type is not namedtuple and issubclass(node_type, Mapping):
        return [f"{path}[{key!r}]" for key in keys]
    return [f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]" for key in keys]


def leaf_paths(spec: pytree.TreeSpec, path: str) -> list[str]:
    """Return the path of each leaf of a spec whose root is called `path`."""
    tree = build_from_spec(spec, path, lambda path: TreeNode(path, Kind.TENSOR))
    return [leaf.path for leaf in tree.leaves()]
