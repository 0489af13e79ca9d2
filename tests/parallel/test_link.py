"""`shim.link` makes one program of the ranks' programs, which runs in eager and under IREE."""

import copy
import functools
import re

import pytest
import torch
import torch.distributed as dist
from iree.turbine import aot
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.export import Dim, export

import shim
from shim._iree.run.compiler import CompileError

from ..support import IREE, RELEASE, assert_same, module, only_on, python, reloaded, slow, t
from .ranks import on_each_rank

if RELEASE >= (2, 5):
    from torch.distributed.tensor import DTensor, Replicate, Shard

pytestmark = only_on("2.5", because="DTensors and collectives that can be traced")


def in_eager_and_compiled(*marks_of_compiled):
    """Give the test a `runner`, which makes a function of a saved and loaded program."""
    marks = [slow, *marks_of_compiled]
    runners = [
        pytest.param(lambda program: reloaded(program).module(), id="eager"),
        pytest.param(lambda program: compiled(reloaded(program)), id="iree", marks=marks),
    ]
    return pytest.mark.parametrize("runner", runners)


SENDS_A_SLICE_TWICE = pytest.mark.xfail(
    (3, 3) <= IREE <= (3, 11),
    reason="IREE 3.3 to 3.11 cannot compile a program that sends one slice to two other devices",
    raises=CompileError,
    strict=True,
)


def compiled(program):
    if IREE == (3, 2):
        pytest.skip("IREE 3.2 loses transfers between devices")
    return shim.compile_iree(program).main


@pytest.fixture(autouse=True)
def _compile_warnings_fail(recwarn):
    yield
    assert not [each for each in recwarn if each.category is shim.CompileWarning]


def block(forward):
    torch.manual_seed(0)
    model = module(forward)
    model.up, model.down = nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
    return model.requires_grad_(False)


def by_hand(model, rank):
    """Plain shards, as in Megatron."""
    for weight, axis in (model.up.weight, 0), (model.up.bias, 0), (model.down.weight, 1):
        weight.data = weight.chunk(2, axis)[rank].clone()
    return model


def summed(y):
    if dist.is_initialized():
        dist.all_reduce(y)
    return y


def mlp(self, x):
    return x + summed(self.down(self.up(x).relu()))


def programs_of(forward, args=lambda rank: (t(5, 8),), prepare=lambda model: model, **options):
    def one(rank):
        model = prepare(by_hand(block(forward), rank))
        return export(model, args(rank), strict=False, **options)

    return on_each_rank(one)


def test_a_linked_model_runs_on_two_devices():
    def odd(self, x):
        return mlp(self, x) * (2 if x.shape[0] % 2 else 3)

    linked = reloaded(shim.link(programs_of(odd, dynamic_shapes={0: "rows"})[::-1]))
    aot.externalize_module_parameters((external := reloaded(linked)).module())
    text = str(aot.export(external).mlir_module)
    assert len(re.findall(r"util\.global .*@__device_1", text)) == 3
    x = t(9, 8)
    for run in linked.module(), compiled(linked):
        assert_same(run(x), block(odd)(x))
        with pytest.raises(shim.StructureError, match=rf"rows % 2 .* at {__file__}"):
            run(x[:4])
    assert len(shim.verify(block(odd), linked)) > 1


