"""The one matcher: pair the children of a node with those of another container.

The other container may hold specs, devices, or the arguments of a later call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from ..._errors import Problems, listed, plural, with_article
from .tree import Kind, TreeNode, is_sequence, open_container

Pairs = list[tuple[TreeNode, Any]]


def match(node: TreeNode, other: Any, problems: Problems, *, whole: bool = False) -> Pairs:
    """Pair what can be paired and report the rest. Unless `whole`, keys may be left out."""
    keyed = node.kind is Kind.MAPPING or bool(node.keys)
    if node.kind is Kind.REGISTERED and _same_class(node, other):
        values, keys, _ = open_container(other)
        # A field that holds None is not a child, so the fields of an instance are matched by name.
        by_name = keyed and len(keys) == len(values)
        other = dict(zip(keys, values, strict=True)) if by_name else values
    elif keyed and node.kind is not Kind.MAPPING and _is_namedtuple(other):
        other = other._asdict()

    if isinstance(other, Mapping) and keyed:
        noun = "key" if node.kind is Kind.MAPPING else "field"
        return match_keys(node, other, problems, noun, whole=whole)
    if is_sequence(other) and node.kind is not Kind.MAPPING:
        return _match_places(node, other, problems)
    if node.kind is Kind.MAPPING:
        wanted = f"the keys {listed(list(node.keys))}, which bind by name"
    elif keyed:
        wanted = plural(len(node.children), "field")
    else:
        wanted = f"{plural(len(node.children), 'element')} by position"
    problems.add(node.path, f"{problems.ours} {wanted}; {problems.theirs} {with_article(other)}")
    return []


def match_keys(
    node: TreeNode,
    other: Mapping[Any, object],
    problems: Problems,
    noun: str,
    *,
    whole: bool = False,
) -> Pairs:
    """Pair a node's children with a mapping's entries. Messages call a key a `noun`."""
    children = dict(zip(node.keys, node.children, strict=True))
    unknown = [key for key in other if key not in children]
    if not whole:
        for key in unknown:
            if node.kind is not Kind.REGISTERED or getattr(node.value, str(key), ...) is not None:
                problems.add_unknown(node.path, noun, key, children)
            elif other[key] is not None:
                problems.add(f"{node.path}.{key}", "is None in the argument")
    elif unknown or len(other) != len(children):
        missing = [key for key in children if key not in other]
        sides = {"unexpected": unknown, "missing": missing}
        detail = "".join(f"; {side} {listed(keys)}" for side, keys in sides.items() if keys)
        problems.add_count(node.path, noun, len(children), len(other), detail)
    return [(child, other[key]) for key, child in children.items() if key in other]


def by_key(path: str, children: Mapping[Any, TreeNode]) -> TreeNode:
    """Return a node for a mapping that the call implies, such as its parameters by name."""
    return TreeNode(path, Kind.MAPPING, {}, tuple(children.values()), tuple(children), dict)


def _match_places(node: TreeNode, other: Sequence[object], problems: Problems) -> Pairs:
    if len(other) != len(node.children):
        problems.add_count(node.path, "element", len(node.children), len(other))
        return []
    return list(zip(node.children, other, strict=True))


def _same_class(node: TreeNode, other: object) -> bool:
    # By name, as torch compares them, so that a class may be defined again.
    return type(other) in pytree.SUPPORTED_NODES and str(type(other)) == str(node.type)


def _is_namedtuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_asdict")
