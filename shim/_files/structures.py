"""Write and read the structures of inputs and results that torch cannot.

Each node is left to torch as far as torch can write it, so that a file which needs no help loads
without the shim.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections import defaultdict, namedtuple
from collections.abc import Callable
from typing import Any

from torch.utils import _pytree as pytree
from torch.utils._pytree import TreeSpec

from .._compat import Json, child_specs
from .._errors import StructureError
from . import contexts
from .vetting import classes, loading

Entry = Json  # a node in torch's JSON

_LEAF = pytree.tree_structure(None)
_PROTOCOL = 1
_SIDES = {"in_spec": "input", "out_spec": "output"}
_EXACT_CONTEXT = "shim.v2:context"  # beside torch's own, which has lists for tuples


def write(serialize: Callable[..., Any], self: Any, module_call_signature: Any) -> Any:
    """Serialise a call's signature, with each structure that torch cannot write in our notation."""
    texts = {f: dumps(getattr(module_call_signature, f), side) for f, side in _SIDES.items()}
    ours = {field: text for field, text in texts.items() if needs_shim(text)}
    left_to_torch = dataclasses.replace(module_call_signature, **dict.fromkeys(ours, _LEAF))
    return dataclasses.replace(serialize(self, left_to_torch), **ours)


def read_signature(deserialize: Callable[..., Any], self: Any, module_call_signature: Any) -> Any:
    """Deserialise a call's signature, some of whose structures may be in our notation."""
    texts = {field: getattr(module_call_signature, field) for field in _SIDES}
    ours = {field: loads(text) for field, text in texts.items() if needs_shim(text)}
    blanks = dict.fromkeys(ours, pytree.treespec_dumps(_LEAF))
    left_to_torch = dataclasses.replace(module_call_signature, **blanks)
    return dataclasses.replace(deserialize(self, left_to_torch), **ours)


def dumps(spec: TreeSpec, side: str) -> str:
    return json.dumps([_PROTOCOL, _dump(spec, side)])


def loads(text: str) -> TreeSpec:
    try:
        return _load(json.loads(text)[1])
    except (StructureError, NotImplementedError):
        # Torch raises `NotImplementedError` for a class that is not registered.
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise StructureError(
            f"the saved program has a damaged structure: {error!r:.200}"
        ) from error


def needs_shim(text: str) -> bool:
    """Return whether a serialised structure holds anything in our notation."""
    return f'"type": "{contexts.ANY_VERSION}' in text or f'"{_EXACT_CONTEXT}": ' in text


def _dump(spec: TreeSpec, side: str) -> Entry:
    if spec.is_leaf():
        return {"type": None, "context": None, "children_spec": []}
    try:
        entry = _as_torch_writes(spec) or _as_shim_writes(spec)
    except ValueError as error:
        name = (spec.context if spec.type is namedtuple else spec.type).__name__
        raise StructureError(f"cannot save the {name} in the program's {side}: {error}") from None
    return entry | {"children_spec": [_dump(child, side) for child in child_specs(spec)]}


def _as_torch_writes(spec: TreeSpec) -> Entry | None:
    try:
        text = pytree.treespec_dumps(TreeSpec(spec.type, spec.context, []), _PROTOCOL)
    except Exception:  # torch refuses with whatever it runs into
        return None
    entry: Entry = json.loads(text)[1]
    try:
        loaded = pytree.treespec_loads(text)
    except Exception:
        loaded = None
    # If our notation cannot hold the context either, torch's entry stays as it is.
    with contextlib.suppress(ValueError):
        if loaded is None or loaded.type is not spec.type:
            return _as_shim_writes(spec)
        if spec.type is namedtuple:
            if loaded.context._fields != spec.context._fields:
                return _as_shim_writes(spec)
        elif _own_codec(spec.type) is None and loaded.context != spec.context:
            return entry | {_EXACT_CONTEXT: contexts.encode(spec.context)}
    return entry


def _as_shim_writes(spec: TreeSpec) -> Entry:
    if spec.type is namedtuple:
        cls = spec.context
        context = spec.context._fields
    else:
        codec = _own_codec(spec.type)
        cls = spec.type
        context = codec.to_dumpable_context(spec.context) if codec else spec.context
    return {
        "type": contexts.PREFIX + contexts.name_of(cls),
        "context": json.dumps(contexts.encode(context)),
    }


def _load(entry: Entry) -> TreeSpec:
    name = entry["type"]
    children = [_load(child) for child in entry["children_spec"]]
    if name is None:
        return _LEAF
    if not name.startswith(contexts.ANY_VERSION):
        alone = pytree.treespec_loads(json.dumps([_PROTOCOL, entry | {"children_spec": []}]))
        if _EXACT_CONTEXT not in entry:
            return TreeSpec(alone.type, alone.context, children)
        return TreeSpec(alone.type, _vetted(entry[_EXACT_CONTEXT], alone.type), children)
    if not name.startswith(contexts.PREFIX):
        raise StructureError(f"{name} was saved by a later torch-export-shim; upgrade it")

    cls = contexts.class_named(name.removeprefix(contexts.PREFIX))
    context = _vetted(json.loads(entry["context"]), cls)
    if contexts.is_namedtuple(cls):
        if cls._fields != context:
            raise StructureError(f"{name} was saved with the fields {context}, not {cls._fields}")
        return TreeSpec(namedtuple, cls, children)
    if cls not in pytree.SUPPORTED_NODES:
        raise StructureError(
            f"the saved program needs {cls.__qualname__} registered as a pytree node"
        )
    codec = _own_codec(cls)
    return TreeSpec(cls, codec.from_dumpable_context(context) if codec else context, children)


def _vetted(data: object, node: type) -> Any:
    """Decode a node's context. Its functions may call a class in it, so that must be allowed."""
    found: list[type] = []
    context = contexts.decode(data, found)
    state = loading.current.get()
    if state:
        # Whoever registered a node is trusted for the classes of the same library too.
        if classes.is_of_a_library(node):
            state.classes.update(each for each in found if each.__module__ == node.__module__)
        for each in found:
            classes.require(each.__module__, each.__qualname__)
        if node is namedtuple and not contexts.is_namedtuple(context):
            raise StructureError(f"the saved program has {context!r:.200} for a namedtuple")
    return context


def _own_codec(cls: type) -> Any:
    """Return the node's registration, if its author said how to write its context."""
    entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    return entry if entry and entry.to_dumpable_context and cls is not defaultdict else None
