"""Find out in eager whether a model tells apart calls that its program would take for the same.

No hook sees `isinstance(xs, tuple)`, `q is k` or `x.contiguous() is x`. So where code that has run
holds such a test, the model runs on its example and on a variant of that. If it only fails on the
variant, it has no result for the program to differ from.
"""

from __future__ import annotations

import functools
import itertools
from collections import UserDict, namedtuple
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._errors import Problems
from ..._specs.arguments.call import Arguments, Call
from ..._specs.arguments.conform import Change
from ..._specs.arguments.tree import Kind, TreeNode
from ..._specs.export.state import Traced
from ..._specs.programs.inputs import user_inputs
from ..._specs.programs.symbols import static_size
from ..graph.aliasing import written_placeholders
from ..program.reads import Reads
from ..sizes.contract import Finding
from ..sizes.expressions import Shapes
from ..sizes.provenance import storages_in
from ..trials import subjects
from ..trials.trials import Trials
from .state import WatchedExport
from .trying import ModelPair

# Makes a call of the model from its tree and from a value for each leaf.
_MakeCall = Callable[[Call, Sequence[Any]], Arguments]

_TELL_A_CLASS = (
    *("isinstance", "type", "__class__", "hasattr", "getattr", "MATCH_CLASS", "MATCH_MAPPING"),
    *("str", "repr"),
)
_WALK_A_DICT = (
    *("values", "items", "keys", "GET_ITER", "list", "tuple", "iter", "popitem", "map", "zip"),
    *("tree_leaves", "tree_flatten"),
)
# Among up to this many tensors, each pair is tried as one and the same tensor.
_FEW = 4


def told_apart(export: WatchedExport, traced: Traced, trials: Trials[ModelPair]) -> Reads:
    """Return the containers, identities and layouts for which the model computes something else."""

    def differs(variant: _MakeCall, usual: _MakeCall | None = None) -> bool:
        """Return whether a variant gives another result. One that cannot run counts as such."""
        call = trials.usual_call if trials.can_run else None
        finding = call and trials.run(_compared, call.shapes, call.seed, variant, usual)
        return finding in (Finding.DIFFERS, None)

    changes = _possible_changes(export)
    containers = [each for each in changes if differs(functools.partial(_changed, each))]
    identities: list[tuple[int, ...]] = []
    for groups in _possible_identities(export, traced):
        as_one = functools.partial(_repeated, groups, False)
        as_equal = functools.partial(_repeated, groups, True)
        identities += groups if differs(as_one, as_equal) else []
    roots = export.capture.layouts.visible_roots(suspected=True)
    inputs = enumerate(traced.inputs)
    layouts = {at: roots[x] for at, each in inputs for x in storages_in(each) if x in roots}
    if layouts and not differs(functools.partial(_restrided, list(layouts))):
        layouts = {}
    return Reads((), tuple(layouts.items()), tuple(identities), tuple(containers))


def _compared(
    pair: ModelPair, shapes: Shapes, seed: int, variant: _MakeCall, usual: _MakeCall | None
) -> Finding:
    """Compare the model on a variant with the model on the usual call."""
    leaves = subjects.inputs_at(pair.example, shapes, seed)
    varied, plain = (
        pair.reference._replace(arguments=functools.partial(each, pair.export.call))
        for each in (variant, usual or Call.holding)
    )
    expected = varied.attempt(leaves)
    actual = expected and (plain.attempt(leaves) if usual else pair.expected_at(shapes, seed))
    return varied.judge(actual, expected, leaves)


def refuse_repeated(export: WatchedExport, traced: Traced, reads: Reads) -> None:
    """Refuse an example that has one tensor twice, if the model tests for that."""
    leaves = export.call.leaves()
    # A model that writes to one of them differs for that alone, and its example only saves typing.
    written = written_placeholders(traced.program) if reads.identities else set()
    inputs = user_inputs(traced.program)
    problems = Problems()
    for group in reads.identities:
        for one, other in itertools.combinations(group, 2):
            is_written = not written.isdisjoint(inputs[at] for at in group)
            if leaves[one].value is leaves[other].value and not is_written:
                text = f"is the same tensor as {leaves[one].path}, and the model tests for that"
                problems.add(leaves[other].path, f"{text}; pass it once, or pass two tensors")
    problems.raise_any(
        f"the program would differ from {export.call.title} on its own example", patch="read-inputs"
    )


