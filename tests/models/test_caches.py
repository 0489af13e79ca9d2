"""Transformers' `DynamicCache`, as it registers it. Its exporters register it in another way."""

import pytest
import torch
import transformers as tf
from torch.export import export
from transformers.integrations.executorch import register_dynamic_cache_export_support

import shim

from ..support import assert_same, module, reloaded
from .test_libraries import DECODER


def decoder(model, returns):
    """A module that is given a cache, and the cache after some tokens."""
    register_dynamic_cache_export_support()

    def forward(self, ids, cache):
        return self.model(ids, past_key_values=cache).logits, returns(cache)

    def cache_after(count):
        return model(torch.arange(count)[None], use_cache=True).past_key_values

    wrapper = module(forward)
    wrapper.model = model.eval().requires_grad_(False)
    return wrapper, cache_after


def keys_and_values(cache):
    return [(each.keys, each.values) for each in cache.layers]


@pytest.mark.parametrize(
    "returns", [keys_and_values, lambda cache: cache], ids=["tensors", "cache"]
)
def test_a_decoder_fills_the_cache_that_it_is_given(returns):
    model, cache_after = decoder(tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), returns)
    ids, shapes = torch.tensor([[5]]), {"cache": {2: "past"}}
    run = reloaded(export(model, (ids, cache_after(3)), dynamic_shapes=shapes)).module()
    ours, theirs = cache_after(4), cache_after(4)
    for _ in range(3):
        assert_same(run(ids, ours)[0], model(ids, theirs)[0])
    assert_same(keys_and_values(ours), keys_and_values(theirs))


def test_a_sliding_window_that_has_dropped_tokens_is_refused_by_its_field():
    config = tf.MistralConfig(**DECODER, sliding_window=6)
    model, cache_after = decoder(tf.MistralForCausalLM(config), keys_and_values)
    ids = torch.tensor([[5]])
    with pytest.raises(shim.StructureError, match=r"cache.layers\[0\].cumulative_length: is 9"):
        export(model, (ids, cache_after(9)))
    run = export(model, (ids, cache_after(5))).module()
    assert_same(run(ids, cache_after(5))[0], model(ids, cache_after(5))[0])
    with pytest.raises(shim.StructureError, match="cumulative_length: is 9"):
        run(ids, cache_after(9))
