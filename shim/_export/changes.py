"""Note what a call of a model assigns to: its own tensors, and the containers it is given."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from .._arguments.call import Call
from .._arguments.tree import Kind, TreeNode, open_container
from .._sizes.layouts import Storage, storages_in

_Held = dict[str, tuple[torch.Tensor, list[Storage]]]


@dataclass
class Changes:
    """What a call has changed in Python, where a graph records nothing."""

    # The paths of the input containers that the model changed and did not return.
    containers: list[str] = field(default_factory=list)
    # The names of the tensors that the model assigned to, as in `self.x = y`.
    assigned: list[str] = field(default_factory=list)
    # The name of each of the model's tensors, by the id that it had when the model was called.
    names: dict[int, str] = field(default_factory=dict)

    @contextmanager
    def noted(self, model: torch.nn.Module, call: Call) -> Iterator[None]:
        """Watch the model's calls within the block. They have the arguments that `call` has."""
        before: list[tuple[list[TreeNode], _Held]] = []

        def begin(_: object, args: Sequence[object], kwargs: dict[str, object]) -> None:
            paths = [node.path for node in call.arguments]
            trees = list(map(TreeNode.of, [*args, *kwargs.values()], paths))
            # A node that makes its leaves anew each time would always seem to have changed.
            before.append(([each for each in trees if not _has_changed(each)], _held_by(model)))

        def end(_: object, args: object, result: object) -> None:
            trees, held = before.pop()
            self.containers = [path for each in trees for path in _unreturned(each, result)]
            self._compare(held, _held_by(model))

        with (
            model.register_forward_pre_hook(begin, with_kwargs=True, prepend=True),
            model.register_forward_hook(end),
        ):
            yield

    def _compare(self, before: _Held, after: _Held) -> None:
        self.names = {id(tensor): name for name, (tensor, _) in before.items()}
        self.assigned = []
        for name in filter(after.__contains__, before):
            old, old_memory = before[name]
            new, new_memory = after[name]
            if new is not old and old_memory != new_memory and not _is_a_cast(old, new):
                self.assigned.append(name)


def _held_by(model: torch.nn.Module) -> _Held:
    return {
        f"{prefix}.{name}".lstrip("."): (tensor, storages_in(tensor))
        for prefix, module in model.named_modules()
        for holder in (vars(module), module._parameters, module._buffers)
        for name, tensor in holder.items()
        if isinstance(tensor, torch.Tensor)
    }


def _is_a_cast(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Whether it looks like `self.x = self.x.to(...)`, which changes nothing from then on."""
    with torch._C.DisableTorchFunction():
        return (old.dtype, old.device) != (new.dtype, new.device)


def _unreturned(node: TreeNode, result: object) -> Iterator[str]:
    """The containers, at or below a node, that have changed and are not in the result."""
    if not _has_changed(node):
        return
    now = _leaves(node.value)
    returned = [each for each in TreeNode.of(result, "").walk() if each.type is not None]
    if any(x.value is node.value or _are_same(_leaves(x.value), now) for x in returned):
        return
    children = open_container(node.value)[0]
    if node.kind is Kind.REGISTERED or not _are_same(children, [x.value for x in node.children]):
        yield node.path
    else:
        for child in node.children:
            yield from _unreturned(child, result)


def _has_changed(node: TreeNode) -> bool:
    before = [leaf.value for leaf in node.leaves()]
    return node.type is not None and not _are_same(_leaves(node.value), before)


def _leaves(value: object) -> list[object]:
    return [leaf.value for leaf in TreeNode.of(value, "").leaves()]


def _are_same(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))
