"""Torch's own size checks, which a program without a record keeps and a refusal quotes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils import _pytree as pytree


def delimit_fields(
    make_guards: Callable[..., Any], guards_code: list[str], paths_of_placeholders: Any
) -> Any:
    """Keep one field's name from matching within another's, in torch's guards.

    Paths are replaced as plain text, so `cache.k` would also match within `cache.k_scale`.
    """
    guards = guards_code
    paths = list(paths_of_placeholders)
    texts = {f"L{pytree.keystr(path)}": index for index, path in enumerate(paths)}
    for text, following in itertools.pairwise(sorted(texts)):
        if following.startswith(text):
            *above, field = paths[texts[text]]
            path: pytree.KeyPath = (*above, pytree.MappingKey(field.name))
            paths[texts[text]] = path
            pieces = (re.split(re.escape(text) + r"\b", guard) for guard in guards)
            guards = [f"L{pytree.keystr(path)}".join(each) for each in pieces]
    return make_guards(guards, paths)


def skip_compound_sizes(
    check: Callable[..., Any],
    input_placeholders: Any,
    flat_args_with_path: Any,
    range_constraints: Any,
) -> None:
    """Leave a size such as `past + new` to the operators, as later releases do.

    Torch compares it with the symbolic expression, which refuses a valid call or fixes the sum.
    """
    nodes = input_placeholders
    values = [value for _, value in flat_args_with_path]
    if any(map(_is_compound, range_constraints)) and len(nodes) == len(values):
        nodes = list(map(_as_given, nodes, values))
    check(nodes, flat_args_with_path, range_constraints)


def _is_compound(expr: Any) -> bool:
    return bool(expr.args) and len(expr.free_symbols) > 1


def _as_given(node: torch.fx.Node, value: Any) -> Any:
    traced = node.meta.get("val")
    if not (torch.is_tensor(traced) and torch.is_tensor(value) and traced.dim() == value.dim()):
        return node
    shape = [
        given if isinstance(size, torch.SymInt) and _is_compound(size.node.expr) else size
        for size, given in zip(traced.shape, value.shape, strict=True)
    ]
    stand_in = traced.new_empty_strided(shape, [0] * len(shape))
    return SimpleNamespace(name=node.name, meta={"val": stand_in})
