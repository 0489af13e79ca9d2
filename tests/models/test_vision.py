"""Image models of torchvision and diffusers under IREE, from one image and at other sizes."""

import diffusers
import pytest
import torch
import torchvision

import shim

from ..support import assert_same, module, t

pytestmark = pytest.mark.filterwarnings("error::shim.CompileWarning")
BLOCKS = {"block_out_channels": (32, 32), "layers_per_block": 1}


def unet():
    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    model = module(lambda self, x: self.inner(x, torch.tensor([7])).sample)
    model.inner = diffusers.UNet2DModel(down_block_types=down, up_block_types=up, **BLOCKS)
    return model


def vae():
    down, up = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    model = module(lambda self, x: self.inner(x).sample)
    model.inner = diffusers.AutoencoderKL(down_block_types=down, up_block_types=up, **BLOCKS)
    return model


def swin():
    return torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=9)


@pytest.mark.parametrize("make", [unet, vae, swin])
@torch.no_grad()
def test_it_compiles_with_a_dynamic_batch_height_and_width(make):
    model, shapes = make().eval(), {0: "batch", 2: "height", 3: "width"}
    program = torch.export.export(model, (t(1, 3, 64, 96),), dynamic_shapes=shapes)
    x = t(3, 3, 96, 128)
    assert_same(shim.compile_iree(program).main(x), model(x), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_decomposing_brings_no_warning_for_one_image():
    model, x = torchvision.models.mobilenet_v3_small().eval(), t(1, 3, 64, 64)
    program = torch.export.export(model, (x,), dynamic_shapes={0: "batch"})
    assert_same(program.run_decompositions().module()(x), model(x))
