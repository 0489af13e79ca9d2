"""The time and memory of each step from Llama 3 70B's shape to a binary for eight GPUs.

`python -m matrix.scale LAYERS FOLDER`. It needs transformers, and 4 GB of disk plus 1.7 GB for each
layer. The checkpoint is a sparse file of zeros.
"""

from __future__ import annotations

import json
import math
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

_RANKS = 8
_SHAPE = {
    **{"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "dtype": "bfloat16"},
}
# The example's script, with one process playing each rank in turn.
_EXPORT = """
import runpy, sys, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
import os, shim
start, script, ranks = dist.init_process_group, sys.argv[1], int(sys.argv[2])
sys.argv[1:] = [".", "bfloat16"]
for rank in range(ranks):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    place = {"rank": rank, "world_size": ranks}
    dist.init_process_group = lambda _: start("fake", store=FakeStore(), **place)
    runpy.run_path(script)
    dist.destroy_process_group()
"""


def main(layers: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_checkpoint(layers, folder)
    script = Path(__file__).parents[1] / "examples" / "export_rank.py"
    files = [f"{rank}.pt2" for rank in range(_RANKS)]
    compiling = "compile all.pt2 -o m.vmfb --weights m.irpa --checkpoint . --target hip:gfx942"
    compiling += " --no-check"
    steps = {
        "exporting all ranks in turn": ["-c", _EXPORT, str(script), str(_RANKS)],
        "link": ["-m", "shim", "link", *files, "-o", "all.pt2"],
        "compile": ["-m", "shim", *compiling.split()],
    }
    for name, arguments in steps.items():
        start = time.monotonic()
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{name} has failed")
        processor = usage.ru_utime + usage.ru_stime
        figures = f"{time.monotonic() - start:.0f} s ({processor:.0f} s of processor time)"
        print(f"{layers} layers, {name}: {figures}, {usage.ru_maxrss / 2**20:.1f} GB", flush=True)


def _write_checkpoint(layers: int, folder: Path) -> None:
    import torch
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=layers, **_SHAPE)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    header = {}
    end = 0
    for name, tensor in tensors.items():
        start = end
        end += 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
