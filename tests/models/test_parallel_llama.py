"""A Llama of current transformers, split over two ranks by `parallelize_module`."""

import copy

import torch
import transformers as tf
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ..parallel.ranks import on_two_ranks
from ..support import reloaded


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 99}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        self.llama = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=2, **sizes, **heads))

    def forward(self, ids):
        return self.llama(ids).logits


def equals_the_whole_model(mesh, folder):
    whole = Logits().eval()
    split = copy.deepcopy(whole)
    columns = [
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    ]
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {
        f"model.layers.*.{x}": RowwiseParallel() for x in ("self_attn.o_proj", "mlp.down_proj")
    }
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(split.llama, mesh, plan)

    example, shapes = (torch.randint(99, (2, 6)),), {0: "batch", 1: "seq"}
    program = reloaded(torch.export.export(split, example, dynamic_shapes=shapes))
    assert program.state_dict["llama.model.layers.0.mlp.up_proj.weight"].shape == (24, 32)
    for shape in [(2, 6), (3, 11), (5, 4)]:
        ids = torch.randint(99, shape)
        torch.testing.assert_close(program.module()(ids), whole(ids))
    torch.testing.assert_close(split(ids), whole(ids))


def test_logits_equal_the_whole_models_at_other_lengths():
    on_two_ranks(equals_the_whole_model)
