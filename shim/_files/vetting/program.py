"""Check a file's program, as torch has parsed it and before torch builds anything from it.

Fx writes names into Python source as they are, so each must be a name and nothing more.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._compat import Json
from ..graphs import EXACT_STACK
from . import classes, expressions, loading, operators
from .loading import Loading, Unsafe

_VALUES = ("tensor_values", "sym_int_values", "sym_bool_values", "sym_float_values")
_TARGETS = ("parameter_name", "buffer_name", "tensor_constant_name", "user_input_name")
_LARGEST_EXPONENT = 2**12


def deserialize(build: Callable[..., Any], reader: object, /, *args: Any, **kwargs: Any) -> object:
    """Check the program that torch is about to build, if it comes from a file."""
    state = loading.current.get()
    if state:
        given = args[0] if args else next(iter(kwargs.values()))
        _check(vars(given).get("exported_program", given), state)  # 2.3 passes its whole artifact
    return build(reader, *args, **kwargs)


def _check(program: Any, state: Loading) -> None:
    module = program.graph_module
    _check_sizes(list(_checked_sizes(module.graph)))
    for spec in (*module.signature.input_specs, *module.signature.output_specs):
        _check_spec(str(spec.type), spec.value)
    for entry in module.module_call_graph:
        _check_paths([entry.fqn])
        if entry.signature:
            _check_call(entry.signature)
    for name in program.range_constraints:
        # Torch would count up to the number in such a name, which takes unbounded time.
        if re.search(r"\d{8}", name) and name.isidentifier():
            raise Unsafe(f"its symbol {name!r:.200} has too large a number")
    guards = getattr(program, "guards_code", [])
    unsafe = [each for each in guards if not expressions.is_guard(each)]
    if unsafe and not state.has_contracts:
        raise Unsafe(f"its guard {unsafe[0]!r:.200} is no plain condition on sizes")
    if unsafe:
        program.guards_code = [each for each in guards if each not in unsafe]


def _checked_sizes(graph: Any) -> Iterator[Any]:
    """Check a graph and those inside it, and yield their symbolic sizes."""
    if getattr(graph, "custom_obj_values", None):
        raise Unsafe(f"its value {next(iter(graph.custom_obj_values))!r:.200} is a script object")
    for kind in _VALUES:
        values = getattr(graph, kind, {})
        _check_names(values)  # a node's name is one of these, or else fx makes one up
        for each in values.values():
            is_tensor = kind == "tensor_values"
            sizes = [*each.sizes, *each.strides, each.storage_offset] if is_tensor else [each]
            yield from (size.value for size in sizes if size.type == "as_expr")
    for name in {node.target for node in graph.nodes}:
        operators.check(name)
    for node in graph.nodes:
        _check_names(each.name for each in node.inputs)
        _check_metadata(node.metadata)
        operators.check_callees(node.target, node.inputs)
        for each in node.inputs:
            yield from _checked_argument(each.arg)
    for each in graph.inputs:
        yield from _checked_argument(each)


def _checked_argument(argument: Any) -> Iterator[Any]:
    kind = str(argument.type)  # the tag itself raises if it is compared with one that it lacks
    if kind == "as_graph":
        operators.check_subgraph_name(argument.value.name)
        yield from _checked_sizes(argument.value.graph)
    elif kind == "as_operator":
        operators.check(argument.value)
    elif kind == "as_custom_obj":
        raise Unsafe(f"its value {argument.value.name!r:.200} is a script object")
    elif kind == "as_string_to_argument":
        for each in argument.value.values():
            yield from _checked_argument(each)


def _check_sizes(sizes: list[Any]) -> None:
    texts = {each.expr_str for each in sizes}
    for text in texts:
        expressions.check_size(text)
    if any(map(expressions.has_variable_power, texts)):
        symbols = [x for x in sizes if x.hint and re.fullmatch(r"\w+|Symbol[^()]*\(.*", x.expr_str)]
        if any(abs(each.hint.value) > _LARGEST_EXPONENT for each in symbols):
            raise Unsafe(f"it has a size in an exponent, and sizes above {_LARGEST_EXPONENT}")


def _check_spec(kind: str, spec: Any) -> None:
    if kind == "custom_obj":
        raise Unsafe(f"its constant {spec.custom_obj_name!r:.200} is a script object")
    if kind == "constant_input":
        _check_names([spec.name])
    if kind in ("user_input", "user_output"):
        list(_checked_argument(spec.arg))
    _check_paths(getattr(spec, each) for each in _TARGETS if hasattr(spec, each))


def _check_call(signature: Any) -> None:
    _check_names(getattr(signature, "forward_arg_names", None) or ())
    for each in (*signature.inputs, *signature.outputs):
        list(_checked_argument(each))
    json.loads(signature.out_spec, object_hook=_check_node)
    _, call = json.loads(signature.in_spec, object_hook=_check_node)
    for part in call["children_spec"]:
        if "dict" in str(part["type"]).lower():  # the keywords, which become parameters
            is_plain = part["type"] == "builtins.dict" and len(part) == 3
            _check_names(json.loads(part["context"]) if is_plain else [None])


def _check_node(entry: Json) -> Json:
    """Check an object of a structure's JSON, for the modules that torch would import."""
    if "default_factory_module" in entry:
        classes.require(entry["default_factory_module"], entry["default_factory_name"])
    if "__enum__" in entry:
        module, _, qualname = entry["fqn"].partition(":")
        classes.require(module, qualname)
    context = entry.get("context")
    if isinstance(context, str) and context.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(json.JSONDecodeError):  # a node's own function reads it
            json.loads(context, object_hook=_check_node)
    return entry


def _check_metadata(metadata: dict[str, str]) -> None:
    """Check the paths that `unflatten` writes into code, and drop a hint that could import."""
    _check_module_stack(metadata.get("nn_module_stack"), metadata.get(EXACT_STACK))
    functions = metadata.get("source_fn_stack")
    names = [each.partition(",")[2] for each in functions.split(";")] if functions else []
    if not all(map(operators.resolves_quietly, names)):
        del metadata["source_fn_stack"]


@functools.lru_cache(4096)
def _check_module_stack(text: str | None, exact: str | None) -> None:
    _check_paths([text or "", *(path for _, path, _ in json.loads(exact or "[]"))])


def _check_names(names: Iterable[object]) -> None:
    for name in names:
        if not (isinstance(name, str) and (name.isidentifier() or not name) and _is_normal(name)):
            raise Unsafe(f"it has {name!r:.200} for a name")


def _check_paths(paths: Iterable[str]) -> None:
    """Raise unless each can stand in `getattr(self, "...")`, and stays within the module."""
    for path in paths:
        is_plain = expressions.is_quotable(path) and all(map(_is_normal, re.split("[.,;]", path)))
        if not is_plain or re.search(r"(^|\.)__\w+__(\.|$)", path):
            raise Unsafe(f"it has {path!r:.200} for the name of a module or a weight")


def _is_normal(name: str) -> bool:
    """Return whether Python reads a name as written. It reads fullwidth letters as plain ones."""
    return not name.isidentifier() or unicodedata.is_normalized("NFKC", name)
