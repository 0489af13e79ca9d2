"""The sharded ResNet block of sharktank 3.1.0, with which the project began."""

import pytest
import torch
from iree.turbine import aot
from sharktank import ops
from sharktank.models.punet.layers import ResnetBlock2D
from sharktank.models.punet.sharding import ResnetBlock2DSplitOutputChannelsSharding
from sharktank.models.punet.testing import make_resnet_block_2d_theta
from torch.utils._pytree import tree_leaves

import shim

from ..support import dim, only_on

DEVICES = 2


@pytest.fixture
def block():
    theta = make_resnet_block_2d_theta(
        in_channels=6,
        out_channels=[12, 8],
        kernel_height=5,
        kernel_width=5,
        input_time_emb_channels=8,
        dtype=torch.float32,
    )
    # Two 5x5 convolutions with a padding of 1 shrink the image as one 5x5 with none does.
    return ResnetBlock2D(
        ops.reshard(theta, ResnetBlock2DSplitOutputChannelsSharding(shard_count=DEVICES)),
        groups=2,
        eps=0.01,
        non_linearity="relu",
        output_scale_factor=None,
        dropout=0.0,
        temb_channels=8,
        time_embedding_norm="default",
    )


def inputs(batch):
    image = ops.reshard_split(torch.rand(batch, 6, 11, 13), dim=1, count=DEVICES)
    return image, ops.replicate(torch.rand(batch, 8), count=DEVICES)


@pytest.mark.filterwarnings("ignore:When strict_export")
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_runs_on_two_devices(block, dynamic, strict):
    batch = {0: dim()}
    exported = aot.export(
        block,
        args=inputs(2),
        dynamic_shapes={"input_tensor": batch, "temb": batch} if dynamic else None,
        arg_device={"input_tensor": [0, 1], "temb": [0, 1]},
        strict_export=strict,
    )
    args = inputs(5 if dynamic else 2)
    results = tree_leaves(shim.compile_iree(exported).main(*args))
    torch.testing.assert_close(results, tree_leaves(block(*args)), rtol=0, atol=1e-3)


@only_on("2.5", "2.5", because="the original error")
def test_the_original_error_without_the_shim(block):
    message = "Node type mismatch; expected <class 'tuple'>, but got <class 'list'>"
    with shim.disabled(), pytest.raises(Exception) as raised:  # noqa: PT011
        aot.export(block, args=inputs(2))
    assert message in f"{raised.value}{raised.value.__context__}"
