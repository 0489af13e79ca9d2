"""How quick compiled code is, as its processor time to eager's on one thread.

`python -m matrix.speed [decoder] [checks] [models] [tokens] [experts] [quantized]`. It needs
transformers, torchvision, torchao and ONNX Runtime, and downloads three models.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

import shim
from shim.__main__ import main as command
from shim._iree.run.entry import as_array
from shim._iree.run.machine import Invocation, Machine, Setup

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LENGTH = 128
_RANKS = 3

Calls = Mapping[str, tuple[Any, ...]]  # the arguments for each entry point
Runs = Mapping[str, Callable[[], object]]  # a call of each entry point


class _Step(torch.nn.Module):
    """Takes tokens, their mask and the cache so far. Gives the last logits and the new cache."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any = None) -> Any:
        past = transformers.DynamicCache(cache)
        result = self.model(ids, attention_mask=mask, past_key_values=past, logits_to_keep=1)
        return result.logits[:, -1], [(x.keys, x.values) for x in result.past_key_values.layers]


class _First(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: torch.Tensor) -> Any:
        return self.model(*args)[0]


def decoder() -> None:
    """Three layers of SmolLM2's widths: prefill of 128 tokens, and decode of one after them."""
    step = _small_decoder()
    calls = _calls_of(step)
    programs = _programs_of(step, calls)
    linked = _linked(step)
    sides = {
        "ONNX Runtime": _under_onnx_runtime(programs, calls),
        "AOTInductor": _under_inductor(programs, calls),
        "one device, for this CPU": _from_python(programs, calls),
        "linked from three ranks, for this CPU": _from_python(linked, calls),
        "the default binary": _shipped(programs, calls),
        "the default binary, linked": _shipped(linked, calls, _RANKS),
    }
    _print_ratios({name: functools.partial(step, *args) for name, args in calls.items()}, sides)


def checks() -> None:
    """Time the decoder's default binary, against one without the checks of sizes and indices."""
    step = _small_decoder()
    calls = _calls_of(step)
    programs = _programs_of(step, calls)
    with _built(programs, "--flag=--iree-opt-strip-assertions") as setup:
        unchecked = _runs_on(Machine(setup), calls)
    sides = {"with the checks": _shipped(programs, calls)}
    _print_ratios(unchecked, sides)


def models() -> None:
    """Time the default binaries of three published architectures, with a dynamic batch."""
    import torchvision

    load = transformers.AutoModel.from_pretrained
    ids = torch.randint(999, (8, 43))
    cases: dict[str, tuple[torch.nn.Module, tuple[Any, ...], dict[int, str]]] = {
        "whisper-tiny's encoder": (
            _First(load("openai/whisper-tiny").encoder),
            (torch.randn(1, 80, 3000),),
            {},
        ),
        "all-MiniLM-L6-v2": (
            _First(load("sentence-transformers/all-MiniLM-L6-v2")),
            (ids, torch.ones_like(ids)),
            {0: "batch", 1: "seq"},
        ),
        "ResNet-18": (torchvision.models.resnet18(), (torch.randn(2, 3, 224, 224),), {}),
        "ResNet-18, dynamic batch": (
            torchvision.models.resnet18(),
            (torch.randn(2, 3, 224, 224),),
            {0: "batch"},
        ),
    }
    for name, (model, args, spec) in cases.items():
        programs = {"main": torch.export.export(model.eval(), args, dynamic_shapes=spec or None)}
        calls = {"main": args}
        sides = {
            f"{name}: ONNX Runtime": _under_onnx_runtime(programs, calls),
            f"{name}: the default binary": _shipped(programs, calls),
        }
        _print_ratios({"main": functools.partial(model, *args)}, sides)


def tokens() -> None:
    """Tokens per second of SmolLM2's decode after 128, by the clock, on one thread and on two."""
    for dtype in torch.float32, torch.bfloat16:
        step = _Step(transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype))
        calls = {"decode": _calls_of(step)["decode"]}
        with _built(_programs_of(step, calls), "--target", "host") as setup:
            for threads in 1, 2:
                torch.set_num_threads(threads)
                ours = _runs_on(Machine(setup._replace(threads=threads)), calls)["decode"]
                eager = functools.partial(step, *calls["decode"])
                times = _best([ours, eager], time.perf_counter)
                rates = f"{1 / times[0]:.0f} tokens/s, eager {1 / times[1]:.0f}"
                print(f"SmolLM2 in {dtype}, threads: {threads}: {rates}", flush=True)
        torch.set_num_threads(1)


