"""The programs that one release saves and the others load: `python -m tests.files.programs FOLDER`.

Released shims ran `save` to write the files in `stored`, so this file uses only public names.
"""

import contextlib
import sys
from pathlib import Path

import torch
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim
from torch.utils import _pytree as pytree

import shim

EXPORTS_NO_GRAD = torch.__version__ >= "2.4"


class Shards:
    def __init__(self, shards, layout=(0, "rows")):
        self.shards, self.layout = tuple(shards), layout


pytree.register_pytree_node(Shards, lambda node: (node.shards, node.layout), Shards)


def wave(*shape, phase=0):
    """The same numbers on every release."""
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) + phase).sin()


class Net(nn.Module):
    """Weights, buffers, a constant, a derived dim, constant inputs and one that is written to."""

    half = Dim("half", min=2, max=16)
    shapes = ({0: half}, {0: 2 * half}, None, None)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4))
        self.register_buffer("gain", wave(4))
        self.register_buffer("passing", wave(4, phase=1), persistent=False)
        self.offset = wave(4, phase=2)
        for phase, weight in enumerate(self.parameters()):
            weight.data.copy_(wave(*weight.shape, phase=phase))

    def forward(self, x, total, scale, mask):
        x = self.body(x) * self.gain + self.passing + self.offset
        total.add_(x.detach().reshape(x.shape[0] * 2, 2).sum(1))
        return {"y": x[:, torch.arange(2)] * scale, "top": [x.max(1)[0]]}

    @staticmethod
    def args(size):
        return wave(size, 4), wave(2 * size), 3, None


class Cond(nn.Module):
    shapes = ({0: Dim("n", min=2, max=16)},)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))

    @staticmethod
    def args(size):
        return (wave(size, 2) + (-1) ** size,)


class Blocks(nn.Module):
    """The other operators that hold a graph: a `no_grad` block and a loop."""

    shapes = (*Cond.shapes, None)

    def forward(self, x, step):
        _, x = while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (step, x))
        with torch.no_grad() if EXPORTS_NO_GRAD else contextlib.nullcontext():
            x = x.sin()
        return x + 1

    @staticmethod
    def args(size):
        return wave(size, 2), torch.tensor(size % 2)


class Masked(nn.Module):
    """A size that depends on data, to which non-strict export on 2.3 gives no range."""

    shapes, args = Cond.shapes, staticmethod(Cond.args)

    def forward(self, x):
        return (x > 1).nonzero()


class Even(nn.Module):
    """Sharded, and with a branch for which version 1 wrote a check into the graph up to 2.8."""

    shapes = ({0: "n"},)

    def forward(self, image):
        x = image.shards[0] - image.shards[1]
        return x * 2 if x.shape[0] % 2 == 0 else x * 3

    @staticmethod
    def args(size):
        return (Shards([wave(2 * size, 3), wave(2 * size, 3, phase=1)]),)


class Clipped(nn.Module):
    """Asks about a layout, which format version 2 took for a mere assumption."""

    shapes = ({1: "n"},)

    def forward(self, x):
        return x * 2 if x[:, :3].is_contiguous() else x * 3

    @staticmethod
    def args(size):
        return (wave(2, size),)


class Shortcut(nn.Module):
    """Takes a shortcut for one row, at which format version 4 and earlier ones gave a warning."""

    shapes = ({0: "n"},)

    def forward(self, x):
        return x * 1 if x.shape[0] == 1 else x.cumsum(0)

    @staticmethod
    def args(size):
        return (wave(size, 3),)


class Rank(nn.Module):
    """One of two ranks, whose products add up to `whole`."""

    shapes = ({0: "n"},)

    def __init__(self, rank):
        super().__init__()
        self.weight = nn.Parameter(wave(3, 2, phase=rank))

    def forward(self, x):
        product = x @ self.weight
        torch.distributed.all_reduce(product)
        return product

    @staticmethod
    def args(size):
        return (wave(size, 3),)

    @staticmethod
    def whole(x):
        return x @ (wave(3, 2, phase=0) + wave(3, 2, phase=1))


MODELS = {model.__name__: model for model in (Net, Cond, Blocks, Masked, Even)}


def save(folder, writer, *models, **options):
    for model in models:
        program = torch.export.export(
            model().eval(), model.args(4), dynamic_shapes=model.shapes, **options
        )
        torch.export.save(program, Path(folder, f"{writer}-{model.__name__}.pt2"))


def save_all(folder):
    """Into a folder that is named after the release."""
    folder = Path(folder, torch.__version__.partition("+")[0]).resolve()
    folder.mkdir(parents=True)
    with shim.disabled():
        save(folder, "stock", Net, Cond, Blocks)
        save(folder, "stock", Masked, strict=False)
    save(folder, "shim", Net, Cond, Blocks, Even)


if __name__ == "__main__":
    from tests.files import programs  # so that the files name its classes by this module

    programs.save_all(sys.argv[1])
