"""What `aot.export` returned, as plain data: MLIR, entry points, and globals by name."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from iree.compiler import ir
from iree.compiler.dialects import func, util
from iree.turbine import aot
from iree.turbine.aot.support.ir_utils import ModuleBuilder
from iree.turbine.support.conversions import TORCH_DTYPE_TO_IREE_TYPE_ASM as _ASM
from torch.export import ExportedProgram

from ..._calls.program.weights import Weights
from ..lower.lowering import lowered_in
from .entry import Entry, as_array, as_tensor
from .machine import Array, Invocation

_GET_STATE = "__shim_get_state"
_SET_STATE = "__shim_set_state"
_EXTERNAL = re.compile(r'#\w+\.parameter\.named<"(.*?)"::"(.*?)">')

State = Mapping[str, torch.Tensor]  # the values of the written globals, by symbol


class Global(NamedTuple):
    """A weight or a buffer of the MLIR module."""

    symbol: str
    type: ir.Type
    dtypes: Sequence[torch.dtype]  # several if no program uses it, as MLIR's integers have no sign
    is_state: bool  # whether a program uses it, and something writes to it
    external: tuple[str, str] | None  # its scope and its name in an archive

    @property
    def like(self) -> torch.Tensor:
        shape = ir.RankedTensorType(self.type).shape
        return torch.empty(shape, dtype=self.dtypes[0], device="meta")


class Module(NamedTuple):
    """An MLIR module, with the programs that it was imported from."""

    mlir: ir.Operation
    programs: Sequence[ExportedProgram]  # private ones too
    entries: Sequence[Entry]
    globals: Sequence[Global]
    accessible: Sequence[Global] = ()  # the state that `with_accessors` has opened up

    @classmethod
    def of(cls, output: aot.ExportOutput) -> Module:
        info = aot.CompiledModule.get_info(output.compiled_module)
        programs = []
        entries = []
        dtypes: dict[str, torch.dtype] = {}
        for _, definition in info.class_info.exported_programs:
            program, rewritten = lowered_in(output.compiled_module, definition.exported_program)
            programs.append(program)
            symbols = dict(_symbols_of(rewritten, info.module_builder))
            tensors = Weights(program)
            dtypes |= {symbol: tensors[name].dtype for name, symbol in symbols.items()}
            if definition.public:
                devices = {at: int(x.ordinal) for at, x in (definition.arg_device or {}).items()}
                name = definition.export_name or "main"
                entries.append(Entry(name, program, definition.exported_program, devices, symbols))
        mlir = output.mlir_module
        return cls(mlir, programs, entries, list(_globals_in(mlir, dtypes)))

    def has_externals(self) -> bool:
        return any(each.external for each in self.globals)

    def with_accessors(self) -> Module:
        """Return a copy with functions that read and write globals, as the runtime cannot."""
        state = [each for each in self.globals if each.is_state]
        if not state:
            return self
        mlir = self.mlir.clone()
        types = [each.type for each in state]
        with mlir.context, ir.Location.unknown(), ir.InsertionPoint(mlir.regions[0].blocks[0]):
            getter = func.FuncOp(_GET_STATE, ([], types))
            with ir.InsertionPoint(getter.add_entry_block()):
                func.ReturnOp([util.GlobalLoadOp(each.type, each.symbol).result for each in state])
            setter = func.FuncOp(_SET_STATE, (types, []))
            with ir.InsertionPoint(setter.add_entry_block()):
                for each, value in zip(state, setter.arguments, strict=True):
                    util.GlobalStoreOp(value, each.symbol)
                func.ReturnOp([])
        return self._replace(mlir=mlir, accessible=state)

    def reading_state(self) -> list[Invocation]:
        """Return the one invocation that gives the state, or none if there is no state."""
        return [Invocation(_GET_STATE)] if self.accessible else []

    def writing_state(self, state: State) -> list[Invocation]:
        """Return the one invocation that sets the state, or none if there is no state."""
        if not state:
            return []
        values = (state[each.symbol] for each in self.accessible)
        as_stored = (x.to(torch.int8) if x.dtype == torch.bool else x for x in values)
        return [Invocation(_SET_STATE, list(map(as_array, as_stored)))]

    def state_in(self, answers: Sequence[Sequence[Array]]) -> State:
        """Return what the invocations of `reading_state` have given."""
        arrays = [array for each in answers for array in each]
        pairs = zip(self.accessible, arrays, strict=True)
        return {each.symbol: as_tensor(array, each.dtypes[0]) for each, array in pairs}


def by_name(entry: Entry, by_symbol: State) -> dict[str, torch.Tensor]:
    """Return the values of globals, under the names that a program has for them."""
    return {name: by_symbol[x] for name, x in entry.symbols.items() if x in by_symbol}


def _symbols_of(program: ExportedProgram, builder: ModuleBuilder) -> Iterator[tuple[str, str]]:
    for name, tensor in Weights(program).items():
        tracked = builder.global_ref_tracker.track(tensor)
        if not tracked.is_empty:
            yield name, tracked.value.symbol_name


def _globals_in(mlir: ir.Operation, dtypes: Mapping[str, torch.dtype]) -> Iterator[Global]:
    for operation in mlir.regions[0].blocks[0].operations:
        if operation.operation.name != "util.global":
            continue
        attributes = operation.attributes
        symbol = ir.StringAttr(attributes["sym_name"]).value
        its_type = ir.TypeAttr(attributes["type"]).value
        named = "initial_value" in attributes and _EXTERNAL.match(str(attributes["initial_value"]))
        external = (_unescaped(named[1]), _unescaped(named[2])) if named else None
        element = str(getattr(its_type, "element_type", its_type))
        possible = [dtype for dtype, asm in _ASM.items() if asm == element]
        is_state = symbol in dtypes and "is_mutable" in attributes
        its_dtypes = [dtypes[symbol]] if symbol in dtypes else possible
        yield Global(symbol, its_type, its_dtypes, is_state, external)


def _unescaped(text: str) -> str:
    """Undo MLIR's escapes: a backslash and two digits for a quote or a byte outside ASCII."""
    return urllib.parse.unquote(text.replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))
