"""Mends around torch's writing and reading of a graph and its pickled examples."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree
from torch.utils._pytree import TreeSpec

from .._compat import child_specs, set_example_inputs
from .._patches import is_in_force
from .._patches.steps import step
from . import structures
from .vetting import classes, loading

EXACT_STACK = "shim.v3:nn_module_stack"
_USER_INPUTS = ("user_input", "constant_input")

# Torch keeps what it writes and reads in globals, and `save` may do both.
lock = threading.RLock()
# A forked child lacks the thread that may hold the lock, so it gets a new lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def read_graph(
    deserialize: Callable[..., Any],
    self: Any,
    serialized_graph_module: object,
    *args: object,
    **kwargs: object,
) -> object:
    """Read a graph as torch does, and repair what torch gets wrong."""
    state = loading.current.get()
    if state:
        state.classes.update(_classes_of_the_example(serialized_graph_module))
    with lock:
        result = deserialize(self, serialized_graph_module, *args, **kwargs)
    _repair_ranges(self)
    _give_loops_tuples(result.graph_module)
    return result


@step("loaded-derived-dims")
def _repair_ranges(reader: Any) -> None:
    """Give a range to each symbol and to nothing else. A file has none for that of a stride."""
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    ranges = reader.shape_env.var_to_range
    for derived in [each for each in ranges if not each.is_Symbol]:
        del ranges[derived]
    for each in reader.symbol_name_to_symbol.values():
        is_size = getattr(each, "is_Symbol", False) is True and each.is_positive
        if is_size and each not in ranges:
            reader.shape_env._update_var_to_range(each, ValueRanges(1, int_oo))


def know_functions(deserialize: Callable[..., Any], self: Any, serialized_graph: object) -> object:
    """Let the reader parse torch's own functions of sizes.

    Torch writes sizes with its own sympy functions, and reads them back without.
    """
    from torch.utils._sympy import functions

    classes = {name: each for name, each in vars(functions).items() if isinstance(each, type)}
    self.symbol_name_to_symbol.update(classes)
    return deserialize(self, serialized_graph)


def restore_bools(loaded: ExportedProgram) -> None:
    """Turn inputs back into bools, which files up to 2.5 hold as ints outside the example."""
    specs = loaded.graph_signature.input_specs
    inputs = [each.arg for each in specs if each.kind == InputKind.USER_INPUT]
    examples = pytree.tree_leaves(loaded.example_inputs)
    for each, example in zip(inputs, examples, strict=False):
        if type(example) is bool and isinstance(each, ConstantArgument) and each.value == example:
            each.value = example


@step("loaded-loops")
def _give_loops_tuples(root: torch.fx.GraphModule) -> None:
    """Give each `while_loop` the tuples that it needs, where a file has only lists."""
    for module in (each for each in root.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", None) == "while_loop":
                node.args = tuple(tuple(at) if isinstance(at, list) else at for at in node.args)
                module.recompile()


def _classes_of_the_example(module: Any) -> set[type]:
    """Return the classes that the pickled example may hold, which its nodes' functions build."""
    signature = module.module_call_graph[0].signature if module.module_call_graph else None
    if signature is None:
        return set()
    is_ours = structures.needs_shim(signature.in_spec) and is_in_force("saved-types")
    spec = structures.loads(signature.in_spec) if is_ours else None
    built: list[object] = []
    with contextlib.suppress(Exception):  # torch reports a bad structure, and a class is refused
        spec = spec or pytree.treespec_loads(signature.in_spec)
        built += _contexts_in(spec)
        if built:
            specs = [x for x in module.signature.input_specs if str(x.type) in _USER_INPUTS]
            built.append(spec.unflatten([_stand_in(each, module.graph) for each in specs]))
    return classes.of_libraries_in(built)


def _contexts_in(spec: TreeSpec) -> list[object]:
    """Return the context of each registered node, in a list of its own so that None counts too."""
    is_registered = not spec.is_leaf() and spec.type not in pytree.BUILTIN_TYPES
    below = [each for child in child_specs(spec) for each in _contexts_in(child)]
    return [[spec.context], *below] if is_registered else below


def _stand_in(spec: Any, graph: Any) -> object:
    """Return a value like the example's for one input, which takes no memory."""
    if str(spec.type) == "constant_input" or spec.value.arg.type != "as_tensor":
        return 1
    sizes = graph.tensor_values[spec.value.arg.value.name].sizes
    shape = [x.value if x.type == "as_int" else x.value.hint.value for x in sizes]
    return torch.empty(shape, device="meta")


def restore_deques(loaded: ExportedProgram) -> None:
    """Give the example its deques back, which the restricted unpickler has read as lists."""
    spec = loaded.call_spec.in_spec
    if loaded.example_inputs and spec is not None and _has_deque(spec):
        leaves = pytree.tree_leaves(loaded.example_inputs)
        set_example_inputs(loaded, spec.unflatten(leaves))


def _has_deque(spec: TreeSpec) -> bool:
    return spec.type is deque or any(map(_has_deque, child_specs(spec)))


def write_module_stack(serialize: Callable[..., Any], self: object, node: torch.fx.Node) -> object:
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
        metadata[EXACT_STACK] = json.dumps(stack)
    return metadata


def read_module_stack(
    deserialize: Callable[..., Any], self: object, metadata: dict[str, str]
) -> object:
    """Read a node's modules from the exact copy, where `write_module_stack` has left one."""
    meta = deserialize(self, metadata)
    text = metadata.get(EXACT_STACK)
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
