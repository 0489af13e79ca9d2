"""Name each input in the program's guards by the path that `module()` looks for.

A guard is printed from the source that the tracer gave a size, such as `L['image'].shards[0]`,
and `module()` only resolves pytree paths, such as `L['image'][0]`. The sources are mended rather
than the printed guards, because every program derived from this one prints them again.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from .._structure.call import Call, bind
from .._structure.program import input_values, shape_env_of
from ._types import Original


def rename_inputs(
    export: Original, mod: Any, args: Any, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    program = export(mod, args, kwargs, *rest, **options)
    shape_env = shape_env_of(program)
    if shape_env and (renamed := _unresolved_sources(program, bind(mod, args, kwargs), shape_env)):
        for sources in shape_env.var_to_sources.values():
            sources[:] = [_rebased(source, renamed) for source in sources]
        program._guards_code = program._update(
            program.graph_module, program.graph_signature
        )._guards_code
    return program


def delimit_fields(make_guards: Original, guards: list[str], paths: list[Any]) -> Any:
    """Paths are replaced as plain text, so `cache.k` would also match within `cache.k_scale`."""
    texts = {f"L{pytree.keystr(path)}": index for index, path in enumerate(paths)}
    paths = list(paths)
    for text, following in itertools.pairwise(sorted(texts)):
        if following.startswith(text):
            *above, field = paths[texts[text]]
            paths[texts[text]] = path = (*above, pytree.MappingKey(field.name))
            pieces = (re.split(re.escape(text) + r"\b", guard) for guard in guards)
            guards = [f"L{pytree.keystr(path)}".join(each) for each in pieces]
    return make_guards(guards, paths)


def _unresolved_sources(program: ExportedProgram, call: Call, shape_env: Any) -> dict[Any, Any]:
    """The right source for each input whose own would not be resolved."""
    from torch.export import _unlift

    names = program.module_call_graph[0].signature.forward_arg_names
    paths = [
        (pytree.MappingKey(name), *path)
        for name, argument in zip(names, call.arguments, strict=True)
        for path, _ in pytree.tree_leaves_with_path(argument.value)
    ]
    values = input_values(program, call)

    found: dict[Any, Any] = {}
    for leaf, path in zip(call.leaves(), paths, strict=True):
        value: Any = values.get(leaf)
        is_tensor = isinstance(value, torch.Tensor)
        for size in value.shape if is_tensor else [value]:
            # `_expr` is the symbol made for this very axis, before any was found equal to it.
            symbol = size.node._expr if isinstance(size, torch.SymInt) else None
            for source in shape_env.var_to_sources.get(symbol, [])[:1]:
                found.setdefault(getattr(source, "base", source) if is_tensor else source, path)

    printed = [source.name if isinstance(source.name, str) else source.name() for source in found]
    if hasattr(_unlift, "_force_gm_signature_match"):  # what torch resolves stays as it is
        signature = Signature([Parameter(name, Parameter.KEYWORD_ONLY) for name in set(names)])
        printed = _unlift._force_ep_signature_match(printed, paths)
        printed = _unlift._force_gm_signature_match(printed, signature)
    return {
        source: _source_at(path)
        for (source, path), name in zip(found.items(), printed, strict=True)
        if name != f"L{pytree.keystr(path)}"
    }


def _source_at(path: tuple[Any, ...]) -> Any:
    from torch._dynamo.source import AttrSource, GetItemSource, LocalSource

    source = LocalSource(path[0].key)
    for key in path[1:]:
        if isinstance(key, pytree.GetAttrKey):
            source = AttrSource(source, key.name)
        else:
            source = GetItemSource(source, key.idx if hasattr(key, "idx") else key.key)
    return source


def _rebased(source: Any, renamed: dict[Any, Any]) -> Any:
    if source in renamed or not hasattr(source, "base"):
        return renamed.get(source, source)
    base = _rebased(source.base, renamed)
    return source if base is source.base else dataclasses.replace(source, base=base)
