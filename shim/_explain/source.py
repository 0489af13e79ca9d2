"""Write a spec as Python for the installed torch without the shim."""

from __future__ import annotations

import itertools
import json
import keyword
import re
import sys
from collections import deque
from typing import Any

from .. import _compat
from .._specs.arguments.call import Call
from .._specs.arguments.tree import Key, Kind, TreeNode
from .._specs.dynamic_shapes.dims import (
    Specs,
    as_hint,
    axes_of,
    derivation,
    is_dynamic,
    is_named,
    is_torch_hint,
    root_of,
)
from .._specs.dynamic_shapes.emit import spec_container

_FEWEST_TO_FOLD = 3


def as_source(call: Call, specs: Specs) -> str:
    """Python that sets `dynamic_shapes`, with the imports and the dims that it needs."""
    writer = _Writer(specs)
    parameters = call.parameters(call.signatures[0])
    entries = [
        f"    {_literal(name)}: {writer.node(node)},"
        for name, node in parameters.items()
        if node.kind is not Kind.NOT_PASSED
    ]
    paragraphs = [
        sorted(writer.notes),
        sorted(writer.imports),
        list(writer.definitions.values()),
        ["dynamic_shapes = {", *entries, "}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


class _Writer:
    """Writes specs as Python, and collects what has to stand above them."""

    def __init__(self, specs: Specs) -> None:
        self.specs = specs
        self.notes: set[str] = set()
        self.imports: set[str] = set()
        self.definitions: dict[str, str] = {}  # by variable
        self.variables: dict[str, str] = {}  # by the name of the dim
        dims = [dim for spec in specs.values() for dim in axes_of(spec).values()]
        roots = [root_of(dim) for dim in dims if is_named(dim)]
        self.named = {dim.__name__: dim for dim in roots}

    def node(self, node: TreeNode) -> str:
        if node.type is None:
            spec = self.specs.get(node)
            if node.kind is Kind.CONSTANT:
                return self.dim(spec) if is_dynamic(spec) else "None"
            axes = [(axis, dim) for axis, dim in sorted(axes_of(spec).items()) if is_dynamic(dim)]
            entries = ", ".join(f"{axis}: {self.dim(dim)}" for axis, dim in axes)
            return f"{{{entries}}}" if axes else "None"

        items = [self.node(child) for child in node.children]
        container = spec_container(node)
        if issubclass(container, dict):
            return _mapping(node.keys, items)
        if container is list or container is tuple:
            return _sequence(items, container)
        if container is deque:
            self.imports.add("from collections import deque")
            return f"deque({_sequence(items, list)})"
        return f"{self.class_name(container)}._make({_sequence(items, list)})"

    def class_name(self, cls: type) -> str:
        if "<locals>" in cls.__qualname__:
            self.notes.add(f"# {cls.__name__} must be in scope.")
            return cls.__name__
        self.imports.add(f"from {cls.__module__} import {cls.__qualname__.partition('.')[0]}")
        return cls.__qualname__

    def dim(self, dim: Any) -> str:
        self.imports.add("from torch.export import Dim")
        hint = as_hint(dim)
        if hint:
            if not is_torch_hint(dim) or (self.named and not _compat.HINTS_MIX_WITH_DIMS):
                self.notes.add(f"# On this torch, {hint!r} needs `import shim` here.")
            return repr(hint)
        if isinstance(dim, str):
            return self.variable(dim, self.named.get(dim))
        if not is_named(dim):
            return repr(dim)
        if not hasattr(dim, "root"):
            return self.variable(dim.__name__, dim)
        root = self.variable(dim.root.__name__, dim.root)
        scale, offset = derivation(dim)
        term = root if scale == 1 else f"{scale} * {root}"
        return f"{term} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else term

    def variable(self, name: str, dim: Any) -> str:
        if name not in self.variables:
            variable = re.sub(r"\W|^(?=\d)|^$", "_", name)
            while keyword.iskeyword(variable) or variable in {*self.definitions, "Dim", "dict"}:
                variable += "_"
            arguments = [_literal(name if dim is not None else variable)]
            if dim is None:
                self.notes.add("# Without the shim, a Dim needs whatever bounds the model has.")
            if dim is not None and dim.min > 0:
                arguments.append(f"min={dim.min}")
            if dim is not None and dim.max < sys.maxsize - 1:
                arguments.append(f"max={dim.max}")
            self.variables[name] = variable
            self.definitions[variable] = f"{variable} = Dim({', '.join(arguments)})"
        return self.variables[name]


def _mapping(keys: tuple[object, ...], items: list[str]) -> str:
    if len(items) >= _FEWEST_TO_FOLD and len(set(items)) == 1:
        return f"dict.fromkeys({_keys(keys)}, {items[0]})"
    pairs = zip(keys, items, strict=True)
    return f"{{{', '.join(f'{_literal(key)}: {item}' for key, item in pairs)}}}"


def _keys(keys: tuple[Key, ...]) -> str:
    if keys == tuple(range(len(keys))):
        return f"range({len(keys)})"
    pattern = str(keys[0]).replace("%", "%%").replace("0", "%d", 1)
    if "%d" in pattern and keys == tuple(pattern % index for index in range(len(keys))):
        return f"[{_literal(pattern)} % i for i in range({len(keys)})]"
    return f"[{', '.join(map(_literal, keys))}]"


def _sequence(items: list[str], container: type) -> str:
    def display(items: list[str]) -> str:
        text = ", ".join(items)
        return f"[{text}]" if container is list else f"({text}{',' if len(items) == 1 else ''})"

    for period in range(1, min(len(items) // _FEWEST_TO_FOLD, 8) + 1):
        if items == items[:period] * (len(items) // period):
            return f"{display(items[:period])} * {len(items) // period}"
    parts = []
    for item, run in itertools.groupby(items):
        count = len(list(run))
        parts += [f"*[{item}] * {count}"] if count >= _FEWEST_TO_FOLD else [item] * count
    return display(parts)


def _literal(key: object) -> str:
    return json.dumps(key, ensure_ascii=False) if type(key) is str else repr(key)
