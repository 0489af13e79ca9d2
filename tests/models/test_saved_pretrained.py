"""What `save_pretrained` has written fills a program, whatever names it was published under."""

import pytest
import torch
import transformers as tf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import shim

from ..support import assert_same, module

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
IDS = torch.tensor([[1, 5, 7]])
MODELS = {
    "vit": ("ViTModel", "ViTConfig", {"image_size": 8, "patch_size": 4}, torch.ones(1, 3, 8, 8)),
    "neox": ("GPTNeoXForCausalLM", "GPTNeoXConfig", {"vocab_size": 9, "use_cache": False}, IDS),
    "mixtral": (
        "MixtralForCausalLM",
        "MixtralConfig",
        {"vocab_size": 9, "use_cache": False, "num_key_value_heads": 2, "num_local_experts": 12},
        IDS,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_published_names_are_converted(name, tmp_path):
    cls, config, options, x = MODELS[name]
    model = getattr(tf, cls)(getattr(tf, config)(**SMALL, **options)).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as saved:
        assert set(saved.keys()) != set(model.state_dict())
    wrapper = module(lambda self, x: self.inner(x)[0])
    wrapper.inner = model
    expected = wrapper(x)
    for each in model.parameters():
        each.zero_()
    run = shim.compile_iree(torch.export.export(wrapper, (x,)), checkpoint=tmp_path).main
    assert_same(run(x), expected, rtol=1e-3, atol=1e-4)


def test_a_conversion_that_fails_is_refused(tmp_path):
    cls, config, options, x = MODELS["mixtral"]
    model = getattr(tf, cls)(getattr(tf, config)(**SMALL, **options)).eval()
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    name = next(each for each in tensors if each.endswith("experts.3.w1.weight"))
    save_file(tensors | {name: torch.ones(2, 2)}, tmp_path / "model.safetensors")
    with pytest.raises(shim.StructureError, match="transformers cannot convert"):
        shim.compile_iree(torch.export.export(model, (x,)), checkpoint=tmp_path)
