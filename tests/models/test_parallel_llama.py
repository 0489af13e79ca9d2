"""A Llama of current transformers, split over two ranks by `parallelize_module` or by its plan."""

import copy

import pytest
import torch
import transformers as tf
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shim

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


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, cache=None):
        result = self.model(ids, past_key_values=tf.DynamicCache(cache), use_cache=True)
        return result.logits[:, -1], [(x.keys, x.values) for x in result.past_key_values.layers]


@torch.no_grad()
def saves_prefill_and_decode(mesh, folder):
    options = {"tp_plan": "auto", "experts_implementation": "batched_mm"}  # which IREE can take
    step = Step(tf.AutoModelForCausalLM.from_pretrained(folder, **options))
    ids = torch.arange(5)[None]
    examples = {"prefill": (ids,), "decode": (ids[:, :1], step(ids)[1])}
    shapes = {"prefill": {0: "batch", 1: "seq"}, "decode": ({0: "batch"}, {0: "batch", 2: "past"})}
    for name, example in examples.items():
        program = torch.export.export(step, example, dynamic_shapes=shapes[name])
        torch.export.save(program, folder / f"{name}{mesh.get_rank()}.pt2")


def generate(prefill, decode, ids):
    logits, cache = prefill(ids)
    for _ in range(6):
        ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], 1)
        logits, cache = decode(ids[:, -1:], cache)
    return ids, logits


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3Moe"])
@torch.no_grad()
def test_linked_prefill_and_decode_are_one_module_and_generate_as_eager(family, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    if family == "Qwen3Moe":
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = getattr(tf, f"{family}Config")(num_hidden_layers=2, **sizes, **heads)
    whole = tf.AutoModelForCausalLM.from_config(config).eval()
    whole.save_pretrained(tmp_path)
    on_two_ranks(saves_prefill_and_decode, tmp_path)

    def linked(name, placements):
        files = tmp_path.glob(f"{name}?.pt2")
        return shim.link(files, placements=placements, output_placements=(None, Shard(1)))

    programs = {"prefill": linked("prefill", None), "decode": linked("decode", {"cache": Shard(1)})}
    both, ids = shim.compile_iree(programs), torch.randint(96, (3, 7))
    expected = generate(Step(whole), Step(whole), ids)
    torch.testing.assert_close(generate(both.prefill, both.decode, ids), expected)
