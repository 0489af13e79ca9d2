"""Save and load the input and output structures that torch cannot.

Each node is left to torch if torch reads back what it wrote, so a file that needs no help is
the same as without the shim.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import shutil
import tempfile
from collections import defaultdict, namedtuple
from pathlib import Path
from typing import Any

from torch.utils import _pytree as pytree

from .._structure.errors import StructureError
from .._structure.tree import child_specs
from . import stored
from ._types import Original

_LEAF = pytree.tree_structure(None)
_PROTOCOL = 1
_SIDES = {"in_spec": "input", "out_spec": "output"}


def write(serialize: Original, serializer: Any, signature: Any) -> Any:
    ours = {}
    for field, side in _SIDES.items():
        text = json.dumps([_PROTOCOL, _dump(getattr(signature, field), side)])
        if _needs_shim(text):
            ours[field] = text
    left_to_torch = dataclasses.replace(signature, **dict.fromkeys(ours, _LEAF))
    return dataclasses.replace(serialize(serializer, left_to_torch), **ours)


def read(deserialize: Original, deserializer: Any, signature: Any) -> Any:
    ours = _written_by_shim(signature)
    left_to_torch = dataclasses.replace(
        signature, **dict.fromkeys(ours, pytree.treespec_dumps(_LEAF))
    )
    return dataclasses.replace(deserialize(deserializer, left_to_torch), **ours)


def resolve_first(
    deserialize: Original, deserializer: Any, graph: Any, *rest: Any, **options: Any
) -> Any:
    """Ask for a missing class before torch unpickles the example inputs, which would import it."""
    for entry in graph.module_call_graph:
        if entry.signature:
            _written_by_shim(entry.signature)
    return deserialize(deserializer, graph, *rest, **options)


def complete_warning(load: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's warning about pickled example inputs has two `%s` and one argument."""

    def add_the_error(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(record.args, tuple):
            record.args += record.exc_info[1:2] * (str(record.msg).count("%s") - len(record.args))
        return True

    log = logging.getLogger(load.__module__)
    log.addFilter(add_the_error)
    try:
        return load(*args, **kwargs)
    finally:
        log.removeFilter(add_the_error)


def replace_when_done(package: Original, f: Any, *rest: Any, **options: Any) -> Any:
    target = Path(f).resolve() if isinstance(f, str | os.PathLike) else None
    if not target or (target.exists() and not (target.is_file() and os.access(target, os.W_OK))):
        return package(f, *rest, **options)
    beside = target.parent if os.access(target.parent, os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=beside) as folder:
        draft = Path(folder, Path(f).name)  # the archive records its own name
        package(draft, *rest, **options)
        if target.exists():
            shutil.copymode(target, draft)
        shutil.move(draft, target)
    return os.fspath(f)


def _written_by_shim(signature: Any) -> dict[str, Any]:
    texts = {field: getattr(signature, field) for field in _SIDES}
    return {field: _load(json.loads(text)[1]) for field, text in texts.items() if _needs_shim(text)}


def _needs_shim(text: str) -> bool:
    return f'"type": "{stored.ANY_VERSION}' in text


def _dump(spec: Any, side: str) -> dict[str, Any]:
    if spec.is_leaf():
        return {"type": None, "context": None, "children_spec": []}
    try:
        entry = _as_torch_writes(spec) or _as_shim_writes(spec)
    except ValueError as error:
        name = (spec.context if spec.type is namedtuple else spec.type).__name__
        raise StructureError(f"cannot save the {name} in the program's {side}: {error}") from None
    return entry | {"children_spec": [_dump(child, side) for child in child_specs(spec)]}


def _as_torch_writes(spec: Any) -> dict[str, Any] | None:
    try:
        text = pytree.treespec_dumps(pytree.TreeSpec(spec.type, spec.context, []), _PROTOCOL)
        loaded = pytree.treespec_loads(text)
        if spec.type is namedtuple:
            same = loaded.context._fields == spec.context._fields
        else:
            same = _own_codec(spec.type) is not None or loaded.context == spec.context
    except Exception:  # torch refuses with whatever it runs into
        return None
    return json.loads(text)[1] if same and loaded.type is spec.type else None


def _as_shim_writes(spec: Any) -> dict[str, Any]:
    if spec.type is namedtuple:
        cls, context = spec.context, spec.context._fields
    else:
        codec = _own_codec(spec.type)
        cls, context = spec.type, codec.to_dumpable_context(spec.context) if codec else spec.context
    return {
        "type": stored.PREFIX + stored.name_of(cls),
        "context": json.dumps(stored.encode(context)),
    }


def _load(entry: dict[str, Any]) -> Any:
    name, children = entry["type"], [_load(child) for child in entry["children_spec"]]
    if name is None:
        return _LEAF
    if not name.startswith(stored.ANY_VERSION):
        alone = pytree.treespec_loads(json.dumps([_PROTOCOL, entry | {"children_spec": []}]))
        return pytree.TreeSpec(alone.type, alone.context, children)
    if not name.startswith(stored.PREFIX):
        raise StructureError(f"{name} was saved by a later torch-export-shim; upgrade it")

    cls = stored.class_named(name.removeprefix(stored.PREFIX))
    context = stored.decode(json.loads(entry["context"]))
    if stored.is_namedtuple(cls):
        if cls._fields != context:
            raise StructureError(f"{name} was saved with the fields {context}, not {cls._fields}")
        return pytree.TreeSpec(namedtuple, cls, children)
    if cls not in pytree.SUPPORTED_NODES:
        raise StructureError(
            f"the saved program needs {cls.__qualname__} registered as a pytree node"
        )
    codec = _own_codec(cls)
    return pytree.TreeSpec(
        cls, codec.from_dumpable_context(context) if codec else context, children
    )


def _own_codec(cls: Any) -> Any:
    """The node's registration, if its author said how to write its context."""
    entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    return entry if entry and entry.to_dumpable_context and cls is not defaultdict else None