def _possible_changes(export: WatchedExport) -> Iterator[Change]:
    nodes = export.call.nodes()
    mappings = [node for node in nodes if node.kind is Kind.MAPPING]
    if export.code.mentions(*_TELL_A_CLASS):
        if any(node.type in (tuple, namedtuple) for node in nodes):
            yield Change.TUPLE
        if any(node.type is list for node in nodes):
            yield Change.LIST
        if mappings:
            yield Change.DICT
    has_order = len(_collected(export.call)) > 1 or any(len(x.keys) > 1 for x in mappings)
    if has_order and export.code.mentions(*_WALK_A_DICT):
        yield Change.ORDER


def _possible_identities(
    export: WatchedExport, traced: Traced
) -> Iterator[Sequence[tuple[int, ...]]]:
    """Ways to pass one tensor for several inputs: for each pair of a few, and for all at once."""
    if not export.code.compares_identities():
        return
    by_kind: dict[object, list[int]] = {}
    for at, value in enumerate(traced.inputs):
        if isinstance(value, torch.Tensor) and not value.is_nested:
            by_kind.setdefault((value.dtype, *map(static_size, value.shape)), []).append(at)
    groups = [tuple(each) for each in by_kind.values() if len(each) > 1]
    for group in groups:
        if 2 < len(group) <= _FEW:
            yield from ([pair] for pair in itertools.combinations(group, 2))
    if groups:
        yield groups


def _repeated(
    groups: Sequence[Sequence[int]], as_copies: bool, call: Call, leaves: Sequence[Any]
) -> Arguments:
    """Rebuild the call with the first tensor of each group, or a copy, in place of the rest."""
    leaves = list(leaves)
    for first, *others in groups:
        for at in others:
            leaves[at] = leaves[first].clone() if as_copies else leaves[first]
    return call.holding(leaves)


def _restrided(numbers: Collection[int], call: Call, leaves: Sequence[Any]) -> Arguments:
    """Return the call with each of these tensors packed if it was not, and otherwise with gaps."""
    leaves = list(leaves)
    for at in numbers:
        tensor = leaves[at]
        with_gaps = torch.stack([tensor, tensor], -1)[..., 0]
        leaves[at] = with_gaps if tensor.is_contiguous() else tensor.contiguous()
    return call.holding(leaves)


def _changed(change: Change, call: Call, leaves: Sequence[Any]) -> Arguments:
    """Return the call with this change made to each container that it applies to."""
    values = dict(zip(call.leaves(), leaves, strict=True))
    args, kwargs = call.split([_rebuilt(node, change, values) for node in call.arguments])
    return args, dict(reversed(kwargs.items())) if change is Change.ORDER else kwargs


def _rebuilt(node: TreeNode, change: Change, values: Mapping[TreeNode, Any]) -> object:
    if node.type is None or node.kind is Kind.REGISTERED:
        return node.rebuild(values)
    children = [_rebuilt(child, change, values) for child in node.children]
    if change is Change.TUPLE and node.type in (tuple, namedtuple):
        return children
    if change is Change.LIST and node.type is list:
        return tuple(children)
    if change is Change.DICT and node.kind is Kind.MAPPING:
        return UserDict(zip(node.keys, children, strict=True))
    if change is Change.ORDER and node.kind is Kind.MAPPING:
        return dict(zip(node.keys[::-1], children[::-1], strict=True))
    return node.holding(children)


def _collected(call: Call) -> list[str]:
    """Return the keywords that `**kwargs` collects."""
    return [each for each in call.keywords if each not in call.signatures[-1].parameters]
