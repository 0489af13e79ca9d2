"""Calls of a compiled sample with awkward values, and with a dynamic axis at awkward sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import inf, nan

import torch
from torch.utils import _pytree as pytree

from shim._calls.graph.programs import Graphs
from shim._calls.sizes.search import SizeSearch
from shim._calls.trials.subjects import resized_to
from shim._errors import StructureError
from shim._iree.run.entry import Entry

# Each row makes one call. Squares of these still fit into a float.
_FLOATS = ([nan], [inf], [-inf], [0.0, -0.0], [-171.0, 90.0, -3.0], [1e9, -1e15], [1e-15, -1e-9])
_INTS = ([0], [-1, -7], [2**24 + 1, -123456789], [2**53 + 1, -(2**53) - 1])
_BOOLS = ([False], [True])
_LARGEST_NUMBER = 64  # among an operator's arguments, below which a size is tried


def calls(entry: Entry, example: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield those that the entry point takes."""
    # A cast to integers is undefined for a float that is out of their range.
    with_values = [] if any(map(_casts_to_integers, Graphs(entry.program).calls())) else example
    for leaves in *_with_values(with_values), *_with_sizes(entry, example):
        try:
            yield entry.leaves_of(*pytree.tree_unflatten(leaves, entry.program.call_spec.in_spec))
        except StructureError:
            continue


def is_beyond_the_limits(leaves: Sequence[torch.Tensor], results: Iterable[object]) -> bool:
    """Return whether eager has made NaN of an infinity, where docs/iree.md promises nothing."""
    has_nan = any(isinstance(each, torch.Tensor) and each.isnan().any() for each in results)
    return has_nan and any(each.isinf().any() for each in leaves)


def _casts_to_integers(node: torch.fx.Node) -> bool:
    if node.target is not torch.ops.aten.to.dtype:
        return False
    source, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return bool(source.is_floating_point() and not result.is_floating_point())


def _with_values(example: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield every third element of one of the first two tensors is replaced."""
    for at, tensor in enumerate(example[:2]):
        is_float = tensor.is_floating_point() or tensor.is_complex()
        for row in _FLOATS if is_float else _BOOLS if tensor.dtype == torch.bool else _INTS:
            changed = tensor.flatten().clone()
            values = torch.tensor(row).to(tensor.dtype).repeat(len(changed))
            changed[::3] = values[: len(changed[::3])]
            yield [*example[:at], changed.view(tensor.shape), *example[at + 1 :]]


def _with_sizes(entry: Entry, example: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield each dim at 1, at 2, and just below each number among the arguments."""
    arguments = pytree.tree_leaves([node.args for node in Graphs(entry.program).calls()])
    numbers = {abs(x) for x in arguments if type(x) is int and 1 < abs(x) <= _LARGEST_NUMBER}
    assert entry.check.sizes
    search = SizeSearch(entry.check.sizes.contract)
    for dim in search.example:
        for size in sorted({1, 2, *(each - 1 for each in numbers)}):
            yield resized_to(example, search.shapes({dim: size}))