@in_eager_and_compiled(SENDS_A_SLICE_TWICE)
def test_every_collective_on_a_mesh_of_two_axes(runner):
    operations = dist.ReduceOp

    def one(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("down", "across"))
        down, across = mesh.get_group("down"), mesh.get_group("across")

        def forward(self, x, bits):
            results = {}
            for name in "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR":
                results[name] = (bits if name[0] == "B" else x).clone()
                dist.all_reduce(results[name], getattr(operations, name), across)
            for name, rows in ("gather", 8), ("scatter", 2), ("all", 4):
                results[name] = x.new_empty(rows, 3)
            dist.all_gather_into_tensor(results["gather"], x, down)
            dist.reduce_scatter_tensor(results["scatter"], x, group=down)
            dist.all_to_all_single(results["all"], x)
            results["broadcast"] = x.clone()
            dist.broadcast(results["broadcast"], 2 + rank % 2, down)
            return results

        return export(module(forward), (t(4, 3), torch.arange(4)), strict=False)

    linked = shim.link(on_each_rank(one, 4), placements=Shard(0), output_placements=Shard(0))
    x, bits = t(4, 4, 3), torch.randint(256, (4, 4))
    left, right, top, bottom = [0, 0, 2, 2], [1, 1, 3, 3], [0, 1, 0, 1], [2, 3, 2, 3]
    columns = x[top] + x[bottom]
    expected = {
        "SUM": x[left] + x[right],
        "AVG": (x[left] + x[right]) / 2,
        "PRODUCT": x[left] * x[right],
        "MIN": x[left].minimum(x[right]),
        "MAX": x[left].maximum(x[right]),
        "BAND": bits[left] & bits[right],
        "BOR": bits[left] | bits[right],
        "BXOR": bits[left] ^ bits[right],
        "gather": torch.cat([x[top], x[bottom]], 1),
        "scatter": torch.cat([columns[:2, :2], columns[2:, 2:]]),
        "all": x.transpose(0, 1),
        "broadcast": x[bottom],
    }
    actual = runner(linked)(x.flatten(0, 1), bits.flatten())
    assert_same(actual, {name: each.flatten(0, 1) for name, each in expected.items()})


