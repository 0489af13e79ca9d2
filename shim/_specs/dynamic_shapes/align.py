"""Align a spec onto the argument tree: find out what it says about each tensor, or refuse it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from numbers import Integral, Number
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.utils import _pytree as pytree

from ... import _compat
from ..._errors import Problems, StructureError, plural, with_article
from ..arguments.call import Call
from ..arguments.classes import refuse_unregistered
from ..arguments.match import match
from ..arguments.tree import Key, Kind, TreeNode, is_sequence
from .dims import Specs, as_hint, is_dim, is_dynamic, name_of
from .emit import sketch, spec_container
from .readings import readings


class _NamedAxis(NamedTuple):
    """The first axis that a dim's name was given to."""

    node: TreeNode
    axis: int
    dim: object
    size: int


@dataclass
class Alignment:
    """What a spec says about each leaf, in torch's spelling. A leaf with no entry is static."""

    problems: Problems = field(default_factory=Problems)
    specs: Specs = field(default_factory=dict)
    repairs: dict[TreeNode, str] = field(default_factory=dict)
    _named: dict[str, _NamedAxis] = field(default_factory=dict)

    def visit(self, node: TreeNode, spec: Any) -> None:
        """Read the spec of one node, and of all below it."""
        if spec is None:
            if node.type is not None:
                self.repairs[node] = "None for a container"
        elif node.kind is Kind.TENSOR:
            self._tensor(node, spec)
        elif node.kind is Kind.CONSTANT:
            self._constant(node, spec)
        elif node.kind is Kind.NOT_PASSED:
            if not (is_container(spec) and len(spec) == 0):
                self.problems.add(node.path, "was not passed, so its spec can only be None")
        elif _covers(node, spec):
            self.cover(node, spec)
        elif is_dim(spec):
            self._bare_dim(node, spec)
        elif _is_foreign(spec):
            self._set(node, spec)
        else:
            self._container(node, spec)

    def _container(self, node: TreeNode, spec: object) -> None:
        pairs = match(node, spec, self.problems)
        wanted = spec_container(node)
        is_plain_mapping = node.kind is Kind.MAPPING and type(spec) is dict
        if type(spec) is not wanted and not is_plain_mapping:
            self.repairs[node] = f"{type(spec).__name__} for {wanted.__name__}"
        if len(pairs) < len(node.children):
            self.leave_out(set(node.children).difference(child for child, _ in pairs))
        for pair in pairs:
            self.visit(*pair)

    def cover(self, node: TreeNode, axes: Mapping[Key, object]) -> None:
        """Give one `{axis: dim}` to every tensor below a node."""
        self.repairs[node] = "one spec for a container"
        for tensor in node.tensors():
            self._tensor(tensor, axes)

    def leave_out(self, nodes: Set[TreeNode]) -> None:
        self.repairs.update(dict.fromkeys(nodes, "left out, so static"))

    def _tensor(self, node: TreeNode, spec: object) -> None:
        shape = node.value.shape if not node.value.is_nested else [None] * node.value.dim()
        if type(spec) is dict or isinstance(spec, Mapping):
            axes = self._axes(node, spec, len(shape))
            self._set(node, axes)
        elif is_sequence(spec):
            if len(spec) != len(shape):
                self.problems.add(
                    node.path,
                    f"the tensor has {plural(len(shape), 'axis')}, the spec has {len(spec)}",
                )
                return
            axes = dict(enumerate(spec))
            self._set(node, list(spec) if isinstance(spec, list) else tuple(spec))
        elif _is_foreign(spec):
            return self._set(node, spec)
        else:
            return self._bare_dim(node, spec)
        for axis, dim in axes.items():
            if dim is not None:
                self._dim(node, axis, dim, shape[axis])

    def _axes(self, node: TreeNode, spec: Mapping[Key, object], rank: int) -> dict[int, object]:
        axes: dict[int, object] = {}
        for key, dim in spec.items():
            if not _is_axis(key):
                self.problems.add(node.path, f"is a tensor, and axis {key!r} is not an integer")
            elif not -rank <= key < rank:
                self.problems.add(
                    node.path, f"no axis {key}; the tensor has {plural(rank, 'axis')}"
                )
            elif key % rank in axes:
                axis = key % rank
                self.problems.add(node.path, f"axis {axis} is given twice, also as {axis - rank}")
            else:
                axes[int(key) % rank] = dim
                if key < 0:
                    self.repairs[node] = "negative axis"
        return axes

    def _dim(self, node: TreeNode, axis: int, dim: object, size: Any) -> None:
        name = name_of(dim)
        if name is not None:
            first = self._named.setdefault(name, _NamedAxis(node, axis, dim, size))
            # Between two of its own dims torch decides, and `draft_export` recovers.
            if str in (type(dim), type(first.dim)) and first.size != size:
                there = f"{first.size} at axis {first.axis} of {first.node.path}"
                self.problems.add(node.path, f"{name!r} is {size} at axis {axis}, but {there}")
        elif type(dim) is int:
            if dim != size:
                self.problems.add(node.path, f"axis {axis} has size {size}, the spec says {dim}")
        elif not is_dim(dim) and not _is_foreign(dim):
            self.problems.add(
                node.path, f"is a tensor, and axis {axis} has {with_article(dim)} for its dim"
            )

    def _constant(self, node: TreeNode, spec: object) -> None:
        if _is_foreign(spec):
            self._set(node, spec)
        elif type(node.value) is int and (as_hint(spec) or type(spec) is int):
            if not is_dynamic(spec):
                return
            if _compat.HAS_DYNAMIC_INTS:
                return self._set(node, spec)
            self.problems.add(node.path, "this torch cannot make an int dynamic; pass a tensor")
        elif not (is_container(spec) and len(spec) == 0):
            self.problems.add(
                node.path, f"is {with_article(node.value)}, not a tensor; its spec can only be None"
            )

    def _bare_dim(self, node: TreeNode, spec: object) -> None:
        found = "a bare dim" if is_dim(spec) else with_article(spec)
        self.problems.add(node.path, f"the spec is {found}; name the axis, as in {{0: dim}}")

    def _set(self, node: TreeNode, spec: object) -> None:
        if node in self.specs:
            self.problems.add(node.path, "is described twice")
        self.specs[node] = spec


