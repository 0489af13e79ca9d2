"""The ways in which the top level of a spec can describe a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter, Signature

from ..._errors import Problems
from ..arguments.call import Call
from ..arguments.match import Pairs, by_key, match_keys
from ..arguments.tree import Key, Kind, TreeNode


def readings(
    call: Call, spec: Mapping[Key, object] | Sequence[object]
) -> Iterator[tuple[Pairs, Problems]]:
    """Yield each way to hand the entries of `spec` to the arguments, torch's own first."""
    found = False
    for signature in call.signatures:
        if isinstance(spec, Mapping):
            problems = Problems()
            found = True
            yield match_keys(names(call, signature), spec, problems, "argument"), problems
            continue
        for layout in _layouts(call, signature):
            if len(layout) >= len(spec) and not any(map(_was_passed, layout[len(spec) :])):
                found = True
                yield list(zip(layout, spec, strict=False)), Problems()
    if not found:
        problems = Problems(ours="the call has")
        paths = ", ".join(node.path for node in call.arguments[:8])
        more = ", ..." if len(call.arguments) > 8 else ""
        problems.add_count(f"({paths}{more})", "argument", len(call.arguments), len(spec))
        yield [], problems


def names(call: Call, signature: Signature) -> TreeNode:
    """Everything that can be named: the parameters, and the keywords that `**kwargs` collects."""
    parameters = call.parameters(signature)
    _, keywords = call.split(call.arguments)
    passed = {name: node for name, node in parameters.items() if _was_passed(node)}
    return by_key("", parameters | keywords | passed)


def _layouts(call: Call, signature: Signature) -> Iterator[list[TreeNode]]:
    """List what the items of a sequence may mean: the passed arguments, or all parameters."""
    parameters = call.parameters(signature)
    layouts = [_spread(parameters, flat) for flat in _written_flat(parameters, signature)]
    for layout in layouts:
        yield [node for node in layout if _was_passed(node)]
    for layout in layouts:
        if not all(map(_was_passed, layout)):
            yield layout


def _written_flat(parameters: dict[str, TreeNode], signature: Signature) -> Iterator[list[str]]:
    """Yield which of `*args` and `**kwargs` a spec may list item by item: neither, both, or one."""
    stars = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    variadic = [name for name, each in signature.parameters.items() if each.kind in stars]
    yield []
    if variadic:
        yield variadic
    # With equally many items in both, nothing would tell which of the two is written flat.
    if len({len(parameters[name].children) for name in variadic}) == 2:
        yield from ([name] for name in variadic)


def _spread(parameters: dict[str, TreeNode], flat: list[str]) -> list[TreeNode]:
    layout: list[TreeNode] = []
    for name, node in parameters.items():
        layout += node.children if name in flat else [node]
    return layout


def _was_passed(node: TreeNode) -> bool:
    return node.kind is not Kind.NOT_PASSED
