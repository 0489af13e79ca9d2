"""Name each input in the program's guards by the path that `module()` looks for.

A guard is printed from the source that the tracer gave a size, such as `L['image'].shards[0]`,
and `module()` only resolves pytree paths, such as `L['image'][0]`. The sources are mended rather
than the printed guards, because every program derived from this one prints them again.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from .. import _torch
from .._program.inputs import shape_env_of
from .._sizes.symbols import sizes_of
from .state import Export, Traced

if TYPE_CHECKING:
    from torch._guards import Source
    from torch.fx.experimental.symbolic_shapes import ShapeEnv


def rename_inputs(export: Export, traced: Traced) -> None:
    shape_env = shape_env_of(traced.inputs)
    if shape_env and (renamed := _unresolved_sources(export, traced, shape_env)):
        for sources in shape_env.var_to_sources.values():
            sources[:] = [_rebased(source, renamed) for source in sources]
        _torch.print_guards(traced.program, shape_env)


def _unresolved_sources(
    export: Export, traced: Traced, shape_env: ShapeEnv
) -> dict[Source, Source]:
    """The right source for each input whose own would not be resolved."""
    names = _torch.stored_argument_names(traced.program)
    paths = [
        (pytree.MappingKey(name), *path)
        for name, argument in zip(names, export.call.arguments, strict=True)
        for path, _ in pytree.tree_leaves_with_path(argument.value)
    ]
    found: dict[Source, tuple[Any, ...]] = {}
    for leaf, path in zip(export.call.leaves(), paths, strict=True):
        value = traced.input_for(leaf)
        for size in sizes_of(value):
            symbol = _torch.own_expr(size) if isinstance(size, torch.SymInt) else None
            for source in shape_env.var_to_sources.get(symbol, [])[:1]:
                whole = source if value is size else getattr(source, "base", source)
                found.setdefault(whole, path)

    # What torch resolves stays as it is.
    wanted = {source: f"L{pytree.keystr(path)}" for source, path in found.items()}
    odd = [source for source in found if _torch.source_name(source) != wanted[source]]
    resolved = _torch.as_module_resolves(list(map(_torch.source_name, odd)), paths, names)
    return {
        source: _source_at(found[source])
        for source, name in zip(odd, resolved, strict=True)
        if name != wanted[source]
    }


def _source_at(path: tuple[Any, ...]) -> Source:
    from torch._dynamo.source import AttrSource, GetItemSource, LocalSource

    source = LocalSource(path[0].key)
    for key in path[1:]:
        if isinstance(key, pytree.GetAttrKey):
            source = AttrSource(source, key.name)
        else:
            source = GetItemSource(source, key.idx if hasattr(key, "idx") else key.key)
    return source


def _rebased(source: Source, renamed: dict[Source, Source]) -> Source:
    if source in renamed or not hasattr(source, "base"):
        return renamed.get(source, source)
    base = _rebased(source.base, renamed)
    return source if base is source.base else dataclasses.replace(source, base=base)
