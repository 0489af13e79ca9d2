"""Note what a call of a model assigns to: its own tensors and attributes, and its arguments."""

from __future__ import annotations

import json
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ..._specs.arguments.call import Call
from ..._specs.arguments.tree import Kind, TreeNode, open_container
from ..program.refills import Refill, Source, steps_to_nodes
from ..python_state import PythonState
from ..sizes.provenance import Storage, storages_in

_Held = dict[str, tuple[torch.Tensor, list[Storage]]]


@dataclass
class Changes:
    """What a call has changed in Python, where a graph records nothing."""

    # The changes to input containers that a program can repeat, and the paths of the others.
    refills: list[Refill] = field(default_factory=list)
    containers: list[str] = field(default_factory=list)
    # The names of the tensors that the model assigned to, as in `self.x = y`.
    assigned: list[str] = field(default_factory=list)
    # The name of each of the model's tensors, by the id that it had when the model was called.
    names: dict[int, str] = field(default_factory=dict)
    # The paths of whatever else has changed within the model. None before its first call.
    attributes: list[str] | None = None

    @contextmanager
    def noted(
        self, model: torch.nn.Module, call: Call, state: PythonState, *, knows_numbers: bool
    ) -> Iterator[None]:
        """Watch the model's calls within the block. They have the arguments that `call` has.

        With `knows_numbers`, no plain number that the model computes can stem from a dynamic size.
        """
        before: list[tuple[TreeNode, list[TreeNode], _Held]] = []

        def begin(_: object, args: Sequence[object], kwargs: dict[str, object]) -> None:
            paths = [node.path for node in call.arguments]
            trees = tuple(map(TreeNode.of, [*args, *kwargs.values()], paths))
            # A node that makes its leaves anew each time would always seem to have changed.
            steady = [each for each in trees if not _has_changed(each)]
            before.append((TreeNode("", Kind.SEQUENCE, (), trees), steady, _held_by(model)))

        def end(_: object, args: object, result: object) -> None:
            arguments, steady, held = before.pop()
            changed = [node for each in steady for node in _changed_containers(each)]
            self._sort(changed, arguments, result, knows_numbers)
            self._compare(held, _held_by(model))
            # Early releases call the model twice, and copy its containers in between.
            self.attributes = state.changed() if self.attributes is None else self.attributes

        with (
            model.register_forward_pre_hook(begin, with_kwargs=True, prepend=True),
            model.register_forward_hook(end),
        ):
            yield

    def _sort(
        self, changed: list[TreeNode], arguments: TreeNode, result: object, knows_numbers: bool
    ) -> None:
        """Tell the changes that can be repeated from those that cannot."""
        self.refills = []
        self.containers = []
        if not changed:
            return
        sources = _Sources(arguments, TreeNode.of(result, ""), knows_numbers)
        for node in changed:
            try:
                self.refills.append(sources.refill_of(node))
            except _NoSource:
                self.containers += [] if sources.returns(node) else [node.path]

    def _compare(self, before: _Held, after: _Held) -> None:
        self.names = {id(tensor): name for name, (tensor, _) in before.items()}
        self.assigned = []
        for name in filter(after.__contains__, before):
            old, old_memory = before[name]
            new, new_memory = after[name]
            if new is not old and old_memory != new_memory and not _is_a_cast(old, new):
                self.assigned.append(name)


class _NoSource(Exception):
    """A container holds something that is neither an input nor a result."""


class _Sources:
    """Says of a value where it lies among the inputs or the results of one call."""

    def __init__(self, arguments: TreeNode, result: TreeNode, knows_numbers: bool) -> None:
        self._result = result
        self._knows_numbers = knows_numbers
        self._inputs = steps_to_nodes(arguments)
        self._results = {id(x.value): ("result", *at) for x, at in steps_to_nodes(result).items()}
        self._known = self._results | {
            id(x.value): ("input", *at) for x, at in self._inputs.items()
        }

    def refill_of(self, node: TreeNode) -> Refill:
        if node not in self._inputs:
            raise _NoSource
        steps = self._inputs[node]
        if node.kind is not Kind.REGISTERED:
            return Refill(steps, self._container(TreeNode.of(node.value, ""), node))
        if not type(node.value).__dictoffset__:
            raise _NoSource
        if id(node.value) in self._results:
            return Refill(steps, self._results[id(node.value)])
        now = TreeNode.of(node.value, "")
        context = None if now.context == node.context else json.dumps(self._plain(now.context))
        return Refill(steps, self._container(now, node), context)

    def returns(self, node: TreeNode) -> bool:
        """Return whether the result has a container with all that this one now holds."""
        now = _leaves(node.value)
        returned = (each for each in self._result.walk() if each.type is not None)
        return any(_are_same(_leaves(each.value), now) for each in returned)

    def _container(self, now: TreeNode, old: TreeNode | None = None) -> Source:
        """Copy a node's children into a plain container. The node was `old` before the call."""
        is_mapping = now.kind is Kind.MAPPING
        keys = now.keys if is_mapping else range(len(now.children))
        reachable = [each for each in (old.children if old else ()) if each in self._inputs]
        kept: dict[object, TreeNode] = {self._inputs[each][-1]: each for each in reachable}
        sources = [self._of(x, kept.get(key)) for key, x in zip(keys, now.children, strict=True)]
        if not is_mapping:
            return ("tuple" if now.type is tuple else "list", *sources)
        if not all(type(key) in (str, int) for key in keys):
            raise _NoSource
        return ("dict", *zip(keys, sources, strict=True))

    def _of(self, now: TreeNode, old: TreeNode | None) -> Source:
        if old is not None and old.value is now.value:
            return ("input", *self._inputs[old])
        if now.is_constant and isinstance(now.value, int | float | str | None):
            return ("constant", self._plain(now.value))
        if id(now.value) in self._known:
            return self._known[id(now.value)]
        if now.type not in (list, tuple, dict):
            raise _NoSource
        return self._container(now, old)

    def _plain(self, value: object) -> object:
        """Return the value itself, if JSON holds it and it is the same at each call."""
        numbers = (int, float) if self._knows_numbers else ()
        if type(value) is list:
            return list(map(self._plain, value))
        if type(value) not in (bool, str, type(None), *numbers):
            raise _NoSource
        return value


def _held_by(model: torch.nn.Module) -> _Held:
    return {
        f"{prefix}.{name}".lstrip("."): (tensor, storages_in(tensor))
        for prefix, module in model.named_modules()
        for holder in (vars(module), module._parameters, module._buffers)
        for name, tensor in holder.items()
        if isinstance(tensor, torch.Tensor)
    }


def _is_a_cast(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Return whether a change looks like `self.x = self.x.to(...)`, which happens only once."""
    with torch._C.DisableTorchFunction():
        return (old.dtype, old.device) != (new.dtype, new.device)


def _changed_containers(node: TreeNode) -> Iterator[TreeNode]:
    """Yield the containers, at or below a node, that hold other children than they did."""
    if not _has_changed(node):
        return
    if not _are_same(open_container(node.value)[0], [each.value for each in node.children]):
        yield node
    for child in node.children:
        yield from _changed_containers(child)


def _has_changed(node: TreeNode) -> bool:
    before = [leaf.value for leaf in node.leaves()]
    return node.type is not None and not _are_same(_leaves(node.value), before)


def _leaves(value: object) -> list[object]:
    return [leaf.value for leaf in TreeNode.of(value, "").leaves()]


def _are_same(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))
