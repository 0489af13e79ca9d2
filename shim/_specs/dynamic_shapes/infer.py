"""Work out a spec from several example calls."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ... import _compat
from ..._errors import Problems, StructureError, plural, with_article
from ..arguments.call import Arguments, Call, bind
from ..arguments.conform import conform
from ..arguments.tree import Kind, TreeNode, is_sequence
from .align import align
from .emit import emit


def infer_shapes(model: object, examples: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Return a spec in which the axes that vary between `(args, kwargs)` examples are dynamic.

    Axes that are equal in every example share one name.

    Raises:
        StructureError: the examples differ in structure, rank, dtype or a constant.
    """
    first, *others = _bind_all(model, list(examples))
    align(first, None)
    other_leaves = [_like(first, other, number) for number, other in enumerate(others, 1)]
    columns = zip(first.leaves(), *other_leaves, strict=True)

    names: dict[tuple[int, ...], str] = {}
    specs: dict[TreeNode, dict[int, str]] = {}
    for leaf, *counterparts in columns:
        if leaf.kind is not Kind.TENSOR:
            continue
        shapes = [node.value.shape for node in (leaf, *counterparts)]
        for axis, sizes in enumerate(zip(*shapes, strict=True)):
            if len(set(sizes)) > 1:
                if sizes not in names:
                    names[sizes] = _new_name(leaf.path, axis, names.values())
                specs.setdefault(leaf, {})[axis] = names[sizes]
    return dict(emit(first, specs))


def conformed(model: object, first: Call, inputs: Any) -> Any:
    """Copy torch's `AdditionalInputs`, with each example in the containers of the first."""
    copy = torch.export.AdditionalInputs()
    for number, other in enumerate(_compat.examples_in(inputs), 1):
        copy.add(*_conformed(first, bind(model, *other), number))
    return copy


def _bind_all(model: object, examples: list[Any]) -> list[Call]:
    if len(examples) < 2:
        raise StructureError(f"infer_shapes needs two or more examples, not {len(examples)}")
    for number, example in enumerate(examples):
        is_pair = is_sequence(example) and len(example) == 2
        if not (is_pair and isinstance(example[1], Mapping | None)):
            raise StructureError(f"examples[{number}] must be a pair of args and kwargs")
    return [bind(model, *example) for example in examples]


def _conformed(first: Call, other: Call, number: int) -> Arguments:
    problems = _problems_of(number)
    arguments = conform(first, *other.values(), problems)
    problems.raise_any(_headline(first))
    return arguments


def _problems_of(number: int) -> Problems:
    return Problems(ours="examples[0] has", theirs=f"examples[{number}] has")


def _headline(first: Call) -> str:
    return f"the examples of {first.title} differ in more than sizes"


def _like(first: Call, other: Call, number: int) -> list[TreeNode]:
    """Return the leaves of `other`, in the order of those of `first`."""
    leaves = TreeNode.of(_conformed(first, other, number), "").leaves()
    problems = _problems_of(number)
    for ours, theirs in zip(first.leaves(), leaves, strict=False):
        expected = _describe(ours)
        found = _describe(theirs)
        if expected != found:
            problems.add(ours.path, f"{problems.ours} {expected}, {problems.theirs} {found}")
    problems.raise_any(_headline(first))
    return leaves


def _describe(leaf: TreeNode) -> str:
    """Return all that two examples must agree on."""
    value = leaf.value
    if leaf.kind is Kind.TENSOR:
        dtype = str(value.dtype).removeprefix("torch.")
        return f"a {dtype} tensor with {plural(value.dim(), 'axis')}"
    return with_article(value) if isinstance(value, torch.nn.Module) else repr(value)


def _new_name(path: str, axis: int, taken: Iterable[str]) -> str:
    """Name a dim after the first axis that has it, as `cache_2` for axis 2 of `cache[0].key`."""
    words = re.findall(r"[^\W\d]\w*", path) or ["dim"]
    short = [f"{words[0]}_{axis}", f"{words[-1]}_{axis}"]
    numbered = (f"{short[-1]}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain(short, numbered) if name not in taken)
