"""Shard SmolLM2 over three ranks, link their programs, and generate under IREE on three devices.

pip install transformers accelerate
torchrun --nproc-per-node 3 examples/linked_llm.py
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import shim

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 12


class Step(torch.nn.Module):
    """Takes new tokens and the keys and values so far. Gives the last logits and the new cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, cache):
        result = self.model(ids, past_key_values=DynamicCache(cache), use_cache=True)
        layers = result.past_key_values.layers
        return result.logits[:, -1], [(layer.keys, layer.values) for layer in layers]


def generate(step, prompt, cache):
    """Greedily, from a cache that holds all of the prompt's tokens before the given ones."""
    tokens = []
    for _ in range(NEW_TOKENS):
        logits, cache = step(prompt, cache)
        prompt = logits.argmax(-1, keepdim=True)
        tokens.append(prompt.item())
    return tokens


folder = Path(sys.argv[1] if sys.argv[1:] else "ranks")
folder.mkdir(exist_ok=True)
tokenizer = AutoTokenizer.from_pretrained(NAME)
ids = tokenizer("The three primary colours are red,", return_tensors="pt").input_ids
torch.set_grad_enabled(False)

# Each rank exports its own shards.
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
step = Step(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, tp_plan="auto"))
_, cache = step(ids[:, :2], None)
shapes = {"ids": {1: "seq"}, "cache": {2: "past"}}
program = torch.export.export(step, (ids[:, 2:], cache), dynamic_shapes=shapes)
torch.export.save(program, folder / f"{rank}.pt2")
dist.barrier()
dist.destroy_process_group()

# One process links the files. The cache is sharded by heads, which are its axis 1.
if rank == 0:
    files = [folder / f"{each}.pt2" for each in range(ranks)]
    linked = shim.link(files, placements={"cache": Shard(1)}, output_placements=(None, Shard(1)))
    compiled = shim.compile_iree(linked)

    whole = Step(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    _, cache = whole(ids[:, :2], None)
    ours, eagers = (generate(each, ids[:, 2:], cache) for each in (compiled.main, whole))
    print(f"IREE, on {ranks} devices: {tokenizer.decode(ours)!r}")
    print(f"eager, whole:       {tokenizer.decode(eagers)!r}")
    sys.exit(ours != eagers)
