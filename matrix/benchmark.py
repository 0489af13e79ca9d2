"""What the shim costs, as ratios to stock torch. Both sides of a ratio are measured in this run."""

from __future__ import annotations

import copy
import gc
import statistics
import subprocess
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

import shim


def main() -> None:
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
    for measure in (_normalising, _calling, _importing, _refusing):
        for what, figure, target in measure():
            print(f"{what:<62}{figure:>10}   target: {target}", flush=True)


Figures = list[tuple[str, str, str]]


def _model(forward: Callable[..., Any]) -> Any:
    return type("Model", (torch.nn.Module,), {"forward": forward})()


def _cache(tensors: int) -> list[tuple[Any, Any]]:
    return [(torch.ones(4, 3), torch.ones(4, 3)) for _ in range(tensors // 2)]


def _on_cache() -> Any:
    return _model(lambda self, cache: [key + value for key, value in cache])


def _best(action: Callable[[], Any], repeat: int = 15) -> float:
    return min(timeit.repeat(action, setup=gc.enable, number=1, repeat=repeat))


def _peak_memory(action: Callable[[], Any]) -> int:
    tracemalloc.start()
    action()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def _normalising() -> Figures:
    model, axes = _on_cache(), {0: torch.export.Dim("batch", min=2, max=64)}

    def normalise(tensors: int) -> Callable[[], Any]:
        args, spec = (_cache(tensors),), ([[axes, axes]] * (tensors // 2),)
        return lambda: shim.normalize(model, args, None, spec)

    small, large = normalise(1_000), normalise(10_000)
    small_time, large_time = _best(small), _best(large)
    memory = _peak_memory(large) / _peak_memory(small)
    with shim.disabled():
        torch.export.export(model, (_cache(2),))  # imports the tracer
        export = _best(
            lambda: torch.export.export(model, (_cache(1_000),), dynamic_shapes=small()), 1
        )
    return [
        (
            f"normalising 1,000 tensors, of a {export:.1f} s export",
            f"{small_time / export:.3%}",
            "0.1%",
        ),
        ("time at 10,000 tensors, to that at 1,000", f"{large_time / small_time:.1f}x", "13x"),
        ("memory at 10,000 tensors, to that at 1,000", f"{memory:.1f}x", "13x"),
    ]


def _calling() -> Figures:
    inputs = {
        "a list": (
            _model(lambda self, xs: [x + 1 for x in xs]),
            [torch.ones(4, 3) for _ in range(64)],
        ),
        "a dict": (
            _model(lambda self, xs: [x + 1 for x in xs.values()]),
            {f"x{n}": torch.ones(4, 3) for n in range(64)},
        ),
        "32 pairs": (_on_cache(), _cache(64)),
    }
    makers: dict[str, Callable[[Any], Any]] = {
        "module()": lambda program: program.module(),
        "a deep copy": lambda program: copy.deepcopy(program.module()),
        "unflatten": lambda program: torch.export.unflatten(program),
    }
    figures = []
    for layout, (model, argument) in inputs.items():
        program = torch.export.export(model, (argument,))
        for name, make in makers.items():
            ours = make(program)
            with shim.disabled():
                stock = make(program)
            ratio = statistics.median(
                _time(ours, argument) / _time(stock, argument) for _ in range(100)
            )
            figures.append((f"calling {name}, 64 tensors as {layout}", f"{ratio:.3f}x", "1.05x"))
    return figures


def _time(run: Callable[[Any], Any], argument: Any) -> float:
    return timeit.timeit(lambda: run(argument), number=20)


# Timed within one process, because turbine's import varies by more than the shim adds to it.
_IMPORT = """
import time
start = time.perf_counter()
import iree.turbine.aot
middle = time.perf_counter()
import shim
print((time.perf_counter() - middle) / (middle - start))
"""


def _importing() -> Figures:
    runs = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(5)]
    return [
        ("import shim, added to importing iree.turbine.aot", f"{statistics.median(runs):.2%}", "2%")
    ]


def _refusing() -> Figures:
    loop: list[Any] = []
    loop.append(loop)
    deep: list[Any] = []
    for _ in range(10_000):
        deep = [deep, deep]
    figures = []
    for name, argument in {"holds itself": loop, "nests 10,000 deep": deep}.items():
        start = time.perf_counter()
        with suppress(shim.StructureError):
            shim.normalize(_on_cache(), (argument,))
        figures.append(
            (
                f"refusing a list that {name}",
                f"{1e3 * (time.perf_counter() - start):.1f} ms",
                "at once",
            )
        )
    return figures


if __name__ == "__main__":
    main()
