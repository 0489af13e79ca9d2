"""Name each input in the program's guards by the path that `module()` looks for.

A guard is printed from the source that the tracer gave a size, such as `L['image'].shards[0]`,
and `module()` only resolves pytree paths, such as `L['image'][0]`. The sources are mended rather
than the printed guards, because every program derived from this one prints them again.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from torch.utils import _pytree as pytree

from ... import _compat
from ..._patches.steps import step
from ..programs.constraints import Constraints
from ..programs.symbols import sizes_of
from . import internals
from .state import Export, Traced

if TYPE_CHECKING:
    from torch._guards import Source


@step("guard-paths")
def rename_inputs(export: Export, traced: Traced) -> None:
    """Replace each source of a size that `module()` would not resolve."""
    constraints = Constraints.of(traced.program, traced.inputs)
    if not constraints:
        return
    renamed = _unresolved_sources(export, traced, constraints)
    if renamed:
        constraints.rename_sources(lambda source: _rebased(source, renamed))


def _unresolved_sources(
    export: Export, traced: Traced, constraints: Constraints
) -> dict[Source, Source]:
    """Return the right source for each input whose own would not be resolved."""
    names = _compat.stored_argument_names(traced.program)
    paths = [
        (pytree.MappingKey(name), *path)
        for name, argument in zip(names, export.call.arguments, strict=True)
        for path, _ in pytree.tree_leaves_with_path(argument.value)
    ]
    found: dict[Source, pytree.KeyPath] = {}
    for leaf, path in zip(export.call.leaves(), paths, strict=True):
        value = traced.input_for(leaf)
        for size in sizes_of(value):
            source = constraints.source_of(size)
            if source:
                whole = source if value is size else getattr(source, "base", source)
                found.setdefault(whole, path)

    # A source that torch can already resolve keeps its text.
    wanted = {source: f"L{pytree.keystr(path)}" for source, path in found.items()}
    odd = [source for source in found if _compat.source_name(source) != wanted[source]]
    resolved = internals.as_module_resolves(list(map(_compat.source_name, odd)), paths, names)
    return {
        source: _source_at(found[source])
        for source, name in zip(odd, resolved, strict=True)
        if name != wanted[source]
    }


def _source_at(path: tuple[Any, ...]) -> Source:
    from torch._dynamo.source import AttrSource, GetItemSource, LocalSource

    source: Source = LocalSource(path[0].key)
    for key in path[1:]:
        if isinstance(key, pytree.GetAttrKey):
            source = AttrSource(source, key.name)
        else:
            source = GetItemSource(source, key.idx if hasattr(key, "idx") else key.key)
    return source


def _rebased(source: Any, renamed: dict[Source, Source]) -> Any:
    if source in renamed or not hasattr(source, "base"):
        return renamed.get(source, source)
    base = _rebased(source.base, renamed)
    return source if base is source.base else dataclasses.replace(source, base=base)
