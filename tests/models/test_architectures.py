"""Tiny models of current transformers, at their default settings, under IREE."""

import pytest
import torch
import transformers as tf
from iree.turbine import aot

import shim

pytestmark = pytest.mark.filterwarnings("error::shim.CompileWarning", "ignore:When strict_export")

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 48}
DECODER = SMALL | {"vocab_size": 99, "num_key_value_heads": 2}
TEXT = {0: "batch", 1: "seq"}


def text(batch, length):
    """The first row is padded on the left."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :2] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def translation(batch, length):
    return text(batch, length) | {"decoder_input_ids": torch.randint(3, 99, (batch, length + 2))}


def image(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def speech(batch, length):
    ids = torch.randint(3, 99, (batch, length))
    return {"input_features": torch.randn(batch, 8, 60), "decoder_input_ids": ids}


def sound(batch, length):
    return {"input_values": torch.randn(batch, 80 * length)}


def whisper():
    layers = {
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
    }
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes = {"d_model": 32, "vocab_size": 99, "num_mel_bins": 8, "max_source_positions": 30}
    return tf.WhisperConfig(**layers, **heads, **tokens, **sizes)


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    return tf.Wav2Vec2Config(**SMALL, **convolutions, num_conv_pos_embeddings=16)


MODELS = {
    "bert": (lambda: tf.BertConfig(**SMALL, vocab_size=99), text, TEXT),
    "vit": (lambda: tf.ViTConfig(**SMALL, image_size=32, patch_size=8), image, {0: "batch"}),
    "qwen2": (lambda: tf.Qwen2Config(**DECODER), text, TEXT),
    "gemma2": (lambda: tf.Gemma2Config(**DECODER, head_dim=8), text, TEXT),
    "t5": (
        lambda: tf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4),
        translation,
        {"input_ids": TEXT, "attention_mask": TEXT, "decoder_input_ids": {0: "batch", 1: "out"}},
    ),
    "whisper": (whisper, speech, {"input_features": {0: "batch"}, "decoder_input_ids": TEXT}),
    "wav2vec2": (wav2vec2, sound, TEXT),
    "resnet": (
        lambda: tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        image,
        {0: "batch"},
    ),
}


class Hidden(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = tf.AutoModel.from_config(config)

    def forward(self, inputs):
        return self.model(**inputs).last_hidden_state


@pytest.mark.parametrize("name", MODELS)
def test_equals_eager_at_other_sizes(name):
    config, inputs, shapes = MODELS[name]
    model = Hidden(config()).eval()
    options = {"dynamic_shapes": (shapes,), "strict_export": False}
    compiled = shim.compile_iree(aot.export(model, args=(inputs(2, 6),), **options))
    for sizes in [(3, 9), (5, 4)]:
        other = inputs(*sizes)
        torch.testing.assert_close(compiled.main(other), model(other), rtol=1e-4, atol=1e-4)
