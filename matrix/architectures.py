"""What the shim costs on real architectures, in processor time. It needs transformers."""

from __future__ import annotations

import gc
import io
import logging
import resource
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import transformers

import shim

_REPEATS = 5
_STEPS = "export", "run_decompositions", "save", "load"


class _Case(NamedTuple):
    name: str
    config: Any
    inputs: dict[str, torch.Tensor]
    shapes: dict[str, dict[int, object]]


class _Counter(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def _cases() -> Iterator[_Case]:
    batch = {0: torch.export.Dim.DYNAMIC}
    both = batch | {1: torch.export.Dim.DYNAMIC}
    ids = torch.randint(3, 99, (2, 16))
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    smol = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 8, **heads}
    mini = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    yield _Case("Llama", transformers.LlamaConfig(**smol), text, dict.fromkeys(text, both))
    yield _Case("BERT", transformers.BertConfig(**mini), text, dict.fromkeys(text, both))
    yield _Case(
        "Whisper",
        transformers.WhisperConfig(encoder_layers=2, decoder_layers=2),
        {"input_features": torch.randn(2, 80, 3000), "decoder_input_ids": ids},
        {"input_features": batch, "decoder_input_ids": both},
    )


def _processor_time() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in usages)


def _measure(case: _Case, model: torch.nn.Module, trials: _Counter) -> list[tuple[float, int]]:
    """Return the time of each step, and the number of its trials."""
    figures = []

    def timed(action: Callable[[], Any]) -> Any:
        gc.collect()  # or else a full collection falls on whichever step comes first
        trials.count = 0
        start = _processor_time()
        result = action()
        figures.append((_processor_time() - start, trials.count))
        return result

    program = timed(lambda: torch.export.export(model, (), case.inputs, dynamic_shapes=case.shapes))
    timed(program.run_decompositions)
    file = io.BytesIO()
    timed(lambda: torch.export.save(program, file))
    file.seek(0)
    timed(lambda: torch.export.load(file))
    return figures


def main() -> None:
    trials = _Counter()
    log = logging.getLogger("shim.trials")
    log.setLevel(logging.DEBUG)
    log.addHandler(trials)
    log.propagate = False
    sides: list[Callable[[], AbstractContextManager[None]]] = [nullcontext, shim.disabled]
    for case in _cases():
        case.config.use_cache = False
        model = transformers.AutoModel.from_config(case.config).eval()
        runs: list[list[list[tuple[float, int]]]] = [[], []]
        for _ in range(_REPEATS):
            for side, its_runs in zip(sides, runs, strict=True):
                with side():
                    its_runs.append(_measure(case, model, trials))
        ours, stock = ([min(each) for each in zip(*x, strict=True)] for x in runs)
        for step, (seconds, count), (stocks, _) in zip(_STEPS, ours, stock, strict=True):
            what = f"{case.name}: {step}"
            print(
                f"{what:<30}{seconds / stocks:>6.2f}x of {stocks:.2f} s{count:>4} trials",
                flush=True,
            )


if __name__ == "__main__":
    main()
