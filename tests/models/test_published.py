"""Published models of current transformers, at their default settings, decoding under IREE."""

import pytest
import torch
import transformers as tf
from iree.turbine import aot
from transformers.exporters.exporter_dynamo import register_pytree_node
from transformers.integrations.executorch import register_dynamic_cache_export_support

import shim

pytestmark = pytest.mark.filterwarnings("error::shim.CompileWarning", "ignore:When strict_export")
SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"


def compiled_with_an_archive(model, exported, folder):
    aot.externalize_module_parameters(model)
    aot.save_module_parameters(folder / "weights.irpa", model)
    return shim.compile_iree(exported(), parameters=folder / "weights.irpa")


def test_an_unregistered_class_is_refused_with_the_librarys_helper():
    caches = tf.DynamicCache(), tf.EncoderDecoderCache(tf.DynamicCache(), tf.DynamicCache())
    with pytest.raises(shim.StructureError) as raised:
        torch.export.export(torch.nn.Identity(), (caches,))
    assert "executorch.register_dynamic_cache_export_support()" in str(raised.value)
    assert "exporter_dynamo.register_pytree_node(EncoderDecoderCache)" in str(raised.value)


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    def forward(self, ids, mask, positions, cache):
        output = self.model(ids, mask, positions, past_key_values=cache)
        return output.logits[:, -1], output.past_key_values


@pytest.fixture(scope="module")
def step():
    return Step().eval().requires_grad_(False)


def decoded(step, run, cache):
    """Prefills a left-padded batch of two in eager. Returns the tokens and the last call."""
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    ids, mask, tokens = batch.input_ids, batch.attention_mask, []
    for _ in range(6):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        logits, cache = (run if tokens else step)(ids, mask, positions, cache)
        ids, mask = logits.argmax(-1, keepdim=True), torch.nn.functional.pad(mask, (0, 1), value=1)
        tokens.append(ids.flatten().tolist())
    return tokens


def example(cache, past):
    ids = torch.randint(9, 99, (2, past + 3))
    mask, positions = torch.ones_like(ids), torch.arange(past + 3).repeat(2, 1)
    return ids[:, past:].clone(), mask, positions[:, past:].clone(), cache


def test_smollm2_with_a_dynamic_cache(step, tmp_path):
    register_dynamic_cache_export_support()
    _, cache = step(*example(tf.DynamicCache(), 0))
    new = {0: "batch", 1: "seq"}
    shapes = new, {0: "batch", 1: "total"}, new, {0: "batch", 2: "past"}
    options = {"args": example(cache, 3), "dynamic_shapes": shapes, "strict_export": False}
    run = compiled_with_an_archive(step, lambda: aot.export(step, **options), tmp_path).main
    assert decoded(step, run, tf.DynamicCache()) == decoded(step, step, tf.DynamicCache())


def test_smollm2_with_a_static_cache(step, tmp_path):
    def empty():
        config = step.model.config
        cache = tf.StaticCache(config, max_cache_len=32)
        cache.early_initialization(2, config.num_key_value_heads, 64, torch.float32, "cpu")
        return cache

    register_pytree_node(tf.StaticCache)
    shapes = {"ids": {1: "seq"}, "mask": {1: "total"}, "positions": {1: "seq"}}
    options = {"args": example(empty(), 2), "dynamic_shapes": shapes, "strict_export": False}
    run = compiled_with_an_archive(step, lambda: aot.export(step, **options), tmp_path).main
    assert decoded(step, run, empty()) == decoded(step, step, empty())


def encode(model, ids):
    return model.encoder(ids).last_hidden_state


def decode(model, ids, encoded, cache):
    output = model(encoder_outputs=(encoded,), decoder_input_ids=ids, past_key_values=cache)
    return output.logits[:, -1], output.past_key_values


def test_t5_translates(tmp_path):
    register_dynamic_cache_export_support()
    register_pytree_node(tf.EncoderDecoderCache)
    model = tf.AutoModelForSeq2SeqLM.from_pretrained(T5).eval().requires_grad_(False)
    tokenizer = tf.AutoTokenizer.from_pretrained(T5)

    def example(batch, source, past):
        ids = torch.randint(9, 99, (batch, source))
        encoded = encode(model, ids)
        _, cache = decode(model, ids[:, :past], encoded, None)
        return ids[:, :1].clone(), encoded, cache

    def exported():
        builder, ids = aot.FxProgramsBuilder(model), torch.randint(9, 99, (2, 7))
        options = {"dynamic_shapes": {0: "batch", 1: "source"}, "strict": False}
        builder.export_program(encode, args=(ids,), **options)
        cache = [{0: "batch", 2: "past"}] * 12 + [{0: "batch", 2: "source"}] * 12
        shapes = {"ids": {0: "batch"}, "encoded": {0: "batch", 1: "source"}, "cache": cache}
        builder.export_program(decode, args=example(2, 7, 3), dynamic_shapes=shapes, strict=False)
        return aot.export(builder)

    compiled = compiled_with_an_archive(model, exported, tmp_path)
    sentence = "translate English to German: The house is wonderful."
    ids = tokenizer(sentence, return_tensors="pt").input_ids
    encoded, tokens = compiled.encode(ids), [model.config.decoder_start_token_id]
    logits, cache = decode(model, torch.tensor([tokens]), encoded, None)  # fills the cache
    while tokens[-1] != model.config.eos_token_id and len(tokens) < 20:
        tokens.append(logits.argmax().item())
        logits, cache = compiled.decode(torch.tensor([tokens[-1:]]), encoded, cache)
    assert tokens == model.generate(ids, max_new_tokens=19)[0].tolist()
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "Das Haus ist wunderbar."
