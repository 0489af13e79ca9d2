"""Load a file of an earlier schema, by taking its graph through each step that torch's took.

| To  | First in | What changed                                                             |
|-----|----------|--------------------------------------------------------------------------|
| 5.3 | 2.4      | constant inputs have a kind and a name; an optional tensor is an object; |
|     |          | `while_loop` takes a second list of inputs, which it does not carry      |
| 7.3 | 2.5      | a list of verifiers in place of a dialect                                |
| 8.2 | 2.6      | None is `true`; no bound is `null`; sizes carry what is known of symbols |
| 8.7 | 2.7      | `cond` and its kin say whether one result is a tensor or a tuple of one  |
"""

from __future__ import annotations

import ast
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._compat import Json
from .._errors import LoadError
from . import internals
from .vetting.loading import Unsafe

_GRAPH = "serialized_exported_program.json"
_PICKLES = ("state_dict", "constants", "example_inputs")
_HIGHER_ORDER = "torch.ops.higher_order."
_EXTRA = "extra_files/"
_WRITERS = {(5, 1): "2.3", (5, 3): "2.4"}  # later files say it themselves
_ANY_SIZE = {"min_val": 0, "max_val": sys.maxsize - 1}
_CONSTANTS = ("as_none", "as_int", "as_float", "as_bool", "as_string")


def is_needed(archive: zipfile.ZipFile) -> bool:
    """Return whether a file has an earlier schema that this torch cannot read."""
    if not {_GRAPH, "version"}.issubset(archive.namelist()):
        return False
    version = tuple(int(each) for each in archive.read("version").split(b".") if each.isdigit())
    steps = [step for step in _STEPS if (5, 1) <= version < step <= internals.schema_version()]
    if steps == [(8, 7)]:  # torch itself reads the other files of 2.6
        return _HIGHER_ORDER.encode() in archive.read(_GRAPH)
    return bool(steps)


def writer_of(program: Json) -> str:
    """Return the version of torch that has written a graph."""
    return str(program.get("torch_version") or _WRITERS[_version_of(program)])


def load(
    archive: zipfile.ZipFile,
    extra_files: dict[str, Any] | None = None,
    expected_opset_version: dict[str, int] | None = None,
) -> ExportedProgram:
    """Migrate a file to this torch's schema, and load it."""
    program = json.loads(archive.read(_GRAPH))
    names = archive.namelist()
    written = _version_of(program)
    writer = writer_of(program)
    current = internals.schema_version()
    try:
        for version, step in _STEPS.items():
            if written < version <= current:
                step(program)
        _refuse_lost_operators(program)
        program["schema_version"] = {"major": current[0], "minor": current[1]}
        entries = [f"serialized_{each}.pt" for each in _PICKLES]
        weights, constants, examples = (archive.read(n) if n in names else b"" for n in entries)
        graph = json.dumps(program).encode()
        loaded = internals.deserialize(graph, weights, constants, examples, expected_opset_version)
    except (zipfile.BadZipFile, Unsafe):
        raise
    except Exception as error:
        raise LoadError(
            f"this file was saved by torch {writer}, and cannot be carried over to torch "
            f"{torch.__version__}: {error}\nExport the model again, or load it with torch {writer}."
        ) from error
    for name in names:
        # Torch too leaves an empty dict empty.
        if extra_files and name.startswith(_EXTRA):
            extra_files[name.removeprefix(_EXTRA)] = archive.read(name).decode()
    return loaded


def _to_5_3(program: Json) -> None:
    module = program["graph_module"]
    for number, spec in enumerate(module["signature"]["input_specs"]):
        value = spec.get("user_input", {}).get("arg", {})
        if any(kind in value for kind in _CONSTANTS):
            del spec["user_input"]
            spec["constant_input"] = {"name": f"constant_{number}", "value": value}
    for each in _objects(module):
        stack = each.get("nn_module_stack")
        # Torch 2.4 splits this text at every comma.
        if isinstance(stack, str):
            each["nn_module_stack"] = re.sub(r", (?=')", ".", stack)
        for size in each.get("sizes", ()):  # non-strict export left these without a range
            name = size.get("as_expr", {}).get("expr_str", "")
            if re.fullmatch(r"u\d+", name):
                program["range_constraints"].setdefault(name, _ANY_SIZE.copy())
        if each.get("target") == f"{_HIGHER_ORDER}while_loop":
            each["inputs"].append({"name": "", "arg": {"as_tensors": []}})
        for optional in each.get("as_optional_tensors", ()):
            if "as_tensor" in optional:
                optional["as_tensor"] = {"name": optional["as_tensor"]}


def _to_7_3(program: Json) -> None:
    program["verifiers"] = [program.pop("dialect")]
    program["torch_version"] = writer_of(program)
    program["graph_module"]["metadata"] = {}


def _to_8_2(program: Json) -> None:
    ranges = program["range_constraints"]
    for each in _objects(program["graph_module"]):
        if each.get("as_none") == []:
            each["as_none"] = True
        if isinstance(each.get("expr_str"), str):
            each["expr_str"] = ast.unparse(_WithSymbols().visit(ast.parse(each["expr_str"])))
    for bounds in ranges.values():
        for side, bound in bounds.items():
            if bound is not None and abs(bound) >= sys.maxsize - 1:
                bounds[side] = None


def _to_8_7(program: Json) -> None:
    for node in _objects(program["graph_module"]):
        if str(node.get("target")).startswith(_HIGHER_ORDER):
            match node["outputs"]:
                case [{"as_tensors": [only]}]:
                    node.update(outputs=[{"as_tensor": only}], is_hop_single_tensor_return=False)
                case [_]:
                    node.setdefault("is_hop_single_tensor_return", True)


_STEPS: dict[tuple[int, int], Callable[[Json], None]] = {
    (5, 3): _to_5_3,
    (7, 3): _to_7_3,
    (8, 2): _to_8_2,
    (8, 7): _to_8_7,
}


class _WithSymbols(ast.NodeTransformer):
    """Turns `s0//2` into `FloorDiv(Symbol('s0', positive=True, integer=True), 2)`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not node.id[1:].isdigit():
            return node
        known = "positive=True, integer=True" if node.id[0] == "s" else "integer=True"
        return ast.parse(f"Symbol({node.id!r}, {known})", mode="eval").body

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.FloorDiv):
            return ast.Call(ast.Name("FloorDiv"), [node.left, node.right], [])
        return node


def _refuse_lost_operators(program: Json) -> None:
    """Refuse an operator or an argument that torch has dropped, and would silently ignore."""
    for node in _objects(program["graph_module"]):
        name = node.get("target")
        if not (isinstance(name, str) and name.startswith("torch.ops.")):
            continue
        operator: Any = torch.ops
        for part in name.split(".")[2:]:
            operator = getattr(operator, part, None)
            if operator is None:
                raise LookupError(f"there is no operator {name}")
        if isinstance(operator, _compat.OpOverload):
            known = {each.name for each in _compat.schema_of(operator).arguments}
            lost = [each["name"] for each in node["inputs"] if each["name"] not in known]
            if lost:
                raise LookupError(f"{name} no longer takes {', '.join(lost)}")


def _version_of(program: Json) -> tuple[int, int]:
    return program["schema_version"]["major"], program["schema_version"]["minor"]


def _objects(data: object) -> Iterator[Json]:
    """Yield every JSON object, those in the graphs of `cond` and its kin too."""
    if isinstance(data, dict):
        yield data
        data = list(data.values())
    if isinstance(data, list):
        for each in data:
            yield from _objects(each)