def align(call: Call, spec: object) -> Alignment:
    """Read `spec` against `call`, and raise one error for all that does not fit."""
    alignment = _best_reading(call, spec)
    fits = not alignment.problems
    refuse_unregistered(call.leaves(), alignment.problems)
    if not alignment.problems:
        return alignment
    if fits:
        raise StructureError(
            alignment.problems.message(f"cannot export the arguments of {call.title}")
        )
    headline = f"dynamic_shapes does not fit the arguments of {call.title}"
    footer = "A spec with the right structure:", f"  {sketch(call)}"
    raise StructureError(alignment.problems.message(headline, *footer))


def is_container(spec: object) -> TypeGuard[Any]:
    return isinstance(spec, Mapping) or is_sequence(spec)


def _best_reading(call: Call, spec: object) -> Alignment:
    """Align a spec of any form. The result has the problems, if it does not fit."""
    alignment = Alignment()
    if is_dim(spec):
        alignment.problems.add("", "the spec is a bare dim; name the argument and the axis")
    elif is_container(spec) and len(spec) > 0:
        if not _is_axes(spec):
            return _first_that_fits(call, spec)
        for argument in call.arguments:
            alignment.cover(argument, spec)
    return alignment


def _first_that_fits(call: Call, spec: Mapping[Key, object] | Sequence[object]) -> Alignment:
    """Align by the first reading that fits, or else by the one with the fewest problems."""
    failed = []
    for pairs, problems in readings(call, spec):
        alignment = Alignment(problems)
        for pair in pairs:
            alignment.visit(*pair)
        if not problems:
            named = {each for node, _ in pairs for each in (node, *node.children)}
            alignment.leave_out(set(call.arguments) - named)
            return alignment
        failed.append(alignment)
    return min(reversed(failed), key=lambda alignment: alignment.problems.count)


def _is_axis(key: object) -> TypeGuard[int]:
    return type(key) is int or (isinstance(key, Integral) and not isinstance(key, bool))


def _is_axes(spec: object) -> bool:
    return isinstance(spec, Mapping) and all(
        _is_axis(key) and (dim is None or is_dim(dim)) for key, dim in spec.items()
    )


def _covers(node: TreeNode, spec: Any) -> bool:
    """Return whether `spec` is one `{axis: dim}` for all tensors in a container."""
    if not _is_axes(spec):
        return False
    # In a dict with integer keys it can be both, and then torch's reading wins.
    children = dict(zip(node.keys, node.children, strict=False))
    return not node.keys or not all(
        key in children and (dim is None or children[key].kind is Kind.CONSTANT)
        for key, dim in spec.items()
    )


def _is_foreign(spec: object) -> bool:
    """Return whether it means nothing to the shim, and perhaps something to a later torch."""
    plain = isinstance(spec, Mapping | Sequence | Set | Number | torch.Tensor)
    return not (plain or is_dim(spec) or type(spec) in pytree.SUPPORTED_NODES)
