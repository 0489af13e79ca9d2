"""Input types, small models and checks that the tests share."""

import copy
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
from torch.export import Dim, unflatten
from torch.utils import _pytree as pytree

from shim._patching.changes import Releases, iree_release, release_of

ROOT = Path(__file__).parent.parent
RELEASE = release_of(torch.__version__)
IREE = iree_release()
BOTH_MODES = (True, False)


def only_on(first, last=None, *, because):
    releases = Releases(first, last)
    reason = f"{because}: torch {releases} only"
    return pytest.mark.skipif(RELEASE not in releases, reason=reason, releases=releases)


slow = pytest.mark.skipif(
    os.environ.get("SHIM_TEST_SLOW") != "1",
    reason="slow on every release: set SHIM_TEST_SLOW=1, as tox does",
)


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


def module(forward, **buffers):
    model = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model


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


def fingerprint(program):
    """All that must be the same with the shim as without, for a call that torch gets right."""
    ranges = {str(expr): str(bounds) for expr, bounds in program.range_constraints.items()}
    shapes = [str(getattr(node.meta.get("val"), "shape", None)) for node in program.graph.nodes]
    return str(program.graph), shapes, program.graph_signature, program.call_spec, ranges


def containers(value):
    """The classes, keys and contexts of a value. Fx's frozen containers count as plain ones."""
    if type(value).__name__.startswith("immutable_"):
        value = type(value).__base__(value)
    children, spec = pytree.tree_flatten(value, is_leaf=lambda each: each is not value)
    return None if spec.is_leaf() else (spec.type, spec.context, list(map(containers, children)))


def assert_same(actual, expected, **tolerances):
    assert containers(actual) == containers(expected)
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if torch.is_tensor(theirs):
            torch.testing.assert_close(ours, theirs, **tolerances)
        else:
            assert ours == theirs


def assert_runs(program, model, *args, **kwargs):
    assert_same(program.module()(*args, **kwargs), model(*args, **kwargs))


def saved(program, **options):
    file = io.BytesIO()
    torch.export.save(program, file, **options)
    file.seek(0)
    return file


def reloaded(program):
    return torch.export.load(saved(program))


def without_record(program):
    program.graph_module.meta.pop("shim.record", None)
    return program


ROUTES = {
    "module": lambda program: program.module(),
    "copy": lambda program: copy.deepcopy(program.module()),
    "unflatten": unflatten,
    "loaded": lambda program: reloaded(program).module(),
    "decomposed": lambda program: program.run_decompositions().module(),
}


def python(*arguments, cwd=ROOT, timeout=None, **variables):
    """Run a fresh interpreter that finds this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def output_of(code, **options):
    result = python("-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
