"""A Llama of current transformers, downloaded from Hugging Face, decoding under IREE."""

import pytest
import torch
from iree.turbine import aot
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, EncoderDecoderCache
from transformers.integrations.executorch import register_dynamic_cache_export_support

import shim

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = AutoModelForCausalLM.from_pretrained(NAME, **options)

    def forward(self, ids, cache):
        output = self.model(ids, past_key_values=cache, use_cache=True)
        return output.logits[:, -1], output.past_key_values


def test_an_unregistered_class_is_refused_with_the_librarys_helper():
    caches = DynamicCache(), EncoderDecoderCache(DynamicCache(), DynamicCache())
    with pytest.raises(shim.StructureError) as raised:
        torch.export.export(torch.nn.Identity(), (caches,))
    assert "executorch.register_dynamic_cache_export_support()" in str(raised.value)
    assert "exporter_dynamo.register_pytree_node(EncoderDecoderCache)" in str(raised.value)


@pytest.mark.filterwarnings("ignore::shim.SizeWarning", "ignore:When strict_export")
def test_decodes_eagers_tokens(tmp_path):
    register_dynamic_cache_export_support()
    step = Step().eval().requires_grad_(False)
    prompt = AutoTokenizer.from_pretrained(NAME)("The capital of France is", return_tensors="pt")

    def prefilled():
        logits, cache = step(prompt.input_ids, DynamicCache())
        return logits.argmax(-1, keepdim=True), cache

    def generate(run):
        (ids, cache), tokens = prefilled(), []
        for _ in range(6):
            logits, cache = run(ids, cache)
            ids = logits.argmax(-1, keepdim=True)
            tokens.append(ids.item())
        return tokens

    aot.externalize_module_parameters(step)
    aot.save_module_parameters(tmp_path / "weights.irpa", step)
    shapes = {"ids": {0: "batch", 1: "seq"}, "cache": {0: "batch", 2: "past"}}
    output = aot.export(step, args=prefilled(), dynamic_shapes=shapes, strict_export=False)
    compiled = shim.compile_iree(output, parameters=tmp_path / "weights.irpa")
    assert generate(compiled.main) == generate(step)
