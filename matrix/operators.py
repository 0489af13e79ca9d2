"""Measure which operators of torch's `op_db` IREE's front end takes on the installed torch.

Without a flag, it fails if an operator that 2.5 takes is lost under the shim. `--run` compares
the mended ones with eager. `--renew` adds to the shim's list of operators to decompose.
`--baseline`, on 2.5, rewrites the list to be met.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from iree.compiler.tools.binaries import find_tool
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import shim
from shim._iree.lower import operators

BASELINE = Path(__file__).with_name("operators-2.5.txt")
LOST_BY_IREE = ("linalg.det", "view_as_complex")  # 3.1 takes them, and 3.9 does not even on 2.5
RANDOM = ("exponential", "normal.in_place", "uniform")
# IREE's results differ from eager's for these on stock 2.5 too.
WRONG_IN_IREE = ("masked.std", "masked.var", "nn.functional.interpolate.nearest-exact")
SAMPLES = 8  # of each operator, for the list to decompose


class Sample(torch.nn.Module):
    """One sample of an operator, as a model of the tensors in it."""

    def __init__(self, operator: Any, sample: Any) -> None:
        super().__init__()
        leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.operator, self.args = operator, tuple(filter(torch.is_tensor, leaves))
        self.constants = {at: each for at, each in enumerate(leaves) if not torch.is_tensor(each)}
        self.kind = (*(each.dim() for each in self.args), *(k for k in leaves if type(k) is str))

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        places = range(self.spec.num_leaves)
        leaves = [self.constants[at] if at in self.constants else next(given) for at in places]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.operator(*args, **kwargs)


def programs(
    most: int, names: list[str] | None = None
) -> Iterator[tuple[str, Sample, ExportedProgram]]:
    """The first float32 samples of each operator that differ in ranks or modes."""
    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        if names is not None and name not in names:
            continue
        kinds: dict[Any, Sample] = {}
        with contextlib.suppress(Exception):
            for sample in list(info.sample_inputs("cpu", torch.float32)):
                model = Sample(info.op, sample)
                kinds.setdefault(model.kind, model)
        for model in list(kinds.values())[:most]:
            try:
                program = torch.export.export(model, model.args, strict=False)
            except Exception:
                continue
            yield name, model, program


def taken(program: ExportedProgram, table: dict[Any, Any] | None = None) -> bool:
    try:
        output = aot.export(program if table is None else program.run_decompositions(table))
        source = io.BytesIO()
        output.mlir_module.write_bytecode(source)
        command = [find_tool("iree-compile"), "-", "--compile-to=input"]
        # On a few samples the compiler never ends.
        subprocess.run(
            command, input=source.getvalue(), capture_output=True, check=True, timeout=10
        )
    except Exception:
        return False
    return True


def baseline() -> list[str]:
    return [name for name in BASELINE.read_text().split() if name not in LOST_BY_IREE]


def check() -> int:
    """Both ways to IREE: decomposed with turbine's table, as a module is, and as exported."""
    wanted, table = baseline(), aot.current_aot_decompositions()
    exported = {name: program for name, _, program in programs(1, wanted)}
    lost = {
        "lost as a module": [name for name, each in exported.items() if not taken(each, table)],
        "lost as a program": [name for name, each in exported.items() if not taken(each)],
    }
    absent = [name for name in wanted if name not in exported]
    for fault, names in (lost | {"not in op_db, or not exported": absent}).items():
        print(f"torch {torch.__version__}, of {len(wanted)}: {len(names)} {fault}", *names)
    return int(any(lost.values()))


def run() -> int:
    """A result may not be wrong. IREE's later stages still refuse some operators."""
    outcomes: dict[str, list[str]] = {}
    names = [name for name in baseline() if name not in RANDOM + WRONG_IN_IREE]
    for name, model, program in programs(1, names):
        if any(map(operators.is_listed, operators.calls_in(program))):
            every_axis = [[torch.export.Dim.AUTO] * each.dim() for each in model.args]
            for sizes, shapes in {"static": None, "dynamic": every_axis}.items():
                outcomes.setdefault(f"{compared(model, shapes)} at {sizes} sizes", []).append(name)
    for outcome, names in sorted(outcomes.items()):
        print(f"torch {torch.__version__}: {len(names)} {outcome}:", *names)
    return int(any(outcome.startswith("wrong") for outcome in outcomes))


def compared(model: Sample, shapes: Any) -> str:
    try:
        program = torch.export.export(model, model.args, dynamic_shapes=shapes, strict=False)
        compiled = shim.compile_iree(aot.export(program))
        shim.verify(model, compiled.main, model.args, rtol=1e-3, atol=1e-3)
    except Exception as error:
        if "found no other size" not in str(error):
            return "wrong" if "differs" in str(error) else "not run"
    return "right"


def uses_in(program: ExportedProgram) -> dict[str, Any]:
    return {operators.use_of(node): node.target for node in operators.calls_in(program)}


def find_refused(names: list[str] | None) -> set[str]:
    """The uses that are in no graph that IREE takes, and whose decomposition it does take."""
    fine: dict[str, Any] = {}
    failed = []
    for _, _, program in programs(SAMPLES, names):
        if taken(program):
            fine |= uses_in(program)
        else:
            failed.append(program)
    refused: dict[str, Any] = {}
    for program in failed:
        with contextlib.suppress(Exception):
            refused |= culprits(program, fine)
    refused = {use: each for use, each in refused.items() if operators.can_decompose(each)}
    sometimes_fine = set(fine.values())
    return {use if each in sometimes_fine else str(each) for use, each in refused.items()}


def culprits(program: ExportedProgram, fine: dict[str, Any]) -> dict[str, Any]:
    """Decompose what is not known to be fine until IREE takes it, then keep whole what can be."""

    def without(suspects: dict[str, Any]) -> ExportedProgram:
        return operators.decomposed(program, suspects.values())

    suspects: dict[str, Any] = {}
    simpler = program
    while new := {k: op for k, op in uses_in(simpler).items() if k not in fine | suspects}:
        suspects |= new
        if taken(simpler := without(suspects)):
            break
    else:
        return {}
    for use in list(suspects) if len(suspects) > 1 else ():
        others = {each: op for each, op in suspects.items() if each != use}
        if others and taken(simpler := without(others)):
            suspects = others
            fine |= uses_in(simpler)
    return suspects


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix.operators", description=__doc__)
    parser.add_argument("--run", action="store_true")
    parser.add_argument("--renew", nargs="*", metavar="NAME", help="of op_db; default: all")
    parser.add_argument("--baseline", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    if options.renew is None and not options.baseline:
        return run() if options.run else check()
    with shim.disabled():
        if options.baseline:
            table = aot.current_aot_decompositions()
            path, names = BASELINE, {name for name, _, each in programs(1) if taken(each, table)}
        else:
            path, names = operators.LIST, find_refused(options.renew or None) | operators.listed()
    path.write_text("".join(f"{name}\n" for name in sorted(names)))
    print(f"{len(names)} operators in {path}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