@in_eager_and_compiled(SENDS_A_SLICE_TWICE)
def test_dtensors_on_two_axes_give_their_recorded_placements(runner):
    weight, x = t(7, 6), t(4, 6)

    def one(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        model = module(
            lambda self, x: DTensor.from_local(x, mesh, [Shard(0), Replicate()]) @ self.w.T
        )
        shard, placements = weight.chunk(2)[rank % 2], [Replicate(), Shard(0)]
        whole = {"shape": weight.shape, "stride": weight.stride()}
        model.w = nn.Parameter(DTensor.from_local(shard, mesh, placements, **whole))
        return export(model, (x.chunk(2)[rank // 2],))

    linked = shim.link(on_each_rank(one, 4), placements={"x": (Shard(0), Replicate())})
    assert_same(runner(linked)(x), x @ weight.T)


@in_eager_and_compiled()
def test_a_sharded_cache_and_a_sharded_dynamic_axis(runner):
    def forward(self, x, cache):
        rows = summed(x.sum(0, keepdim=True))
        cache = [torch.cat([each, self.up(rows)]) for each in cache]
        return summed(self.down(cache[0] * cache[1])), cache

    programs = programs_of(
        forward,
        lambda rank: (t(3, 8), [t(2, 8) + rank, t(2, 8)]),
        dynamic_shapes={"x": {0: Dim("rows", max=5)}, "cache": {0: "past"}},
    )
    linked = shim.link(
        programs, placements={"x": Shard(0), "cache": Shard(1)}, output_placements=[None, Shard(-1)]
    )
    assert shim.explain(linked).ranges == {"2*rows": (0, 10), "past": (0, None)}
    run, x, cache = runner(linked), t(8, 8), [t(6, 16), t(6, 16)]
    assert_same(run(x, cache), block(forward)(x, cache), atol=1e-4, rtol=1e-4)
    for rows in 7, 12:
        with pytest.raises(shim.StructureError, match="rows"):
            run(t(rows, 8), cache)


@in_eager_and_compiled()
def test_writes_to_state_and_to_inputs(runner):
    def forward(self, x, cache, count):
        before, old = count.clone(), cache.clone()
        self.total.add_(self.up(x).sum(0))
        cache[1:] = cache[:-1].clone() + self.total
        count.add_(1)
        x.mul_(2)
        return summed(self.down(old + cache)), before, old

    def with_total(model):
        model.register_buffer("total", torch.zeros(len(model.up.bias)))
        return model

    programs = programs_of(forward, lambda rank: (t(5, 8), t(64, 8), torch.arange(300)), with_total)
    placements = {"placements": {"cache": Shard(1)}, "output_placements": (None, None, Shard(1))}
    run, whole = runner(shim.link(programs, **placements)), with_total(block(forward))
    ours = t(5, 8), t(64, 16), torch.arange(300)
    eagers = copy.deepcopy(ours)
    for _ in range(3):
        assert_same((run(*ours), ours), (whole(*eagers), eagers), atol=1e-4, rtol=1e-4)
    assert not programs[0].state_dict["total"].any()


def leaks_through_state(self, x):
    result = self.last.clone()
    self.last.copy_(self.down(self.up(x)))
    return result + mlp(self, x)


def leaks_through_a_view(self, x):
    y = mlp(self, x)
    y[0].add_(self.up(x)[0])
    return y


def reduces_a_part(self, x):
    y = self.down(self.up(x))
    summed(y[:2])
    return y


@pytest.mark.parametrize(
    "forward",
    [
        leaks_through_state,
        leaks_through_a_view,
        reduces_a_part,
        lambda self, x: mlp(self, x) * dist.get_rank(),
        lambda self, x: mlp(self, x) + torch.rand(8),
    ],
)
def test_a_result_that_may_differ_by_rank_is_refused(forward):
    def with_state(model):
        model.register_buffer("last", torch.zeros(5, 8))
        return model

    with pytest.raises(shim.StructureError, match="output: cannot be shown to be the same on rank"):
        shim.link(programs_of(forward, prepare=with_state))


def test_a_collective_on_a_view_and_in_a_block_counts():
    @torch.no_grad()
    def forward(self, x):
        y = self.down(self.up(x))
        summed(y.view(-1))
        return y + torch.zeros_like(self.up(x)).sum()

    x = t(5, 8)
    assert_same(shim.link(programs_of(forward)).module()(x), block(forward)(x))


def test_the_wrong_programs_and_placements_are_refused():
    ours = programs_of(mlp)
    others = programs_of(lambda self, x: summed(self.down(self.up(x).tanh())))
    uneven = programs_of(mlp, lambda rank: (t(5, 8) + rank,))
    writing = programs_of(lambda self, x: mlp(self, x.add_(self.up(x))) * 0 + 1)
    for link, message in [
        (functools.partial(shim.link, ours[:1]), "rank 1: is missing"),
        (functools.partial(shim.link, ours * 2), "second program for rank 0"),
        (functools.partial(shim.link, [ours[0], others[1]]), "rank 1 are of different models"),
        (functools.partial(shim.link, [export(nn.ReLU(), (t(2),))]), r"programs\[0\]: is no rank"),
        (functools.partial(shim.link, uneven), "x: has other examples on rank 0 and rank 1"),
        (functools.partial(shim.link, writing), "x: is written to, and cannot be shown"),
        (functools.partial(shim.link, ours, placements={"y": Shard(0)}), "no argument 'y'"),
        (functools.partial(shim.link, ours, placements={"x": Shard(2)}), "x: no axis 2"),
        (functools.partial(shim.link, ours, output_placements=1), "output: a placement is"),
    ]:
        with pytest.raises(shim.StructureError, match=message):
            link()
    assert shim.link(uneven, placements={"x": Replicate()}).module()(t(5, 8)).shape == (5, 8)


@slow
def test_the_command_line_links_files(tmp_path):
    def forward(self, x):
        return mlp(self, x), self.up(x)

    for rank, program in enumerate(programs_of(forward)):
        torch.export.save(program, tmp_path / f"{rank}.pt2")
    command = "-m", "shim", "link", "0.pt2", "1.pt2", "-o", "whole.pt2"
    assert "output[1]: cannot be shown" in python(*command, cwd=tmp_path).stderr
    assert python(*command, "--shard-output", "output[1]=1", cwd=tmp_path).returncode == 0
    code = "import shim, torch; run = torch.export.load('whole.pt2').module()\n"
    code += "print(run(torch.ones(5, 8))[1].shape)"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "torch.Size([5, 16])"


@only_on("2.9", because="dynamic dims of DTensors")
def test_a_token_outside_the_vocabulary_is_refused():
    from torch.distributed.tensor import Replicate, parallel

    def one(rank):
        model = nn.Sequential(nn.Embedding(10, 4))
        plan = {"0": parallel.RowwiseParallel(input_layouts=Replicate())}
        parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan, src_data_rank=None)
        return export(model, (torch.tensor([1, 7, 9]),), dynamic_shapes={0: "n"})

    linked = shim.link(on_each_rank(one))
    torch.manual_seed(0)
    whole, tokens = nn.Embedding(10, 4), torch.tensor([0, 9])
    for run in linked.module(), shim.compile_iree(linked).main:
        assert_same(run(tokens), whole(tokens).detach())
        for token in 10, -1:
            with pytest.raises(RuntimeError, match="outside the vocabulary of 10"):
                run(torch.tensor([3, token]))
