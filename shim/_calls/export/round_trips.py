"""Find the fields of the example's registered nodes that the model needs and flattening drops.

Torch traces a rebuilt node, in which such a field has whatever value its `unflatten_fn` gives it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence

from ..._errors import Problems
from ..._patches.steps import step
from ..._specs.arguments.call import Arguments, Call
from ..._specs.arguments.tree import TreeNode
from .. import fields
from ..python_state import PythonState
from ..sizes.contract import Finding
from ..trials.trials import Trials
from .state import WatchedExport
from .trying import ModelPair


@step("dropped-fields", otherwise=lambda *_: ())
def needed_fields(export: WatchedExport, trials: Trials[ModelPair]) -> tuple[str, ...]:
    """Name the numbers that flattening drops and a result depends on. Each call checks them.

    Raises:
        StructureError: the example itself has lost a field, and the model then computes otherwise.
    """
    nodes = list(fields.outermost_nodes(export.call.arguments))
    if not (nodes and trials.can_run):
        return ()
    lost: list[fields.LostField] = []
    names: set[str] = set()
    with contextlib.suppress(Exception):  # a node may take nothing but what torch gives it
        lost = [each for node in nodes for each in fields.lost_fields(node)]
        names = {name for node in nodes for name in _dropped_numbers(export, node)}
    if lost and trials.run(_compared_with_rebuilt, ()) is Finding.DIFFERS:
        problems = Problems()
        for each in lost:
            problems.add(each.path, f"{each}; keep it among the node's children or in its context")
        headline = f"the program would differ from {export.call.title} on its own example"
        problems.raise_any(headline, patch="dropped-fields")
    findings = {name: trials.run(_compared_with_rebuilt, (name,)) for name in sorted(names)}
    return tuple(x for x in findings if findings[x] in (Finding.DIFFERS, Finding.FAILS))


def _dropped_numbers(export: WatchedExport, node: TreeNode) -> set[str]:
    """Name the numbers of a node that the model's code uses, and that flattening ignores."""
    own = fields.fields_of(node.value, node.path)
    names = {path.rpartition(".")[2] for path, each in own.items() if type(each) in (int, float)}
    tensors = {id(each.value): each.value for each in node.tensors()}
    dropped = set()
    for name in filter(export.code.mentions, names):
        changed = TreeNode.of(_raised(fields.copied(node.value, tensors), [name]), "")
        if _flattened(changed) == _flattened(node):
            dropped.add(name)
    return dropped


def _flattened(root: TreeNode) -> list[object]:
    return [node.value if node.is_constant else node.context for node in root.walk()]


def _raised(value: object, names: Collection[str]) -> object:
    """Add 1 to each number of these names within an object."""
    for attributes in PythonState({"": value}).attributes():
        for name in names:
            if type(attributes.get(name)) in (int, float):
                attributes[name] += 1
    return value


def _compared_with_rebuilt(pair: ModelPair, raised: Sequence[str]) -> Finding:
    """Compare the model on the user's own objects with the model on rebuilt ones."""
    make_own = functools.partial(_own_objects, pair.export.call, raised)
    own = pair.reference._replace(arguments=make_own)
    rebuilt = pair.reference.attempt(pair.example)
    if rebuilt is None:
        return Finding.UNTRIED
    return own.judge(rebuilt, own.attempt(pair.example), pair.example)


def _own_objects(call: Call, raised: Sequence[str], leaves: Sequence[object]) -> Arguments:
    new = dict(zip(call.leaves(), leaves, strict=True))
    return call.split([_raised(each, raised) for each in fields.copied_arguments(call, new)])
