"""Bind the arguments of a call to the parameters of `forward`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.utils._pytree import TreeSpec

from ... import _compat
from ..._errors import CallError, with_article
from .tree import Kind, TreeNode, is_sequence, refuse_too_large

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_ADVICE_FOR_HOOKS = (
    ". Export binds them before the model's pre-hooks run, so give a default to a parameter that "
    "a hook supplies"
)


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a model, as trees."""

    title: str
    # Torch reads a spec against the first, and paths are named after the last. There are two for
    # a module that was compiled or made from a program, whose `forward` has other parameters.
    signatures: tuple[Signature, ...]
    # In the order of the graph's inputs: by position, then by keyword.
    arguments: tuple[TreeNode, ...]
    keywords: tuple[str, ...]
    knows_signature: bool = True

    def split(self, values: Sequence[Any]) -> Arguments:
        """Turn one value for each argument into `(args, kwargs)`, as the call passed them."""
        count = len(self.arguments) - len(self.keywords)
        return tuple(values[:count]), dict(zip(self.keywords, values[count:], strict=True))

    def values(self, new: Mapping[TreeNode, Any] = {}) -> Arguments:
        """Return the call as `(args, kwargs)`, with the leaves in `new` replaced."""
        return self.split([node.replace(new) if new else node.value for node in self.arguments])

    def rebuilt(self, new: Mapping[TreeNode, Any]) -> Arguments:
        """Return the call in new containers, so that a model may change them."""
        return self.split([node.rebuild(new) for node in self.arguments])

    def holding(self, leaves: Sequence[Any]) -> Arguments:
        """Return the call in new containers, with a value for each leaf in order."""
        return self.rebuilt(dict(zip(self.leaves(), leaves, strict=True)))

    def with_containers(self, in_spec: TreeSpec) -> Call:
        """Return a program's call with real containers, since only those name their fields."""
        args, kwargs = in_spec.unflatten([leaf.value for leaf in self.leaves()])
        paths = [node.path for node in self.arguments]
        return replace(self, arguments=tuple(map(TreeNode.of, [*args, *kwargs.values()], paths)))

    def nodes(self) -> list[TreeNode]:
        return [node for argument in self.arguments for node in argument.walk()]

    def leaves(self) -> list[TreeNode]:
        return [node for node in self.nodes() if node.type is None]

    def tensors(self) -> list[TreeNode]:
        return [node for node in self.nodes() if node.kind is Kind.TENSOR]

    def parameters(self, signature: Signature) -> dict[str, TreeNode]:
        """Return a node for each parameter in the signature's order, passed or not."""
        args, kwargs = self.split(self.arguments)
        bound = signature.bind_partial(*args, **kwargs).arguments
        return {name: _parameter(name, bound.get(name)) for name in signature.parameters}


def bind(model: object, args: object, kwargs: object = None) -> Call:
    """Return the argument tree of `model(*args, **kwargs)`."""
    title, signatures = _describe(model)
    if isinstance(args, torch.Tensor):
        args = (args,)
    args = () if args is None else args
    kwargs = {} if kwargs is None else kwargs
    if not is_sequence(args):
        raise CallError(f"args must be a sequence or one tensor, not {with_article(args)}")
    if not isinstance(kwargs, Mapping):
        raise CallError(f"kwargs must be a mapping, not {with_article(kwargs)}")
    try:
        signatures[-1].bind_partial(*args, **kwargs)
    except TypeError:
        # The arguments do not fit the inner model, but a hook on the outer one may adapt them.
        signatures = signatures[:1]
    try:
        signatures[0].bind(*args, **kwargs)
    except TypeError as error:
        has_hooks = isinstance(model, torch.nn.Module) and model._forward_pre_hooks
        advice = _ADVICE_FOR_HOOKS if has_hooks else ""
        raise CallError(f"the arguments do not fit {title}: {error}{advice}") from None
    refuse_too_large([*args, *kwargs.values()], f"the call of {title}")
    paths = argument_paths(signatures[-1], len(args), kwargs)
    arguments = tuple(map(TreeNode.of, [*args, *kwargs.values()], paths))
    return Call(title, signatures, arguments, tuple(kwargs))


def argument_paths(signature: Signature, count: int, keywords: Iterable[str]) -> list[str]:
    """Return what to call each argument. The name is the same by position and by keyword."""
    by_kind: dict[Any, list[str]] = {}
    for parameter in signature.parameters.values():
        by_kind.setdefault(parameter.kind, []).append(parameter.name)
    only_by_position = by_kind.get(Parameter.POSITIONAL_ONLY, [])
    named = only_by_position + by_kind.get(Parameter.POSITIONAL_OR_KEYWORD, [])
    star = by_kind.get(Parameter.VAR_POSITIONAL)
    stars = by_kind.get(Parameter.VAR_KEYWORD)

    paths = named[:count]
    for index in range(len(named), count):
        paths.append(f"{star[0]}[{index - len(named)}]" if star else f"args[{index}]")
    for key in keywords:
        paths.append(f"{stars[0]}[{key!r}]" if stars and key in only_by_position else key)
    return paths


def _describe(model: Any) -> tuple[str, tuple[Signature, ...]]:
    """Return the model's name for messages, and its signatures as `Call` holds them."""
    if not isinstance(model, torch.nn.Module):
        function = model.func if isinstance(model, functools.partial) else model
        return getattr(function, "__qualname__", "the model"), (inspect.signature(model),)
    try:
        signature = inspect.signature(model.forward)
    except ValueError:
        # The `forward` of a TorchScript module may have no signature.
        signature = inspect.signature(lambda *args, **kwargs: None)
    if _compat.is_compiled(model):
        title, inner = _describe(model._orig_mod)
        return title, (signature, inner[-1])
    title = f"{type(model).__name__}.forward"
    recorded = getattr(model.forward, "recorded", None)
    return title, (signature, recorded) if isinstance(recorded, Signature) else (signature,)


def _parameter(
    name: str, bound: TreeNode | tuple[TreeNode, ...] | dict[str, TreeNode] | None
) -> TreeNode:
    """Return the node for a parameter, from what `Signature.bind` has given it."""
    if bound is None:
        return TreeNode(name, Kind.NOT_PASSED)
    if isinstance(bound, tuple):
        return TreeNode(name, Kind.SEQUENCE, (), bound, type=tuple)
    if isinstance(bound, dict):
        return TreeNode(
            name, Kind.MAPPING, {}, tuple(bound.values()), tuple(bound), dict, list(bound)
        )
    return bound
