"""What the shim costs, as ratios to stock torch. Both sides of a ratio are measured in this run."""

from __future__ import annotations

import functools
import gc
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import traceback
import tracemalloc
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

import shim


def main() -> None:
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
    for measure in [_MEASURES[name] for name in sys.argv[1:]] or _ALL:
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


_SHIM, _TORCH = (os.path.dirname(each.__file__ or "") + os.sep for each in (shim, torch))
_TRACER = os.path.join(_TORCH, "export", "_trace.py")


def _is_the_shims(frame: FrameType | None) -> bool:
    """Return all that its pipeline does outside torch's tracer, and its own code inside."""
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    known = [file for file in files if file.startswith((_SHIM, _TORCH))]
    if _TRACER in known:
        return known[0].startswith(_SHIM)
    return any(file.startswith(_SHIM) for file in known)


def _share_of(action: Callable[[], Any]) -> float:
    """Measure a share by sampling the stack, since whole exports vary by more than it."""
    spent = {True: 0.0, False: 0.0}
    last = time.perf_counter()

    def sample(_: int, frame: FrameType | None) -> None:
        nonlocal last
        elapsed = time.perf_counter() - last
        if frame and frame.f_lineno == frame.f_code.co_firstlineno:
            frame = frame.f_back  # a signal that comes during C++ waits for the next Python call
        spent[_is_the_shims(frame)] += elapsed
        last = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, 0.0005)

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.0005)
    action()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return spent[True] / sum(spent.values())


def _exporting() -> Figures:
    def share(dim: Any, strict: bool) -> float:
        export = functools.partial(torch.export.export, dynamic_shapes={0: dim}, strict=strict)
        export(_on_cache(), (_cache(2),))  # imports the tracer
        runs = (functools.partial(export, _on_cache(), (_cache(300),)) for _ in range(3))
        return statistics.median(map(_share_of, runs))

    dims = {"a string": "batch", "a Dim": torch.export.Dim("batch", min=2, max=64)}
    return [
        (f"share of exporting 300 tensors, {name}, {strict=}", f"{share(dim, strict):.1%}", "2%")
        for name, dim in dims.items()
        for strict in (False, True)
    ]


# In a new process each time, since sympy remembers what it has simplified.
_EXPORT_AN_IMAGE_MODEL = """
import sys, time, torch, torchvision
if sys.argv[2] == "shim":
    import shim
shapes = (dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC),)
for model in torch.nn.Conv2d(3, 3, 1), torchvision.models.get_model(sys.argv[1]).eval():
    start = time.process_time()
    torch.export.export(model, (torch.ones(2, 3, 96, 128),), dynamic_shapes=shapes)
print(time.process_time() - start)
"""


def _images() -> Figures:
    """Time the export of models for images, which need torchvision."""

    def seconds(name: str, side: str) -> float:
        command = [sys.executable, "-c", _EXPORT_AN_IMAGE_MODEL, name, side]
        return float(subprocess.check_output(command))

    figures = []
    for name in "convnext_tiny", "mobilenet_v3_small":
        pairs = [(seconds(name, "shim"), seconds(name, "stock")) for _ in range(5)]
        ours, stock = map(min, zip(*pairs, strict=True))
        figures.append((f"exporting {name}, to stock", f"{ours / stock:.2f}x", "1.05x"))
    return figures


def _scaling() -> Figures:
    def normalise(tensors: int) -> Callable[[], Any]:
        args = (_cache(tensors),)
        spec = ([[{0: "batch"}] * 2] * (tensors // 2),)
        return lambda: shim.normalize(_on_cache(), args, None, spec)

    small = normalise(1_000)
    large = normalise(10_000)
    time, memory = (measure(large) / measure(small) for measure in (_best, _peak_memory))
    return [
        ("normalising 10,000 tensors, to 1,000: time", f"{time:.1f}x", "13x"),
        ("normalising 10,000 tensors, to 1,000: memory", f"{memory:.1f}x", "13x"),
    ]


def _calling() -> Figures:
    shapes = {0: torch.export.Dim("batch", min=2, max=512)}
    model = _model(lambda self, xs: xs[0] + xs[1])  # so that a call is mostly its check
    program = torch.export.export(model, (_tensors(4),), dynamic_shapes=shapes)
    makers: dict[str, Callable[[Any], Any]] = {
        "module()": lambda program: program.module(),
        "unflatten": torch.export.unflatten,
    }
    figures = []
    for name, make in makers.items():
        ours = make(program)
        with shim.disabled():
            stock = make(program)
        for kind, batches in {"seen": [4] * 200, "new": range(5, 105)}.items():
            calls = map(_tensors, batches)
            ratio = statistics.median(_time(ours, each) / _time(stock, each) for each in calls)
            target = "0.3x" if (name, kind) == ("module()", "seen") else "1x"
            figures.append((f"calling {name}, 64 tensors, {kind} sizes", f"{ratio:.2f}x", target))
    return figures


def _tensors(batch: int) -> list[Any]:
    return [torch.ones(batch, 3) for _ in range(64)]


def _time(run: Callable[[Any], Any], argument: Any) -> float:
    return timeit.timeit(lambda: run(argument), number=1)


def _replaying() -> Figures:
    """Tracing assumes that the slice is shorter than the table, so its full length is replayed."""

    def forward(self: Any, x: Any) -> Any:
        return self.encoder(x + self.table[:, : x.shape[1]].contiguous())

    model = _model(forward)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model.encoder = torch.nn.TransformerEncoder(layer, 12)
    model.register_buffer("table", torch.ones(2, 32, 16))
    start = time.perf_counter()
    shapes = {1: "seq"}
    program = torch.export.export(model.eval(), (torch.ones(2, 8, 16),), dynamic_shapes=shapes)
    export = time.perf_counter() - start
    run = program.module()
    inside = torch.ones(2, 31, 16)
    outside = torch.ones(2, 32, 16)
    run(inside)
    first = _time(run, outside)
    later = statistics.median(_time(run, outside) / _time(run, inside) for _ in range(20))
    return [
        (
            "first call that breaks an operator's guard, to the export",
            f"{first / export:.1%}",
            "once",
        ),
        ("the next such call, to one inside", f"{later:.1f}x", "1x"),
    ]


class _DecoderLayer(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.qkv = torch.nn.Linear(width, 3 * width)
        self.out = torch.nn.Linear(width, width)
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> Any:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4).unbind()
        seen = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(seen.transpose(1, 2).flatten(2))
        return x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))


