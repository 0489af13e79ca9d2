"""A Llama of current transformers, split over two ranks by `parallelize_module` or by its plan."""

import copy

import pytest
import torch
import transformers as tf
from accelerate import init_empty_weights
from iree.turbine import aot
from safetensors.torch import save_model
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao import quantization

import shim
from shim.__main__ import main

from ..parallel.ranks import on_each_rank, on_two_ranks
from ..support import module, reloaded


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
    options = {"distributed_config": tf.DistributedConfig(tp_size=2)}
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


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3Moe"])
@torch.no_grad()
def test_ranks_in_turn_without_weights_get_their_shards_of_a_checkpoint(
    family, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 96, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    build = tf.AutoModelForCausalLM.from_config
    whole = build(getattr(tf, f"{family}Config")(**sizes)).eval()
    save_model(whole, tmp_path / "model.safetensors")

    def one(rank):
        for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        with init_empty_weights():
            model = build(copy.deepcopy(whole.config)).eval()
        plan, _, mesh = model.prepare_distribute_model(tf.DistributedConfig(tp_size=2))
        step = module(lambda self, ids: self.model(ids, use_cache=False).logits)
        step.model = model.maybe_distribute_model(model, plan, mesh)
        step.model.tie_weights()
        return torch.export.export(step, (torch.ones(1, 4).long(),), dynamic_shapes={1: "seq"})

    run = shim.compile_iree(shim.link(on_each_rank(one)), checkpoint=tmp_path).main
    for length in 1, 7:
        ids = torch.randint(96, (1, length))
        torch.testing.assert_close(run(ids), whole(ids).logits)


def test_weights_that_torchao_has_quantized_need_no_step_by_hand(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(3, 64)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    program = torch.export.export(model, (x,))
    torch.export.save(program, tmp_path / "m.pt2")
    for source in aot.export(program), tmp_path / "m.pt2":
        torch.testing.assert_close(
            shim.compile_iree(source).main(x), model(x), rtol=1e-4, atol=1e-4
        )
    files = [str(tmp_path / name) for name in ("m.pt2", "m.vmfb", "m.irpa")]
    assert main(["compile", files[0], "-o", files[1], "--weights", files[2]]) == 0