def experts() -> None:
    """Time a block of 16 experts of Mixtral's at default settings, against eager's loop."""
    from transformers.models.mixtral.modeling_mixtral import MixtralModel

    widths = {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": 16}
    config = transformers.MixtralConfig(num_hidden_layers=1, vocab_size=9, **widths)
    model: Any = MixtralModel(config).eval()
    block = model.layers[0].mlp
    many, one = torch.randn(1, 200, 512), torch.randn(1, 1, 512)
    dynamic = torch.export.export(block, (many,), dynamic_shapes={1: "tokens"})
    calls = {"many": (many,), "one": (one,)}
    ours = _shipped(dict.fromkeys(calls, dynamic), calls)
    model.set_experts_implementation("eager")
    loop = {name: functools.partial(block, *args) for name, args in calls.items()}
    _print_ratios(loop, {"16 experts, at 200 tokens and at 1": ours})


def quantized() -> None:
    """Time the decoder with torchao's weights, against the same decoder compiled in float32."""
    from torchao import quantization

    step = _small_decoder()
    calls = _calls_of(step)
    floats = _shipped(_programs_of(step, calls), calls)
    configs = {
        "int8": quantization.Int8WeightOnlyConfig(),
        "int4": quantization.IntxWeightOnlyConfig(vars(torch)["int4"], quantization.PerGroup(32)),
    }
    for name, config in configs.items():
        small = copy.deepcopy(step)
        quantization.quantize_(small, config)
        _print_ratios(floats, {name: _shipped(_programs_of(small, calls), calls)})


def _small_decoder() -> _Step:
    config = transformers.AutoConfig.from_pretrained(SMOLLM2, num_hidden_layers=3, vocab_size=999)
    return _Step(transformers.LlamaForCausalLM(config).eval())


def _calls_of(step: _Step) -> Calls:
    ids = torch.randint(999, (1, _LENGTH), generator=torch.Generator().manual_seed(0))
    mask = torch.ones(1, _LENGTH + 1, dtype=torch.int64)
    prefill = ids, mask[:, 1:].clone()
    return {"prefill": prefill, "decode": (ids[:, :1].clone(), mask, step(*prefill)[1])}


def _programs_of(step: _Step, calls: Calls) -> dict[str, ExportedProgram]:
    specs = {"prefill": {1: "seq"}, "decode": (None, {1: "total"}, {2: "past"})}
    return {
        x: torch.export.export(step, args, dynamic_shapes=specs[x]) for x, args in calls.items()
    }


def _linked(step: _Step) -> dict[str, ExportedProgram]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
    plan: dict[str, parallel.ParallelStyle] = {}
    plan |= {f"*.{name}": parallel.ColwiseParallel() for name in columns.split()}
    plan |= {f"*.{x}": parallel.RowwiseParallel() for x in ("self_attn.o_proj", "mlp.down_proj")}
    ranks = []
    for rank in range(_RANKS):
        dist.init_process_group("fake", rank=rank, world_size=_RANKS, store=FakeStore())
        split: Any = copy.deepcopy(step)
        mesh = init_device_mesh("cpu", (_RANKS,))
        parallel.parallelize_module(split.model.model.layers, mesh, plan, src_data_rank=None)
        ranks.append(_programs_of(split, _calls_of(split)))
        dist.destroy_process_group()
    placements = {"prefill": None, "decode": {"cache": Shard(1)}}
    return {
        name: shim.link(
            [x[name] for x in ranks], placements=each, output_placements=(None, Shard(1))
        )
        for name, each in placements.items()
    }


def _from_python(programs: Mapping[str, ExportedProgram], calls: Calls) -> Runs:
    compiled = shim.compile_iree(programs)
    return {name: functools.partial(getattr(compiled, name), *calls[name]) for name in calls}


def _shipped(programs: Mapping[str, ExportedProgram], calls: Calls, devices: int = 1) -> Runs:
    with _built(programs) as setup:
        return _runs_on(Machine(setup._replace(devices=devices)), calls)


@contextlib.contextmanager
def _built(programs: Mapping[str, ExportedProgram], *options: str) -> Iterator[Setup]:
    """Build these programs and their archive, as `python -m shim compile` does."""
    with tempfile.TemporaryDirectory() as folder:
        for name, program in programs.items():
            torch.export.save(program, f"{folder}/{name}.pt2")
        files = [f"{name}={folder}/{name}.pt2" for name in programs]
        outputs = ["-o", f"{folder}/m.vmfb", "--weights", f"{folder}/m.irpa"]
        with contextlib.redirect_stdout(io.StringIO()):
            if command(["compile", *files, *outputs, *options]):
                sys.exit(1)
        yield Setup(Path(folder, "m.vmfb").read_bytes(), 1, 1, {"model": [f"{folder}/m.irpa"]})


def _runs_on(machine: Machine, calls: Calls) -> Runs:
    inputs = {name: list(map(as_array, pytree.tree_leaves(args))) for name, args in calls.items()}
    return {name: functools.partial(machine.run, Invocation(name, inputs[name])) for name in calls}


def _under_onnx_runtime(programs: Mapping[str, ExportedProgram], calls: Calls) -> Runs:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runs = {}
    for name, program in programs.items():
        converted: Any = torch.onnx.export(program, verbose=False)
        session = onnxruntime.InferenceSession(converted.model_proto.SerializeToString(), options)
        arrays = [each.numpy() for each in pytree.tree_leaves(calls[name])]
        feed = {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)}
        runs[name] = functools.partial(session.run, None, feed)
    return runs


def _under_inductor(programs: Mapping[str, ExportedProgram], calls: Calls) -> Runs:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    loaded = {name: aoti_load_package(aoti_compile_and_package(x)) for name, x in programs.items()}
    return {name: functools.partial(loaded[name], *calls[name]) for name in calls}


def _print_ratios(eager: Runs, sides: Mapping[str, Runs]) -> None:
    ratios: dict[str, list[str]] = {side: [] for side in sides}
    for name, run in eager.items():
        own, *times = _best([run, *(each[name] for each in sides.values())], time.process_time)
        for side, seconds in zip(sides, times, strict=True):
            ratios[side].append(f"{name} {seconds / own:.2f}")
    for side, figures in ratios.items():
        print(f"{side:<48}{'   '.join(figures)}", flush=True)


def _best(runs: list[Callable[[], object]], clock: Callable[[], float]) -> list[float]:
    """Return the least time of each. They take turns, so that a busy spell hits all of them."""
    best = [float("inf")] * len(runs)
    for _ in range(8):
        for number, run in enumerate(runs):
            for _ in range(3):
                start = clock()
                run()
                best[number] = min(best[number], clock() - start)
    return best


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print(f"torch {torch.__version__}, eager with {torch.backends.cpu.get_cpu_capability()}")
    measures = {
        each.__name__: each for each in (decoder, checks, models, tokens, experts, quantized)
    }
    for chosen in sys.argv[1:] or measures:
        measures[chosen]()
