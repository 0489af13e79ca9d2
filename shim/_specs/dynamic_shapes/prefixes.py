"""Read a tree whose entries are no dims, such as devices or placements, against the arguments.

An entry may stand for a whole container, and None stands for no entry.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..._errors import Problems
from ..arguments.call import Call
from ..arguments.match import match
from ..arguments.tree import Kind, TreeNode
from .align import is_container
from .readings import readings


def by_argument(call: Call, spec: object, problems: Problems) -> list[tuple[TreeNode, object]]:
    """Hand the top level of a spec to the arguments. A bare entry is for all that have tensors."""
    if not is_container(spec) or len(spec) == 0:
        return [(each, spec or None) for each in call.arguments if each.tensors()]
    pairs, misfit = min(readings(call, spec), key=lambda reading: reading[1].count)
    for line in misfit.lines:
        problems.add("", line.replace(misfit.theirs, problems.theirs))
    return pairs


def entries(
    node: TreeNode, spec: object, is_entry: Callable[[object], bool], problems: Problems
) -> Iterator[tuple[TreeNode, object]]:
    """Pair nodes with what the spec has for them: an entry, or whatever cannot be opened."""
    if spec is None:
        return
    can_be_opened = node.type is not None and (is_container(spec) or type(spec) is node.type)
    if node.kind is Kind.NOT_PASSED:
        problems.add(node.path, "was not passed")
    elif is_entry(spec) or not can_be_opened:
        yield node, spec
    else:
        for child, its_spec in match(node, spec, problems):
            yield from entries(child, its_spec, is_entry, problems)
