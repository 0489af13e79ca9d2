"""Make AOTInductor's packages for any structure that can be saved, and check their calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from inspect import Signature
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _compat
from .._calls.program.modules import check_of
from .._calls.program.standalone import StandaloneCheck
from .._patches import is_in_force
from .._specs.arguments.call import Call, argument_paths
from .._specs.arguments.conform import conform_or_raise
from .._specs.arguments.tree import Kind, TreeNode, build_from_spec
from . import structures

_CHECK = "shim.check"  # in a package's metadata


def write_settings(
    flatten: Callable[..., Any],
    gm: torch.fx.GraphModule,
    args: Any,
    kwargs: Any = None,
    **options: Any,
) -> Any:
    """Put into a package's settings what its calls have to meet."""
    check = check_of(gm)
    text = StandaloneCheck.text_of(check) if check and is_in_force("inductor-sizes") else None
    if is_in_force("inductor-types"):
        inputs, settings = _with_specs(flatten, gm, args, kwargs, **options)
    else:
        inputs, settings = flatten(gm, args, kwargs, **options)
    if text:
        metadata = settings.get("aot_inductor.metadata", {}) | {_CHECK: text}
        settings = settings | {"aot_inductor.metadata": metadata}
    return inputs, settings


def _with_specs(
    flatten: Callable[..., Any],
    gm: torch.fx.GraphModule,
    args: Any,
    kwargs: Any = None,
    **options: Any,
) -> Any:
    """Flatten a call as torch does, and write its structures where torch cannot."""
    in_spec = _compat.input_spec_of(gm)
    if in_spec is None or gm._out_spec is None:
        return flatten(gm, args, kwargs, **options)
    texts = structures.dumps(in_spec, "input"), structures.dumps(gm._out_spec, "output")
    if not any(map(structures.needs_shim, texts)):
        return flatten(gm, args, kwargs, **options)
    # Torch writes no structure for a graph that has none, and ours goes in its place.
    args, kwargs = conform_or_raise(_call_for(texts[0]), tuple(args), kwargs or {})
    gm.graph.set_codegen(torch.fx.graph.CodeGen())
    gm.recompile()
    del gm._in_spec, gm._out_spec
    inputs, settings = flatten(gm, args, kwargs, **options)
    names = "aot_inductor.serialized_in_spec", "aot_inductor.serialized_out_spec"
    return inputs, settings | dict(zip(names, texts, strict=True))


def call_package(run: Callable[..., Any], self: Any, /, *args: object, **kwargs: object) -> object:
    """Call a package, with the arguments in the containers and the order that it was made for."""
    in_text, out_text = self.loader.get_call_spec()
    if not in_text:
        return run(self, *args, **kwargs)
    exported = _call_for(in_text)
    args, kwargs = conform_or_raise(exported, args, kwargs)
    if _CHECK not in vars(self):
        text = self.loader.get_metadata().get(_CHECK)
        vars(self)[_CHECK] = text and StandaloneCheck(text)
    if vars(self)[_CHECK]:
        vars(self)[_CHECK].forward(*pytree.tree_leaves((args, kwargs)))
    if not (structures.needs_shim(in_text) or structures.needs_shim(out_text)):
        return run(self, *args, **kwargs)
    tensors = list(filter(torch.is_tensor, pytree.tree_leaves((args, kwargs))))
    return pytree.tree_unflatten(self.loader.run(tensors), structures.loads(out_text))


@functools.lru_cache(64)
def _call_for(text: str) -> Call:
    """Return the call that a package takes.

    A package holds no names of parameters, so positionals go by their place.
    """
    args, kwargs = _compat.child_specs(structures.loads(text))
    paths = argument_paths(Signature(), args.num_children, kwargs.context)
    specs = _compat.child_specs(args) + _compat.child_specs(kwargs)
    nodes = [
        build_from_spec(spec, path, lambda at: TreeNode(at, Kind.TENSOR))
        for spec, path in zip(specs, paths, strict=True)
    ]
    return Call("the compiled package", (Signature(),), tuple(nodes), tuple(kwargs.context))
