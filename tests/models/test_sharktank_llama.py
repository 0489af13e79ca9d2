"""Sharktank 3.1.0's llama in a toy configuration: tensor parallel over 2, with a paged cache."""

import pytest
import torch
from iree.turbine import aot
from sharktank import ops
from sharktank.layers.configs import LlamaHParams, LlamaModelConfig
from sharktank.models.llama.llama import PagedLlamaModelV1
from sharktank.models.llama.sharding import shard_theta
from sharktank.models.llama.testing import make_random_llama_theta
from torch.utils._pytree import tree_leaves, tree_map

import shim

from ..support import IREE

DEVICES, BATCH, STRIDE, VOCABULARY = 2, 2, 4, 32


def prefill(model, tokens, pages, cache):
    tokens, pages = (ops.replicate(each, count=DEVICES) for each in (tokens, pages))
    logits = model.prefill(tokens, attention_mask=None, seq_block_ids=pages, cache_state=cache)
    return ops.unshard(logits)


def decode(model, tokens, positions, pages, cache):
    mask = model.decode_attention_mask(model.input_mask(positions + 1, pages.shape[1] * STRIDE))
    tokens, mask, positions, pages = (
        ops.replicate(each, count=DEVICES) for each in (tokens, mask, positions, pages)
    )
    logits = model.decode(
        tokens,
        attention_mask=mask,
        start_positions=positions,
        seq_block_ids=pages,
        cache_state=cache,
    )
    return ops.unshard(logits)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    parameters = LlamaHParams(
        model_arch="llama",
        context_length=8 * STRIDE,
        embedding_length=32,
        block_count=2,
        feed_forward_length=24,
        rope_dimension_count=8,
        rope_freq_base=10_000.0,
        attention_head_count=4,
        attention_head_count_kv=2,
        attn_head_dim=8,
        attention_layer_norm_rms_epsilon=0.01,
        expert_count=0,
        expert_used_count=0,
    )
    config = LlamaModelConfig(
        parameters,
        block_seq_stride=STRIDE,
        activation_dtype=torch.float32,
        attention_dtype=torch.float32,
        tensor_parallelism_size=DEVICES,
    )
    theta = make_random_llama_theta(config, VOCABULARY, dtype=torch.float32)
    return PagedLlamaModelV1(shard_theta(theta, config), config)


def calls(model, blocks, page_count):
    """The arguments of `prefill` and of `decode`."""
    cache = tree_map(torch.rand_like, model.cache.allocate(page_count))
    pages = torch.randperm(page_count)[: BATCH * blocks].view(BATCH, blocks)
    tokens = torch.randint(VOCABULARY, (BATCH, blocks * STRIDE))
    positions = torch.randint(blocks * STRIDE, (BATCH,))
    return {
        prefill: (tokens, pages, cache),
        decode: (tokens[:, :1].clone(), positions, pages, cache),
    }


def exported(model):
    builder, examples = aot.FxProgramsBuilder(model), calls(model, blocks=2, page_count=5)
    shared = {"pages": {1: "blocks"}, "cache": {0: "page_count"}}
    for function, shapes in {prefill: shared | {"tokens": {1: "length"}}, decode: shared}.items():
        builder.export_program(
            function,
            args=examples[function],
            dynamic_shapes=shapes,
            arg_device={"cache": [[0, 1]]},
            strict=False,
        )
    return aot.export(builder)


@pytest.fixture(scope="module")
def compiled(model):
    if IREE < (3, 9):
        pytest.skip("before IREE 3.9, a mask is refused across devices")
    return shim.compile_iree(exported(model))


@pytest.mark.skipif(IREE >= (3, 9), reason="IREE 3.9 and later take a mask across devices")
def test_an_early_iree_is_refused(model):
    with pytest.raises(shim.StructureError, match=r"may get the mask wrong.*Use IREE 3\.9"):
        exported(model)


@pytest.mark.parametrize(
    ("function", "blocks", "page_count"),
    [
        (prefill, 3, 9),
        (decode, 3, 9),
        (decode, 7, 20),
        (prefill, 8, 20),
        (decode, 8, 20),
    ],
)
def test_logits_and_cache_match_eager(model, compiled, function, blocks, page_count):
    ours = calls(model, blocks, page_count)[function]
    theirs, before = tree_map(torch.clone, ours), tree_leaves(ours)[-1].clone()
    actual, expected = getattr(compiled, function.__name__)(*ours), function(model, *theirs)
    torch.testing.assert_close(
        tree_leaves((actual, ours)), tree_leaves((expected, theirs)), rtol=0, atol=1e-4
    )
    assert not torch.equal(tree_leaves(ours)[-1], before)
