"""How long it takes to get a binary, in processor time.

`python -m matrix.waits [rotary] [sharded]`. It needs transformers, accelerate and onnxscript, and
downloads SmolLM2.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence

import torch
import transformers
from iree.compiler import compile_str
from iree.turbine import aot

import shim
from shim._iree.targets import SHIPPED

from .source import ROOT
from .speed import SMOLLM2

_TO_ONNX = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(".", dtype=torch.float32).eval()
model.config.use_cache = False
shapes = [{1: torch.export.Dim.DYNAMIC}]
torch.onnx.export(model, (torch.ones(1, 4).long(),), "whole.onnx", dynamic_shapes=shapes)
"""
_STEPS = {
    "export": [
        *["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"],
        *["--nproc-per-node=3", str(ROOT / "examples" / "export_rank.py"), ".", "float32"],
    ],
    "link": ["-m", "shim", "link", "0.pt2", "1.pt2", "2.pt2", "-o", "all.pt2"],
    "compile": [
        "-m",
        "shim",
        "compile",
        "all.pt2",
        "-o",
        "m.vmfb",
        "--weights=m.irpa",
        "--checkpoint=.",
    ],
}


class _Rotary(torch.nn.Module):
    """Layers that each compute their own rotary embedding, for 64 calls of `cos` and `sin`."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(32))
        self.frequencies = torch.nn.Parameter(torch.rand(16))

    def forward(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        for number, layer in enumerate(self.layers):
            angles = (positions + number)[:, None] * self.frequencies
            cos, sin = angles.cos(), angles.sin()
            x = layer(x)
            real, imaginary = x[..., :16], x[..., 16:]
            x = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
        return x


def rotary() -> None:
    """Time `aot.export` and IREE's compiler, against the layer `specs` alone."""
    # Stock turbine cannot use this IREE at all, and `specs` leaves its MLIR as it is.
    _export_and_compile(torch.nn.ReLU(), (torch.ones(2),), None)
    tokens = torch.export.Dim("tokens")
    call = _Rotary(), (torch.rand(2, 5, 32), torch.arange(5)), ({1: tokens}, {0: tokens})
    times = []
    for layers in shim.disabled("calls", "files"), contextlib.nullcontext():
        with layers:
            times.append(_export_and_compile(*call))
    exporting, compiling = (ours / stock for stock, ours in zip(*times, strict=True))
    print(f"rotary embeddings, to stock: aot.export {exporting:.2f}, the compiler {compiling:.2f}")


def sharded() -> None:
    """Time the README's way for SmolLM2, and for 8 of its layers against an export to ONNX."""
    for layers in 30, 8:
        load = transformers.AutoModelForCausalLM.from_pretrained
        with tempfile.TemporaryDirectory() as folder:
            load(SMOLLM2, num_hidden_layers=layers).save_pretrained(folder)
            times = {name: _time_of_python(words, folder) for name, words in _STEPS.items()}
            total = sum(times.values())
            steps = ", ".join(f"{name} {seconds:.0f}" for name, seconds in times.items())
            print(f"SmolLM2, {layers} layers on three ranks: {total:.0f} s ({steps})", flush=True)
            if layers == 8:
                ratio = total / _time_of_python(["-c", _TO_ONNX], folder)
                print(f"the same, to stock's export of the whole model to ONNX: {ratio:.1f}")


def _export_and_compile(
    model: torch.nn.Module, args: Sequence[object], shapes: object
) -> tuple[float, float]:
    outputs = []
    exporting = _time(lambda: outputs.append(aot.export(model, args=args, dynamic_shapes=shapes)))
    text = str(outputs[0].mlir_module)
    return exporting, _time(lambda: compile_str(text, extra_args=SHIPPED.flags_for(1)))


def _time_of_python(arguments: Sequence[str], folder: str) -> float:
    command = [sys.executable, *arguments]
    return _time(lambda: subprocess.run(command, cwd=folder, capture_output=True, check=True))


def _time(action: Callable[[], object]) -> float:
    """Return the processor time of an action, with that of the processes which it waits for."""
    before = sum(os.times()[:4])
    action()
    return sum(os.times()[:4]) - before


if __name__ == "__main__":
    measures = {each.__name__: each for each in (rotary, sharded)}
    for chosen in sys.argv[1:] or measures:
        measures[chosen]()
