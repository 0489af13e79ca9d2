"""Save this rank's part of a language model, without weights: export_rank.py MODEL DTYPE."""

import sys

import torch
import transformers
from accelerate import init_empty_weights

import shim  # noqa: F401


class Step(torch.nn.Module):
    """Takes the new tokens and gives the next logits. The cache is its state."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.cache = transformers.StaticCache(model.config, max_cache_len=256)
        heads = model.config.num_key_value_heads // ranks
        width = model.model.layers[0].self_attn.head_dim
        self.cache.early_initialization(1, heads, width, model.dtype, "cpu")
        for number, layer in enumerate(self.cache.layers):
            for name in "keys", "values", "cumulative_length":
                self.register_buffer(f"{name}{number}", getattr(layer, name), persistent=False)

    def forward(self, ids):
        return self.model(ids, past_key_values=self.cache, logits_to_keep=1).logits[:, -1]


torch.distributed.init_process_group("gloo")
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
name, dtype = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(name)
with init_empty_weights():
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
sizes = {"tp_size": ranks, "ep_size": ranks if config.base_model_ep_plan else 1}
plan, _, mesh = model.prepare_distribute_model(transformers.DistributedConfig(**sizes))
model = model.maybe_distribute_model(model, plan, mesh)
model.tie_weights()
program = torch.export.export(Step(model), (torch.ones(1, 4).long(),), dynamic_shapes={1: "tokens"})
torch.export.save(program, f"{rank}.pt2")
