"""An exported program as its compiled function takes and gives it: flat arrays, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind

from ..._arguments.tree import Kind, build
from ..._errors import CallError, Problems
from ..._patching.changes import Releases, iree_release
from ..._program.calls import CallCheck
from .machine import Array, Call

_CUTS_INTS = Releases("3.1", "3.12")
_ELEMENT_TYPES = {
    torch.bool: "BOOL_8",
    torch.uint8: "UINT_8",
    **{getattr(torch, f"int{bits}"): f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"complex{bits}"): f"COMPLEX_{bits}" for bits in (64, 128)},
    torch.bfloat16: "BFLOAT_16",
}


class Entry:
    def __init__(self, name: str, program: ExportedProgram, devices: Mapping[int, Any]) -> None:
        self.name, self.program = name, program
        self.check = check = CallCheck(program, needs_contract=True)
        self.written = list(check.aliases.written)
        self._taken = [at for at, node in enumerate(check.leaves) if node.kind is Kind.TENSOR]
        self._devices = {number: int(each.ordinal) for number, each in devices.items()}
        self._int_bits = 31 if (iree_release() or ()) in _CUTS_INTS else 63
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self._outputs = [
            spec.arg if isinstance(spec.arg, ConstantArgument) else values[spec.arg.name]
            for spec in program.graph_signature.output_specs
            if spec.kind == OutputKind.USER_OUTPUT
        ]

    def leaves_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        leaves = [leaf.value for leaf in build(self.check.check(args, kwargs), "").leaves()]
        problems = Problems()
        for node, leaf in zip(self.check.leaves, leaves, strict=True):
            if torch.is_tensor(node.value):
                if (found := getattr(leaf, "dtype", type(leaf).__name__)) != node.value.dtype:
                    taken = node.value.dtype
                    problems.add(node.path, f"the program takes {taken}, the call has {found}")
            elif node.kind is Kind.TENSOR and not 0 <= leaf < 2**self._int_bits:
                limit = f"from 0 to 2**{self._int_bits} - 1"
                problems.add(node.path, f"is {leaf}, and this IREE takes an int {limit}")
        problems.raise_any(f"the call does not fit {self.name}", CallError)
        return leaves

    def call(self, leaves: Sequence[Any]) -> Call:
        places = enumerate(self._taken)
        inputs = [as_array(leaves[at], self._devices.get(place, 0)) for place, at in places]
        return Call(self.name, inputs, list(map(self._taken.index, self.written)))

    def results(self, arrays: Sequence[Array]) -> tuple[list[Any], dict[int, torch.Tensor]]:
        """The leaves of the output, and the new value of each written input by its number."""
        rest = iter(arrays)
        outputs = [
            each.value if isinstance(each, ConstantArgument) else as_tensor(next(rest), each.dtype)
            for each in self._outputs
        ]
        leaves = self.check.leaves
        written = {at: as_tensor(next(rest), leaves[at].value.dtype) for at in self.written}
        return outputs, written


def as_array(value: Any, device: int = 0) -> Array | int:
    if not torch.is_tensor(value):
        return int(value)
    flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:  # `contiguous` leaves any stride on a single element
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    element_type = _ELEMENT_TYPES[value.dtype]
    return Array(flat.view(torch.uint8).numpy(), list(value.shape), element_type, device)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    if array.data is None:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.data).view(dtype).view(array.shape)
