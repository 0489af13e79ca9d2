"""What other libraries do on stock torch, at their defaults, they do with the shim."""

import copy
import warnings

import diffusers
import pytest
import timm
import torch
import transformers as tf
from torch import nn
from torch.distributed import pipelining
from torch.export import Dim, export
from torch.utils import _pytree as pytree
from transformers import exporters

import shim

from ..support import assert_same, reloaded, t

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"intermediate_size": 48, "vocab_size": 99}
DECODER = SMALL | {"num_key_value_heads": 2}
BATCH = {0: Dim.DYNAMIC}


def assert_as_on_stock(action):
    """The action gives the same tensors, and the shim adds no warning of its own."""

    def outcome():
        torch._dynamo.reset()
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return pytree.tree_leaves(action()), caught

    with shim.disabled():
        expected, _ = outcome()
    actual, caught = outcome()
    assert expected
    assert_same(actual, expected)
    assert not [each for each in caught if "shim" in each.category.__module__]


def text(batch=2, length=6):
    ids = torch.randint(3, 99, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 99, (2, 4))}


TRANSFORMERS = {
    "bert": (lambda: tf.BertModel(tf.BertConfig(**SMALL)), text),
    "llama": (lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)), text),
    "mistral": (lambda: tf.MistralForCausalLM(tf.MistralConfig(**DECODER)), text),
    "gpt2": (lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=32, n_layer=2, n_head=4)), text),
    "t5": (
        lambda: tf.T5Model(tf.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)),
        translation,
    ),
    "vit": (
        lambda: tf.ViTModel(tf.ViTConfig(**SMALL, image_size=32, patch_size=8)),
        lambda: {"pixel_values": t(2, 3, 32, 32)},
    ),
}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("kind", ["Dynamo", "Onnx"])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_exporters_of_transformers(name, kind, is_dynamic):
    def action():
        build, make_inputs = TRANSFORMERS[name]
        model, inputs = build().eval(), make_inputs()
        config = getattr(exporters, f"{kind}Config")(dynamic=is_dynamic)
        exported = getattr(exporters, f"{kind}Exporter")().export(model, inputs, config)
        result = exported(**inputs)
        return [each for each in pytree.tree_leaves(result) if torch.is_tensor(each)]

    assert_as_on_stock(action)


def unet():
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
    blocks |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
    sizes = {"block_out_channels": (32, 32), "layers_per_block": 1, "cross_attention_dim": 16}
    return diffusers.UNet2DConditionModel(**blocks, **sizes).eval()


def denoising(batch):
    feed = {"sample": t(batch, 4, 8, 8), "timestep": torch.ones(batch)}
    return feed | {"encoder_hidden_states": t(batch, 5, 16)}


def with_residuals(batch):
    """The UNet pops these, which come from an adapter."""
    residuals = [t(batch, 32, 8, 8), t(batch, 32, 4, 4)]
    return denoising(batch) | {"down_intrablock_additional_residuals": residuals}


def hooked_unet():
    """Its `forward` is a partial."""
    model = unet()
    registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model)
    registry.register_hook(diffusers.hooks.ModelHook(), "idle")
    return model


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8}
    return diffusers.DiTTransformer2DModel(**sizes).eval()


def labelled(batch):
    feed = {"hidden_states": t(batch, 4, 8, 8), "timestep": torch.ones(batch)}
    return feed | {"class_labels": torch.ones(batch, dtype=torch.long)}


@pytest.mark.parametrize(
    ("build", "make_inputs"),
    [
        (unet, denoising),
        (unet, with_residuals),
        (dit, labelled),
        (lambda: diffusers.AutoencoderKL().eval(), lambda batch: {"sample": t(batch, 3, 8, 8)}),
    ],
    ids=["unet", "residuals", "dit", "vae"],
)
def test_the_models_of_diffusers(build, make_inputs, strict):
    def action():
        example = make_inputs(2)
        shapes = pytree.tree_map(lambda _: BATCH, example)
        program = export(build(), (), example, dynamic_shapes=shapes, strict=strict)
        return program.module()(**make_inputs(3))

    assert_as_on_stock(action)


def test_a_unet_pops_its_residuals_and_takes_a_hook():
    model, inputs = hooked_unet(), with_residuals(2)
    run = export(model, (), copy.deepcopy(inputs)).module()
    assert_same(run(**copy.deepcopy(inputs)).sample, model(**copy.deepcopy(inputs)).sample)
    run(**inputs)
    assert inputs["down_intrablock_additional_residuals"] == []


@pytest.mark.parametrize(
    "name", ["resnet10t", "test_vit", "test_convnext", "test_efficientnet", "mobilevit_xxs"]
)
def test_the_models_of_timm(name, strict):
    def action():
        model = timm.create_model(name).eval()
        size = model.default_cfg["input_size"]
        program = export(model, (t(2, *size),), dynamic_shapes=(BATCH,), strict=strict)
        return reloaded(program).module()(t(3, *size))

    assert_as_on_stock(action)


@pytest.mark.parametrize("is_trained", [False, True], ids=["ptq", "qat"])
def test_pt2e_of_torchao(is_trained):
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    def action():
        model = timm.create_model("resnet10t", zero_init_last=False).train(is_trained)
        x = t(2, 3, 32, 32)
        config = x86.get_default_x86_inductor_quantization_config(is_qat=is_trained)
        prepare = quantize_pt2e.prepare_qat_pt2e if is_trained else quantize_pt2e.prepare_pt2e
        run = export(model, (x,), dynamic_shapes=(BATCH,)).module()
        prepared = prepare(run, x86.X86InductorQuantizer().set_global(config))
        prepared(t(3, 3, 32, 32))
        converted = move_exported_model_to_eval(quantize_pt2e.convert_pt2e(prepared))
        return export(converted, (x,)).module()(x)

    assert_as_on_stock(action)


def test_pipelining():
    def action():
        model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), t(2, 4)
        split = {"2": pipelining.SplitPoint.BEGINNING}
        pipe = pipelining.pipeline(model, (x,), split_spec=split)
        return pipe(x), pipe.get_stage_module(0)(t(2, 4))

    assert_as_on_stock(action)
