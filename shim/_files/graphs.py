"""Mends around torch's writing and reading of a graph and its pickled examples."""

from __future__ import annotations

import contextlib
import enum
import functools
import json
import logging
import os
import re
import threading
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree
from torch.utils._pytree import TreeSpec

from .._compat import Original, child_specs
from .._patches import mends
from . import contexts, structures

_EXACT_STACK = "shim.v3:nn_module_stack"

# Torch keeps what it writes and reads in globals, and `save` may do both.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a thread that holds the lock is not in the child
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def read(
    deserialize: Original,
    self: Any,
    serialized_graph_module: object,
    *args: object,
    **kwargs: object,
) -> object:
    """Read a graph as torch does, with its classes allowed, and repair what torch gets wrong."""
    # Ask for a missing class before torch unpickles the example inputs, which would import it.
    classes = {cls for spec in _structures(serialized_graph_module) for cls in _classes_in(spec)}
    with lock, contextlib.ExitStack() as stack:
        if mends("loaded-classes"):
            # On leaving, torch forgets these even if the user had allowed them before.
            new = classes.difference(torch.serialization.get_safe_globals())
            stack.enter_context(torch.serialization.safe_globals(list(new)))
        result = deserialize(self, serialized_graph_module, *args, **kwargs)
    if mends("loaded-derived-dims"):
        ranges = self.shape_env.var_to_range
        for derived in [each for each in ranges if not each.is_Symbol]:
            del ranges[derived]
    if mends("loaded-loops"):
        _give_loops_tuples(result.graph_module)
    return result


def know_functions(deserialize: Original, self: Any, serialized_graph: object) -> object:
    """Let the reader parse torch's own functions of sizes.

    Torch writes sizes with its own sympy functions, and reads them back without.
    """
    from torch.utils._sympy import functions

    classes = {name: each for name, each in vars(functions).items() if isinstance(each, type)}
    self.symbol_name_to_symbol.update(classes)
    return deserialize(self, serialized_graph)


def complete_warning(load: Original, /, *args: object, **kwargs: object) -> object:
    """Supply the missing argument of a warning.

    Torch's warning about pickled example inputs has two `%s` and one argument.
    """

    def add_the_error(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(record.args, tuple):
            missing = str(record.msg).count("%s") - len(record.args)
            record.args += (record.exc_info[1],) * missing
        return True

    log = logging.getLogger(load.__module__)
    log.addFilter(add_the_error)
    try:
        return load(*args, **kwargs)
    finally:
        log.removeFilter(add_the_error)


def restore_bools(loaded: ExportedProgram) -> None:
    """Turn inputs back into bools, which files up to 2.5 hold as ints outside the example."""
    specs = loaded.graph_signature.input_specs
    inputs = [each.arg for each in specs if each.kind == InputKind.USER_INPUT]
    examples = pytree.tree_leaves(loaded.example_inputs)
    for each, example in zip(inputs, examples, strict=False):
        if type(example) is bool and isinstance(each, ConstantArgument) and each.value == example:
            each.value = example


def _give_loops_tuples(root: torch.fx.GraphModule) -> None:
    """Give each `while_loop` the tuples that it needs, where a file has only lists."""
    for module in (each for each in root.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", None) == "while_loop":
                node.args = tuple(tuple(at) if isinstance(at, list) else at for at in node.args)
                module.recompile()


def _structures(graph: Any) -> Iterator[TreeSpec]:
    for entry in graph.module_call_graph:
        if not entry.signature:
            continue
        for text in entry.signature.in_spec, entry.signature.out_spec:
            if not structures.needs_shim(text):
                with contextlib.suppress(Exception):  # torch will report it, or register the class
                    yield pytree.treespec_loads(text)
            elif mends("saved-types"):
                yield structures.loads(text)


def _classes_in(spec: TreeSpec) -> Iterator[type]:
    """The classes of a spec's nodes and of their contexts, which unpickling may have to call."""
    if spec.type is namedtuple:
        yield spec.context
    elif not spec.is_leaf():
        if spec.type not in (list, tuple, dict):
            yield spec.type
        values = pytree.tree_leaves(spec.context, is_leaf=lambda v: contexts.is_namedtuple(type(v)))
        yield from (type(each) for each in values if isinstance(each, enum.Enum | tuple))
    for child in child_specs(spec):
        yield from _classes_in(child)


def write_module_stack(serialize: Original, self: object, node: torch.fx.Node) -> object:
    """Write a node's modules so that they can be read back.

    Torch joins the names with commas. Where that cannot be split again, they are kept apart.
    """
    metadata = serialize(self, node)
    text = metadata.get("nn_module_stack")
    if text and not _can_be_split(text):
        stack = [
            [key, path, cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"]
            for key, (path, cls) in node.meta["nn_module_stack"].items()
        ]
        plain = ([re.sub(r"[^\w.]", "_", name) for name in names] for names in stack)
        metadata["nn_module_stack"] = ";".join(map(",".join, plain))  # for stock torch
        metadata[_EXACT_STACK] = json.dumps(stack)
    return metadata


def read_module_stack(deserialize: Original, self: object, metadata: dict[str, str]) -> object:
    """Read a node's modules from the exact copy, where `write_module_stack` has left one."""
    meta = deserialize(self, metadata)
    text = metadata.get(_EXACT_STACK)
    if text:
        meta["nn_module_stack"] = {key: (path, cls) for key, path, cls in json.loads(text)}
    return meta


@functools.lru_cache(4096)
def _can_be_split(text: str) -> bool:
    from torch._export.serde.serialize import GraphModuleDeserializer

    try:
        GraphModuleDeserializer().deserialize_metadata({"nn_module_stack": text})
    except Exception:
        return False
    return True
