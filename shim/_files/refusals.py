"""Name what a release's files cannot hold, once writing them or reading them back has failed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from .. import _compat
from .._calls.graph.nodes import NodeInfo, value_of
from .._calls.graph.programs import Graphs
from .._calls.program.record import Record
from .._calls.program.weights import Weights
from .._errors import Problems, StructureError, joined, with_article
from .._specs.arguments.tree import leaf_paths
from .._specs.programs.inputs import exported_call, has_call
from .._specs.programs.symbols import own_expr, sizes_of
from . import internals

if TYPE_CHECKING:
    import sympy

_HEADLINE = f"the files of torch {torch.__version__} cannot hold this program"
_DEPENDS_ON_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_POLYNOMIAL = ("Add", "Mul", "Pow")
_COMMON = ("FloorDiv", "Mod", "PythonMod", "Max", "Min")
_HELD = (int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def is_ordinary(program: ExportedProgram) -> bool:
    """Return whether a program has only plain operators on tensors, which each release reads."""
    signature = program.graph_signature
    specs = [spec.arg for spec in (*signature.input_specs, *signature.output_specs)]
    has_only_tensors = all(isinstance(each, TensorArgument) for each in specs)
    return has_only_tensors and all(map(_is_ordinary_node, Graphs(program).nodes()))


def _is_ordinary_node(node: torch.fx.Node) -> bool:
    if not all(map(_is_ordinary_size, _sizes_in(node))):
        return False
    info = NodeInfo(node)
    if node.op != "call_function" or node.target is operator.getitem or info.is_arithmetic:
        return True
    is_known = info.namespace in ("aten", "_c10d_functional", "iree")
    # Indexing has the tag for the sake of masks, and with integers its shape is known.
    is_by_integers = node.target is torch.ops.aten.index.Tensor and not _has_a_mask(node)
    return is_known and (is_by_integers or not any(map(info.has_tag, _DEPENDS_ON_DATA)))


def _has_a_mask(index: torch.fx.Node) -> bool:
    indices = filter(None, pytree.tree_leaves(index.args[1]))
    return any(value_of(each).dtype in (torch.bool, torch.uint8) for each in indices)


def _sizes_in(node: torch.fx.Node) -> Iterator[sympy.Expr]:
    for value in pytree.tree_leaves(node.meta.get("val")):
        yield from (own_expr(x) for x in sizes_of(value) if isinstance(x, torch.SymInt))


@functools.lru_cache(4096)
def _is_ordinary_size(size: sympy.Expr) -> bool:
    """Return whether it has only the operations that this release is known to parse again."""
    name = type(size).__name__
    is_known = name in _POLYNOMIAL or (name in _COMMON and _compat.PARSES_COMMON_SIZES)
    return not size.args or (is_known and all(map(_is_ordinary_size, size.args)))


def for_writing(program: ExportedProgram, error: Exception) -> Exception:
    """Return the refusal that names what a file cannot hold, or else the error itself."""
    if isinstance(error, StructureError | OSError):
        return error
    problems = Problems()
    _add_unheld(program, problems)
    if problems or type(error).__name__ == "SerializeError":
        return joined(StructureError(problems.message(_HEADLINE)), error)
    return error


def for_reading_back(program: ExportedProgram, error: BaseException) -> Exception:
    """Return the refusal of a program that torch writes, but could not read again."""
    problems = Problems()
    specs = [x for x in program.graph_signature.output_specs if x.kind == OutputKind.USER_OUTPUT]
    paths = leaf_paths(program.call_spec.out_spec, "output") if has_call(program) else []
    for path, spec in zip(paths, specs, strict=False):
        if isinstance(spec.arg, ConstantArgument) and type(spec.arg.value) is not int:
            problems.add(path, f"is the constant {spec.arg.value!r}; return a tensor")
    if has_call(program) and not _compat.SAVES_BOOL_INPUTS:
        for leaf in exported_call(program, Record.of(program).signature).leaves():
            if type(leaf.value) is bool:
                problems.add(leaf.path, "is a bool; pass 0 or 1, or use torch 2.4 or later")
    _add_unheld(program, problems)
    reason = f"It would not come back from the file: {str(error).strip()[-500:]}"
    return StructureError(problems.message(_HEADLINE, reason))


def _add_unheld(program: ExportedProgram, problems: Problems) -> None:
    for name, text in dict(_unheld(program)).items():  # one reason for each name
        problems.add(name, text)


def _unheld(program: ExportedProgram) -> Iterator[tuple[str, str]]:
    from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE as dtypes

    names = {x.arg.name: x.target for x in program.graph_signature.input_specs if x.target}
    for node in Graphs(program).nodes():
        name = names.get(node.name) or node.name
        line = NodeInfo(node).line
        at = f", at {line}" if line else ""
        for value in pytree.tree_leaves(node.meta.get("val")):
            if torch.is_tensor(value) and value.dtype not in dtypes:
                yield name, f"has the dtype {value.dtype}{at}"
        for value in pytree.tree_leaves((node.args, node.kwargs)):
            is_held = value is None or isinstance(value, (torch.fx.Node, *_HELD))
            if not (is_held or internals.holds_constant(value)):
                yield name, f"takes {with_article(value)}{at}"
    owners: dict[int, tuple[str, torch.dtype]] = {}
    for name, tensor in Weights(program).items():
        if tensor.layout is not torch.strided:
            yield name, f"has the layout {tensor.layout}"
        elif _compat.address_of(tensor):
            key = tensor.untyped_storage().data_ptr()
            owner, dtype = owners.setdefault(key, (name, tensor.dtype))
            if dtype != tensor.dtype:
                yield name, f"shares its memory with {owner}, of another dtype; clone it"