def _decoder(layers: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(_DecoderLayer(512) for _ in range(layers))).eval()


def _decoding() -> Figures:
    shapes = {0: "batch", 1: "seq"}
    token = torch.ones(1, 1, 512)
    program = torch.export.export(_decoder(8), (torch.ones(2, 8, 512),), dynamic_shapes=shapes)

    def first_to_later() -> float:
        run = program.module()
        run(torch.ones(2, 8, 512))
        return _time(run, token) / statistics.median(_time(run, token) for _ in range(9))

    ratios = [first_to_later() for _ in range(5)]
    what = "first call at size 1, to a later one"
    return [
        (f"{what}: first module", f"{ratios[0]:.1f}x", "4x"),
        (f"{what}: median of 5", f"{statistics.median(ratios):.1f}x", "4x"),
    ]


def _storing() -> Figures:
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(8)))
    program = torch.export.export(model, (torch.ones(2, 4096),))

    def measure(path: str) -> list[float]:
        steps = lambda: torch.export.save(program, path), lambda: torch.export.load(path)
        times = [timeit.timeit(each, number=1) for each in steps]
        os.remove(path)
        peaks = list(map(_peak_memory, steps))
        os.remove(path)
        return [*times, *peaks]

    ours = []
    stock = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(5):
            ours.append(measure(os.path.join(folder, "model.pt2")))
            with shim.disabled():
                stock.append(measure(os.path.join(folder, "model.pt2")))
    best, stocks = ([min(each) for each in zip(*runs, strict=True)] for runs in (ours, stock))
    return [
        ("saving 512 MB of weights, to stock", f"{best[0] / stocks[0]:.2f}x", "1.2x"),
        ("loading them, to stock", f"{best[1] / stocks[1]:.2f}x", "1.5x"),
        ("peak memory above stock's, saving", f"{(best[2] - stocks[2]) / 1e6:.0f} MB", "no copy"),
        ("the same, loading", f"{(best[3] - stocks[3]) / 1e6:.0f} MB", "no copy"),
    ]


class _ShardedLayer(_DecoderLayer):
    """Has a Megatron-style MLP beside it, of which DTensor gives each rank a share."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.wide = torch.nn.Linear(width, 8 * width)
        self.narrow = torch.nn.Linear(8 * width, width)

    def forward(self, x: torch.Tensor) -> Any:
        return super().forward(x) + self.narrow(self.wide(x).relu())


def _linking() -> Figures:
    """Time linking, from torch 2.9. The ranks export in turn, under the fake process group."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def export(rank: int, layers: int) -> torch.export.ExportedProgram:
        dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(_ShardedLayer(256) for _ in range(layers))).eval()
        plan = {"*.wide": parallel.ColwiseParallel(), "*.narrow": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan, src_data_rank=None)
        shapes = {0: "batch", 1: "seq"}
        program = torch.export.export(model, (torch.ones(2, 8, 256),), dynamic_shapes=shapes)
        dist.destroy_process_group()
        return program

    shim.link([export(0, 1), export(1, 1)])  # imports all that either needs
    programs: list[torch.export.ExportedProgram] = []
    exporting = min(_best(lambda: programs.append(export(len(programs), 30)), 1) for _ in range(2))
    linking = _best(lambda: shim.link(programs), 2)
    weights = sum(x.nbytes for program in programs for x in program.state_dict.values())
    memory = _peak_memory(lambda: shim.link(programs))
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(programs[0], path := os.path.join(folder, "0.pt2"))
        loading = _best(lambda: torch.export.load(path), 2)
        with shim.disabled():
            stock = _best(lambda: torch.export.load(path), 2)
    return [
        ("loading a rank of 30 layers, to stock", f"{loading / stock:.2f}x", "0.5x"),
        ("linking two such ranks, to exporting one", f"{linking / exporting:.2f}x", "1x"),
        ("Python's peak memory in that, to the weights", f"{memory / weights:.2f}x", "no copy"),
    ]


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


_ALL = (_exporting, _scaling, _calling, _replaying, _decoding, _storing, _importing, _refusing)
_BY_NAME_ONLY = (_images, _linking)
_MEASURES = {each.__name__.lstrip("_"): each for each in (*_ALL, *_BY_NAME_ONLY)}

if __name__ == "__main__":
    main()
