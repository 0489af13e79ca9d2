"""Show what a spec says about each input of the graph."""

from __future__ import annotations

import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, overload

import torch
from torch.export import ExportedProgram

from .._calls.program.calls import CallCheck
from .._calls.program.modules import check_of
from .._errors import StructureError, with_article
from .._specs.arguments.call import Call, bind
from .._specs.arguments.tree import Kind, TreeNode
from .._specs.dynamic_shapes.align import Alignment, align, is_container
from .._specs.dynamic_shapes.dims import Specs, as_hint, axes_of, is_dynamic, must_be_dynamic
from .._specs.dynamic_shapes.normalize import resolve
from . import file_report, interface
from .source import as_source

_FEWEST_TO_FOLD = 5
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Row:
    """One input of the graph."""

    index: int  # the number of the MLIR function's argument
    path: str
    dtype: torch.dtype | type[int]
    shape: tuple[int | str, ...]  # a size, or the name of a dynamic axis
    repairs: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """What `explain` returns for a model and its arguments."""

    title: str
    rows: tuple[Row, ...]
    source: str  # Python that sets `dynamic_shapes`

    def __repr__(self) -> str:
        table = [("index", "path", "dtype", "shape", "repaired"), *_folded(self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        dynamic = sum(any(isinstance(size, str) for size in row.shape) for row in self.rows)
        summary = f"{self.title}: {dynamic} of {len(self.rows)} inputs are dynamic"
        return "\n".join([summary, "", *lines, "", self.source])


@overload
def explain(model: str | os.PathLike[str] | IO[bytes]) -> file_report.FileReport: ...
@overload
def explain(model: ExportedProgram | torch.nn.Module) -> interface.Interface: ...
@overload
def explain(
    model: object, args: object, kwargs: object = None, dynamic_shapes: object = None
) -> Report: ...
@overload
def explain(model: object, *, kwargs: object, dynamic_shapes: object = None) -> Report: ...
def explain(
    model: object, args: object = None, kwargs: object = None, dynamic_shapes: object = None
) -> Report | interface.Interface | file_report.FileReport:
    """Report each input that the exported graph would have. Traces nothing.

    Given only a program or the path of a saved one, report what it takes and gives.

    Raises:
        StructureError: the spec does not describe these arguments, or the file is no program.
    """
    if isinstance(model, str | os.PathLike | io.IOBase):
        return file_report.of_file(model)  # type: ignore[arg-type]
    check = CallCheck(model) if isinstance(model, ExportedProgram) else check_of(model)
    if check and dynamic_shapes is None:
        if args is None and kwargs is None:
            return interface.of_program(check.program)
        given = bind(model, args, kwargs)
        call = bind(model, *check.check(*given.values(), sizes=False))
        specs = _dims_of(call, interface.of_program(check.program))
        return _report(call, Alignment(specs=specs))
    call = bind(model, args, kwargs)
    spec = resolve(model, call, dynamic_shapes)
    alignment = align(call, spec)
    if spec is not None and not is_container(spec):
        raise StructureError(
            f"explain cannot read {with_article(spec)}; only torch knows what it means"
        )
    return _report(call, alignment)


def _report(call: Call, alignment: Alignment) -> Report:
    return Report(call.title, tuple(_rows(call, alignment)), as_source(call, alignment.specs))


def _dims_of(call: Call, taken: interface.Interface) -> Specs:
    specs: Specs = {}
    for leaf, value in zip(call.leaves(), taken.inputs, strict=False):
        dims = {axis: size for axis, size in enumerate(value.shape) if isinstance(size, str)}
        specs[leaf] = dims if leaf.kind is Kind.TENSOR else dims.get(0)
    return specs


def _rows(call: Call, alignment: Alignment) -> Iterator[Row]:
    numbers = itertools.count()
    seen = set()

    def visit(node: TreeNode, repairs: tuple[str, ...]) -> Iterator[Row]:
        repair = alignment.repairs.get(node)
        if repair and repair not in repairs:
            repairs += (repair,)
        spec = alignment.specs.get(node)
        if node.kind is Kind.TENSOR:
            if id(node.value) in seen:
                repairs += ("copy of a tensor used twice",)
            seen.add(id(node.value))
            axes = axes_of(spec)
            shape = []
            for axis, size in enumerate(node.value.shape):
                dim = axes.get(axis)
                if is_dynamic(dim) and size < 2:
                    is_enlarged = must_be_dynamic(dim)
                    repairs += (f"axis {axis} {'is enlarged' if is_enlarged else 'stays static'}",)
                    dim = dim if is_enlarged else None
                shape.append(_name(dim, size))
            yield Row(next(numbers), node.path, node.value.dtype, tuple(shape), repairs)
        elif node.kind is Kind.CONSTANT and is_dynamic(spec):
            yield Row(next(numbers), node.path, int, (_name(spec, node.value),), repairs)
        for child in node.children:
            yield from visit(child, repairs)

    # `*args` and `**kwargs` have nodes only while a spec is read, so find them by their children.
    above = {
        child: (repair,) for node, repair in alignment.repairs.items() for child in node.children
    }
    for argument in call.arguments:
        yield from visit(argument, above.get(argument, ()))


def _name(dim: object, size: int) -> int | str:
    if not is_dynamic(dim):
        return size
    return dim if isinstance(dim, str) else getattr(dim, "__name__", repr(as_hint(dim) or dim))


def _folded(rows: Sequence[Row]) -> Iterator[tuple[str, ...]]:
    """Return a table's lines, with one for rows that differ only in their paths' numbers."""
    groups: dict[object, list[Row]] = {}
    for row in rows:
        key = _NUMBER.sub("#", row.path), row.dtype, row.shape, row.repairs
        groups.setdefault(key, []).append(row)
    lines = []
    for group in groups.values():
        if len(group) >= _FEWEST_TO_FOLD:
            lines.append(group)
        else:
            lines += [[row] for row in group]
    for line in sorted(lines, key=lambda line: line[0].index):
        first = line[0]
        columns = zip(*(_NUMBER.findall(row.path) for row in line), strict=True)
        spans = [_span([int(number) for number in column]) for column in columns]
        pieces = itertools.zip_longest(_NUMBER.split(first.path), spans, fillvalue="")
        path = f"{''.join(map(''.join, pieces))} (x{len(line)})" if len(line) > 1 else first.path
        dtype = "int" if first.dtype is int else str(first.dtype).removeprefix("torch.")
        shape = f"[{', '.join(map(str, first.shape))}]"
        yield _span([row.index for row in line]), path, dtype, shape, "; ".join(first.repairs)


def _span(numbers: list[int]) -> str:
    """Abbreviate numbers: `3..9` for a run, `1,3..9` for even steps, or else `1,2,5,...,9`."""
    numbers = sorted(set(numbers))
    steps = {later - earlier for earlier, later in itertools.pairwise(numbers)}
    if steps == {1}:
        return f"{numbers[0]}..{numbers[-1]}"
    if len(numbers) <= 4:
        return ",".join(map(str, numbers))
    if len(steps) == 1:
        return f"{numbers[0]},{numbers[1]}..{numbers[-1]}"
    return f"{numbers[0]},{numbers[1]},{numbers[2]},...,{numbers[-1]}"
