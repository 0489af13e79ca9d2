"""An exported program as its compiled function takes and gives it: flat arrays, in order."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind

from ..._calls.program.calls import CallCheck
from ..._errors import CallError, Problems
from ..lower import seeds
from ..releases import TAKES_LONG_INTS
from .indices import Indices
from .machine import Array, Invocation, has_element_type

_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    **{f"int{bits}": f"SINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"UINT_{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{f"complex{bits}": f"COMPLEX_{bits}" for bits in (64, 128)},
    "bfloat16": "BFLOAT_16",
    "float8_e4m3fn": "FLOAT_8_E4M3_FN",
    "float8_e4m3fnuz": "FLOAT_8_E4M3_FNUZ",
    "float8_e5m2": "FLOAT_8_E5M2",
    "float8_e5m2fnuz": "FLOAT_8_E5M2_FNUZ",
}


class Entry:
    """One entry point: turns a call into an invocation, and arrays into its results."""

    def __init__(
        self,
        name: str,
        program: ExportedProgram,
        given: ExportedProgram,
        devices: Mapping[int, int],
        symbols: Mapping[str, str],
    ) -> None:
        """Take the device of each argument by its number, and each weight's symbol by its name."""
        self.name = name
        self.program = program  # functional, with the sizes that the compiled code takes
        self.given = given  # the program as the user gave it
        self._is_random = seeds.is_random(program)
        # The symbols of the MLIR globals that hold its weights and buffers.
        self.symbols = symbols
        self.check = CallCheck(program, needs_contract=True)
        # The check of compiled code has no caller who would miss a change to a container.
        self._for_trials = copy.copy(self.check)
        self._for_trials.reads = self.check.reads._replace(changed=(), fields=())
        self.written = list(self.check.aliases.written)
        self.taken = self.check.taken
        self._devices = devices
        self._indices = Indices(self.check)
        self._int_bits = 63 if TAKES_LONG_INTS.has_installed_iree() else 31
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self._outputs = [
            spec.arg if isinstance(spec.arg, ConstantArgument) else values[spec.arg.name]
            for spec in program.graph_signature.output_specs
            if spec.kind == OutputKind.USER_OUTPUT
        ]

    def leaves_of(
        self, args: tuple[object, ...], kwargs: dict[str, object], *, is_trial: bool = True
    ) -> list[Any]:
        """Return the leaves of a call, or raise if the compiled function is unsafe on them."""
        check = self._for_trials if is_trial else self.check
        leaves = check.checked_leaves(args, kwargs)
        problems = Problems()
        for at in self.taken:
            misfit = self._misfit(check.leaves[at].value, leaves[at])
            if misfit:
                problems.add(check.leaves[at].path, misfit)
        if not problems:
            self._indices.add_problems(leaves, problems)
        problems.raise_any(f"the call does not fit {self.name}", CallError)
        return leaves

    def invocation(self, leaves: Sequence[Any]) -> Invocation:
        numbered = enumerate(self.taken)
        inputs = [as_array(leaves[at], self._devices.get(number, 0)) for number, at in numbered]
        return Invocation(self.name, inputs, list(map(self.taken.index, self.written)))

    def seeding(self) -> list[Invocation]:
        """Return the invocation that seeds a call from torch's generator, if it needs one."""
        if not self._is_random:
            return []
        return [Invocation(seeds.FUNCTION, [as_array(torch.randint(2**62, (), device="cpu"))])]

    def results(self, arrays: Sequence[Array]) -> tuple[list[Any], dict[int, torch.Tensor]]:
        """Return the leaves of the output, and each written input's new value by its number."""
        rest = iter(arrays)
        outputs = [
            each.value if isinstance(each, ConstantArgument) else as_tensor(next(rest), each.dtype)
            for each in self._outputs
        ]
        leaves = self.check.leaves
        written = {at: as_tensor(next(rest), leaves[at].value.dtype) for at in self.written}
        return outputs, written

    def _misfit(self, traced: Any, given: Any) -> str | None:
        if not torch.is_tensor(traced):
            limit = f"from 0 to 2**{self._int_bits} - 1"
            fits = 0 <= given < 2**self._int_bits
            return None if fits else f"is {given}, and this IREE takes an int {limit}"
        found = getattr(given, "dtype", type(given).__name__)
        if found != traced.dtype:
            return f"the program takes {traced.dtype}, the call has {found}"
        if not has_element_type(_element_type(traced.dtype)):
            return f"this IREE's runtime takes no {traced.dtype} from Python"
        return None


def as_array(value: Any, device: int = 0) -> Array | int:
    """Turn a tensor into its bytes and its type. An int stays an int."""
    if not torch.is_tensor(value):
        return int(value)
    flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:  # `contiguous` leaves any stride on a single element
        flat = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    data = flat.view(torch.uint8).numpy()
    return Array(data, list(value.shape), _element_type(value.dtype), device)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    if array.data is None:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.data).view(dtype).view(array.shape)


def _element_type(dtype: torch.dtype) -> str:
    return _ELEMENT_TYPES.get(str(dtype).removeprefix("torch."), "")
