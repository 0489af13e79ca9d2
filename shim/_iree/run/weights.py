"""The weights and the state of a module: IREE's globals, and the tensors that they stand for."""

from __future__ import annotations

import contextlib
import math
import os
import re
import urllib.parse
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from iree.compiler import ir
from iree.compiler.dialects import func, util
from iree.turbine import aot
from iree.turbine.support.conversions import TORCH_DTYPE_TO_IREE_TYPE_ASM as _ASM
from torch.export import ExportedProgram

from ... import _compat
from ..._errors import CompileWarning, Problems, StructureError
from ..._verify.tolerance import outline

File = str | os.PathLike[str]
Parameters = File | Sequence[File] | Mapping[str, File | Sequence[File]]

GET_STATE, SET_STATE = "__shim_get_state", "__shim_set_state"
_EXTERNAL = re.compile(r'#\w+\.parameter\.named<"(.*?)"::"(.*?)">')


class Global(NamedTuple):
    symbol: str
    type: Any
    tensor: torch.Tensor | None  # of a program, unless only other functions use it
    is_written: bool
    external: tuple[str, str] | None  # its scope and its name in an archive


def globals_of(module_builder: Any, programs: Sequence[ExportedProgram]) -> list[Global]:
    tensors = [each for program in programs for each in _compat.tensors_of(program).values()]
    tracked = ((module_builder.global_ref_tracker.track(each), each) for each in tensors)
    by_symbol = {found.value.symbol_name: each for found, each in tracked if not found.is_empty}
    found = []
    for operation in module_builder.module_op.regions[0].blocks[0].operations:
        if operation.operation.name == "util.global":
            attributes = operation.attributes
            symbol = ir.StringAttr(attributes["sym_name"]).value
            value = str(attributes["initial_value"]) if "initial_value" in attributes else ""
            named = _EXTERNAL.match(value)
            external = (_unescaped(named[1]), _unescaped(named[2])) if named else None
            its_type, tensor = ir.TypeAttr(attributes["type"]).value, by_symbol.get(symbol)
            found.append(Global(symbol, its_type, tensor, "is_mutable" in attributes, external))
    return found


def with_accessors(module: Any, state: Sequence[Global]) -> Any:
    """A copy with two more functions, since the runtime can neither read nor write a global."""
    module, types = module.clone(), [each.type for each in state]
    if not state:
        return module
    with module.context, ir.Location.unknown(), ir.InsertionPoint(module.regions[0].blocks[0]):
        getter, setter = func.FuncOp(GET_STATE, ([], types)), func.FuncOp(SET_STATE, (types, []))
        with ir.InsertionPoint(getter.add_entry_block()):
            func.ReturnOp([util.GlobalLoadOp(each.type, each.symbol).result for each in state])
        with ir.InsertionPoint(setter.add_entry_block()):
            for each, value in zip(state, setter.arguments, strict=True):
                util.GlobalStoreOp(value, each.symbol)
            func.ReturnOp([])
    return module


class Archives:
    """Compared with what the module reads from them, since IREE compares only their lengths."""

    def __init__(self, parameters: Parameters, wanted: Sequence[Global]) -> None:
        scopes = parameters if isinstance(parameters, Mapping) else {"model": parameters}
        self.files = {scope: list(_paths(each)) for scope, each in scopes.items() if each}
        self._wanted = {each.external: each for each in wanted if each.external}
        self._entries: dict[tuple[str, str], Any] = {}
        unread = []
        for scope, files in self.files.items():
            for file in files:
                entries = {(scope, name): each for name, each in aot.ParameterArchive(file).items()}
                self._entries |= entries
                if entries.keys().isdisjoint(self._wanted):
                    unread.append(file)
        problems = Problems()
        for (scope, name), each in self._wanted.items():
            if scope not in self.files:
                problems.add(name, f"is external, and `parameters` has no scope {scope!r}")
            elif (scope, name) not in self._entries:
                known = [other for its_scope, other in self._entries if its_scope == scope]
                problems.add_unknown(name, "entry", name, known)
            elif mismatch := _mismatch(self._entries[scope, name], each):
                problems.add(name, mismatch)
        problems.raise_any("the archives are missing weights, or have others", _ArchiveError)
        for file in unread:
            warnings.warn(
                f"nothing reads {file}, so the weights inside the program run. Call "
                "aot.externalize_module_parameters before aot.export; `save` and `load` lose its "
                "marks, so for a loaded program call it on `program.module()`.",
                CompileWarning,
                stacklevel=_compat.frames_to_caller(),
            )

    def values(self) -> dict[int, torch.Tensor]:
        """By the id of the program's tensor that each replaces."""
        return {
            id(each.tensor): _as_tensor(self._entries[key], each.tensor)
            for key, each in self._wanted.items()
            if each.tensor is not None
        }


class _ArchiveError(StructureError, RuntimeError):
    """IREE raises a `RuntimeError` for an entry that it cannot find."""


def _mismatch(entry: Any, wanted: Global) -> str | None:
    """An archive from another writer than turbine has only the length of each entry."""
    shaped = ir.RankedTensorType(wanted.type)
    dtypes = [dtype for dtype, asm in _ASM.items() if asm == str(shaped.element_type)]
    dtypes = dtypes if wanted.tensor is None else [wanted.tensor.dtype]
    taken = torch.empty(shaped.shape, dtype=dtypes[0], device="meta")
    with contextlib.suppress(ValueError, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the file is not writable
        if (found := entry.as_tensor()).dtype not in dtypes or found.shape != taken.shape:
            return f"the program takes {outline(taken)}, the archive has {outline(found)}"
    if entry.raw.length != math.prod(taken.shape) * taken.element_size():
        return f"the program takes {outline(taken)}, the archive has {entry.raw.length} bytes"
    return None


def _as_tensor(entry: Any, like: torch.Tensor) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the file is not writable
        data = entry.as_flat_tensor().view(torch.uint8)
    if entry.raw.is_splat or data.data_ptr() % like.element_size():
        data = data.repeat(entry.raw.length // len(data))
    tensor: torch.Tensor = data.view(like.dtype).view(like.shape)
    return tensor


def _paths(files: File | Sequence[File]) -> Iterator[str]:
    return map(os.path.abspath, [files] if isinstance(files, str | os.PathLike) else files)


def _unescaped(text: str) -> str:
    """MLIR prints a byte outside ASCII, a quote and a backslash as a backslash and two digits."""
    return urllib.parse.unquote(text.replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))
