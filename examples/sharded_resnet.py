"""Export a tensor-parallel ResNet block, compile it with IREE and run it on two CPU devices."""

import shim  # first: up to torch 2.6, turbine cannot be imported with a recent IREE without it

# isort: split
import torch
from iree.turbine import aot
from sharding import Replicated, Split
from torch import nn

DEVICES, CHANNELS, EMBEDDING, SIDE = 2, 8, 6, 7
LOCAL_CHANNELS = CHANNELS // DEVICES


class ParallelConv(nn.Module):
    """Normalise and activate each shard, then let each device compute its own output channels."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(2, LOCAL_CHANNELS) for _ in range(DEVICES))
        self.convs = nn.ModuleList(
            nn.Conv2d(CHANNELS, LOCAL_CHANNELS, 3, padding=1) for _ in range(DEVICES)
        )

    def forward(self, x):
        x = Split([nn.functional.silu(norm(x.shards[i])) for i, norm in enumerate(self.norms)])
        return Split([conv(x.gather(i)) for i, conv in enumerate(self.convs)])


class ResnetBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = ParallelConv(), ParallelConv()
        self.shifts = nn.ModuleList(nn.Linear(EMBEDDING, LOCAL_CHANNELS) for _ in range(DEVICES))

    def forward(self, image, time):
        shifts = [shift(time.shards[i])[:, :, None, None] for i, shift in enumerate(self.shifts)]
        hidden = self.first(image)
        hidden = self.second(Split([hidden.shards[i] + shifts[i] for i in range(DEVICES)]))
        return [image.shards[i] + hidden.shards[i] for i in range(DEVICES)]


def inputs(batch):
    image = Split([torch.randn(batch, LOCAL_CHANNELS, SIDE, SIDE) for _ in range(DEVICES)])
    return image, Replicated([torch.randn(batch, EMBEDDING)] * DEVICES)


def main():
    torch.manual_seed(0)
    block, example = ResnetBlock().eval(), inputs(batch=2)
    batch = {0: torch.export.Dim("batch", min=2, max=64)}
    shapes = {"image": [batch] * DEVICES, "time": [batch] * DEVICES}  # one entry for each shard

    print(f"Stock torch {torch.__version__}:")
    try:
        with shim.disabled():
            aot.export(block, args=example, dynamic_shapes=shapes)
        print("  exports it; later releases do not")
    except Exception as error:
        print(f"  fails with {type(error).__name__}: {str(error).splitlines()[0]}")

    print(f"\nWith the shim:\n{shim.explain(block, example, dynamic_shapes=shapes)}\n")
    devices = {"image": [0, 1], "time": [0, 1]}
    exported = aot.export(block, args=example, dynamic_shapes=shapes, arg_device=devices)
    compiled = shim.compile_iree(exported)

    image, time = inputs(batch=5)
    results = compiled.main(image, time)
    with torch.no_grad():
        expected = block(image, time)
    torch.testing.assert_close(results, expected, rtol=0, atol=1e-4)
    error = max((got - want).abs().max() for got, want in zip(results, expected, strict=True))
    print(f"Exported at batch 2, ran at batch 5 on {DEVICES} devices: matches eager to {error:.0e}")


if __name__ == "__main__":
    main()
