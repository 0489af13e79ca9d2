"""The ways in which the top level of a spec can describe a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

from .call import Call
from .errors import Faults
from .match import Pairs, by_key, match_keys
from .tree import Kind, Node


def readings(call: Call, spec: Mapping[Any, Any] | Sequence[Any]) -> Iterator[tuple[Pairs, Faults]]:
    """Each way to hand the entries of `spec` to the arguments, torch's own first."""
    found = False
    for signature in call.signatures:
        if isinstance(spec, Mapping):
            faults, found = Faults(), True
            yield match_keys(names(call, signature), spec, faults, "argument"), faults
            continue
        for layout in _layouts(call, signature):
            if len(layout) >= len(spec) and not any(map(_was_passed, layout[len(spec) :])):
                found = True
                yield list(zip(layout, spec, strict=False)), Faults()
    if not found:
        faults = Faults(ours="the call has")
        paths = ", ".join(node.path for node in call.arguments[:8])
        more = ", ..." if len(call.arguments) > 8 else ""
        faults.add_count(f"({paths}{more})", "argument", len(call.arguments), len(spec))
        yield [], faults


def names(call: Call, signature: Signature) -> Node:
    """Everything that can be named: the parameters, and the keywords that `**kwargs` collects."""
    parameters = call.parameters(signature)
    _, keywords = call.split(call.arguments)
    passed = {name: node for name, node in parameters.items() if _was_passed(node)}
    return by_key("", parameters | keywords | passed)


def _layouts(call: Call, signature: Signature) -> Iterator[list[Node]]:
    """The nodes that the places of a sequence can stand for."""
    parameters = call.parameters(signature)
    variadic = [
        parameters[name]
        for name, parameter in signature.parameters.items()
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    ]
    spreads = [[], variadic] if variadic else [[]]
    # With equally many *args and **kwargs, nothing would tell which of the two is written flat.
    if len({len(node.children) for node in variadic}) == 2:
        spreads += [[node] for node in variadic]
    layouts = [
        [
            each
            for node in parameters.values()
            for each in (node.children if node in spread else [node])
        ]
        for spread in spreads
    ]
    yield from (list(filter(_was_passed, layout)) for layout in layouts)
    yield from (layout for layout in layouts if not all(map(_was_passed, layout)))


def _was_passed(node: Node) -> bool:
    return node.kind is not Kind.NOT_PASSED
