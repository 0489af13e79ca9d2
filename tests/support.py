"""Input types, small models and checks that the tests share."""

import dataclasses
import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from shim._patching.record import Releases, release_of
from torch.export import Dim
from torch.utils import _pytree as pytree

ROOT = Path(__file__).parent.parent
RELEASE = release_of(torch.__version__)
BOTH_MODES = (True, False)


def only_on(first, last=None, *, because):
    releases = Releases(first, last)
    return pytest.mark.skipif(RELEASE not in releases, reason=f"{because}: torch {releases} only")


class Sharded:
    def __init__(self, shards, layout=None):
        self.shards = tuple(shards)
        self.layout = layout


def register(cls, container=tuple, *, keys=True, **options):
    def with_keys(node):
        return [(pytree.SequenceKey(i), shard) for i, shard in enumerate(node.shards)], node.layout

    pytree.register_pytree_node(
        cls,
        lambda node: (container(node.shards), node.layout),
        cls,
        flatten_with_keys_fn=with_keys if keys else None,
        **options,
    )
    return cls


@register
class Split(Sharded):
    """Flattens to a tuple."""


class Replicated(Sharded):
    """Flattens to a list."""


register(Replicated, list)


class Pair(NamedTuple):
    key: torch.Tensor
    value: torch.Tensor


@dataclasses.dataclass
class Batch:
    ids: torch.Tensor
    mask: torch.Tensor
    labels: torch.Tensor = None


torch.export.register_dataclass(Batch)


def module(forward):
    return type("Model", (torch.nn.Module,), {"forward": forward})()


def two():
    return module(lambda self, x, y: (x * 2, y + 1))


def first_two():
    return module(lambda self, xs: (xs[0] * 2, xs[1] + 1))


def keyed():
    return module(lambda self, feed: (feed["ids"] * 2, feed["mask"] + 1))


def sharded():
    return module(lambda self, image: (image.shards[0] * 2, image.shards[1] + 1))


def t(*shape):
    return torch.randn(shape)


def dim(name="batch", max=64):
    return Dim(name, min=2, max=max)


def input_sizes(program):
    names = program.graph_signature.user_inputs
    values = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    return [value.shape for value in values if isinstance(value, torch.Tensor)]


def is_symbolic(size):
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def dynamic_axes(program):
    """For each tensor that the graph takes, the axes that are dynamic."""
    return [
        {axis for axis, size in enumerate(shape) if is_symbolic(size)}
        for shape in input_sizes(program)
    ]


def bounds(program, tensor, axis):
    return program.range_constraints[input_sizes(program)[tensor][axis].node.expr]


def assert_same(actual, expected):
    torch.testing.assert_close(pytree.tree_leaves(actual), pytree.tree_leaves(expected))


def assert_runs(program, model, *args, **kwargs):
    assert_same(program.module()(*args, **kwargs), model(*args, **kwargs))


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def python(*arguments, cwd=ROOT, **variables):
    """Run a fresh interpreter that finds this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
        check=False,
    )


def output_of(code, **options):
    result = python("-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
