"""Pretrained models, downloaded from Hugging Face."""

import pytest
import torch
from iree.turbine import aot
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

import shim

from ..support import assert_same, bounds, dim


class DecodeStep(torch.nn.Module):
    """distilgpt2 with its KV cache as plain tuples, a (key, value) for each layer."""

    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, ids, cache):
        if getattr(self.model, "_supports_cache_class", False):
            cache = DynamicCache.from_legacy_cache(cache)
        output = self.model(ids, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        return output.logits, cache if isinstance(cache, tuple) else cache.to_legacy_cache()


@pytest.fixture(scope="module")
def step():
    return DecodeStep().eval().requires_grad_(False)


def decoding(step, batch, past):
    """The next token, and the cache that the model itself made of the earlier ones."""
    ids = torch.randint(50257, (batch, past + 1))
    cache = step.model(ids[:, :-1], use_cache=True).past_key_values
    cache = cache if isinstance(cache, tuple) else cache.to_legacy_cache()
    return ids[:, -1:].contiguous(), tuple((k.contiguous(), v.contiguous()) for k, v in cache)


@pytest.mark.parametrize("inferred", [False, True], ids=["written", "inferred"])
def test_distilgpt2_with_a_kv_cache(step, inferred):
    args = decoding(step, batch=2, past=5)
    if inferred:
        shapes = shim.infer_shapes(step, [(args, {}), (decoding(step, batch=3, past=8), {})])
    else:
        shapes = {"ids": {0: "batch"}, "cache": {0: "batch", 2: "past"}}

    program = torch.export.export(step, args, dynamic_shapes=shapes, strict=False)
    assert len(shim.verify(step, program, args, atol=1e-3)) > 4

    compiled = shim.compile_iree(aot.export(step, args=args, dynamic_shapes=shapes))
    for batch, past in [(3, 9), (4, 4)]:
        args = decoding(step, batch, past)
        assert_same(compiled.main(*args), step(*args), rtol=0, atol=1e-3)


def test_distilbert_where_an_unbounded_dim_fails():
    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased").eval()
    ids, mask = torch.randint(30000, (2, 7)), torch.ones(2, 7, dtype=torch.long)
    mask[0, 5:] = 0

    with pytest.raises(Exception, match="Constraints violated"):
        torch.export.export(
            model, (ids, mask), dynamic_shapes={0: dim(), 1: torch.export.Dim("seq")}
        )
    program = torch.export.export(model, (ids, mask), dynamic_shapes={0: "batch", 1: "seq"})
    assert bounds(program, 0, 1).upper in (511, 512)
    assert len(shim.verify(model, program, (ids, mask), atol=1e-4)) > 4
