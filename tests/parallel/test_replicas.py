"""`link` is right or refuses: for ranks in turn, on a mesh, from two checkpoints and from GPUs."""

import io
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.export import export

import shim
from shim.__main__ import main
from shim._calls.program import groups
from shim._calls.program.rank import Rank

from ..support import RELEASE, assert_same, module, only_on, saved, t
from .ranks import as_rank, on_each_rank

if RELEASE >= (2, 5):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
    from torch.distributed.tensor.parallel import parallelize_module as parallelize

pytestmark = only_on("2.5", because="DTensors and collectives that can be traced")
own_shards = only_on("2.7", because="`src_data_rank`")
X = torch.arange(32.0).view(4, 8).sin()


def block(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8, False))
    nn.init.normal_(model[0].weight)
    return model.requires_grad_(False)


def split(model, mesh=None, **options):
    plan = {"1": ColwiseParallel(**options), "3": RowwiseParallel()}
    return parallelize(model, mesh or init_device_mesh("cpu", (2,)), plan, src_data_rank=None)


def summed(x):
    dist.all_reduce(y := x.clone())
    return y


@pytest.mark.mends("ranks-in-turn", fails="DID NOT RAISE")
def test_a_shard_that_a_fake_group_was_to_send_is_refused_until_it_is_loaded():
    with as_rank(1, 2):
        model = parallelize(nn.Linear(8, 4), init_device_mesh("cpu", (2,)), ColwiseParallel())
        with pytest.raises(shim.StructureError, match=r"(?s)weight: is uninitialised.*bias"):
            export(model, (X,))
        for each in model.parameters():
            each.detach().to_local().fill_(1)
        assert export(model, (X,)).state_dict["bias"].tolist() == [1, 1]


@own_shards
def test_ranks_in_turn_keep_their_own_shards():
    options = {"output_layouts": Replicate(), "use_local_output": False}
    programs = on_each_rank(lambda _: export(split(block(), **options), (X,)))
    assert_same(shim.link(programs).module()(X), block()(X))


@own_shards
def test_ranks_in_turn_load_a_distributed_checkpoint(tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save(block(seed=5).state_dict(), checkpoint_id=tmp_path, no_dist=True)

    def one(rank):
        model = split(block(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))["b"])
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        return export(model, (X,))

    assert_same(shim.link(on_each_rank(one, 4)).module()(X), block(seed=5)(X))


def on_a_grid(rank, seed=0, rows=None):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return export(split(block(seed), mesh["tp"]), (X.chunk(2)[rank // 2 if rows is None else 0],))


@own_shards
@pytest.mark.parametrize("rows", [None, 0], ids=["own rows", "one example"])
def test_on_a_grid_only_the_data_axis_shards_an_input(rows, tmp_path):
    programs, fitting = (
        on_each_rank(lambda rank: on_a_grid(rank, rows=rows), 4),
        (Shard(0), Replicate()),
    )
    for placement in Shard(0), fitting[::-1]:
        with pytest.raises(shim.StructureError, match=r"input: .*ranks \[0, 1\]"):
            shim.link(programs, placements=(placement,), output_placements=placement)
    files = [str(tmp_path / f"{rank}.pt2") for rank in range(5)]
    list(map(torch.export.save, programs, files))
    options = "--shard", "input=0,none", "--shard-output", "output=0,none"
    assert main(["link", *files[:4], "-o", files[4], *options]) == 0
    assert_same(torch.export.load(files[4]).module()(X), block()(X))


@own_shards
def test_files_of_two_checkpoints_are_refused():
    with pytest.raises(shim.StructureError, match=r"0\.weight: is replicated, and has other"):
        shim.link(on_each_rank(lambda rank: export(split(block(seed=rank)), (X,))))
    with pytest.raises(shim.StructureError, match=r"1\.weight: .* rank 0 and rank 2"):
        shim.link(on_each_rank(lambda rank: on_a_grid(rank, seed=rank // 2, rows=0), 4))


@own_shards
def test_a_plain_matrix_that_differs_is_a_shard_by_hand_or_from_another_checkpoint():
    def one(rank, forward):
        model = module(forward)
        model.inner, model.own = split(block()), nn.Linear(8, 8).requires_grad_(False)
        model.own.weight.copy_(torch.eye(8) * (rank + 1))
        model.own.bias.fill_(rank)
        return export(model, (X,))

    beside = on_each_rank(lambda rank: one(rank, lambda m, x: m.inner(x) + summed(m.own(x))))
    assert_same(shim.link(beside).module()(X), block()(X) + 3 * X + 1)
    with pytest.raises(shim.StructureError, match=r"own\.weight: has other values on each rank"):
        shim.link(on_each_rank(lambda rank: one(rank, lambda m, x: m.inner(m.own(x)))))


def linked(forward, *, buffers=dict, ranks=2, **options):
    programs = on_each_rank(
        lambda _: export(module(forward, **buffers()), (X,), strict=False), ranks
    )
    return shim.link(programs, **options)


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.type_as(X),
        lambda y: torch.einsum("ij->ji", y),
        lambda y: y.as_strided((2,), (1,), 3),
    ],
    ids=["type_as", "einsum", "as_strided"],
)
def test_a_write_through_an_undeclared_view_is_seen(view):
    def forward(self, x):
        view(y := summed(x)).add_(dist.get_rank())
        return y

    with pytest.raises(shim.StructureError, match=r"output: cannot be shown|loses a write"):
        linked(forward)


@only_on("2.6", because="tracers that take a written buffer with a view")
def test_a_written_buffer_that_views_another_is_refused():
    def buffers():
        return {"cache": (cache := torch.zeros(2, 4, 8)), "first": cache[0]}

    with pytest.raises(shim.StructureError, match="first and cache share memory"):
        linked(lambda m, x: (m.first.add_(summed(x)), m.cache.sum(0))[1], buffers=buffers)


@own_shards
def test_a_buffer_that_a_rank_reaches_through_a_plain_object_is_its_state():
    def one(rank):
        model = module(lambda m, x: m.held[0].add_(m.inner(x)) * 1, total=torch.zeros(4, 8))
        model.inner, model.held = split(block()), [model.total]
        return export(model, (X,))

    run = shim.link(on_each_rank(one)).module()
    assert_same([run(X), run(X)], [block()(X), 2 * block()(X)])


def test_sampling_is_refused_as_random_unless_one_rank_draws():
    def drawn_once(self, x):
        dist.broadcast(token := x.exp().multinomial(1), 0)
        return token

    with pytest.raises(shim.StructureError, match=r"output: .* it is random"):
        linked(lambda self, x: summed(x).exp().multinomial(1))
    assert linked(drawn_once).module()(X).shape == (4, 1)


def test_transfers_grow_with_the_ranks():
    nodes = linked(lambda self, x: summed(x), ranks=8).graph.nodes
    assert sum("transfer" in str(node.target) for node in nodes) <= 8 + 2 * 7


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("isend(_irecv)?", lambda x: dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1)])),
        ("isend", lambda x: dist.isend(x, 1)),
        ("all_to_all", lambda x: dist.all_to_all([x, x], [x, x])),
        ("scatter", lambda x: dist.scatter(x, [x, x])),
        ("all_reduce", lambda x: dist.all_reduce(x, dist.ReduceOp.PREMUL_SUM)),
        ("all_gather", lambda x: dist.all_gather([x[:1], x[:2]], x[:1])),
    ],
)
def test_what_no_program_can_hold_is_refused_with_its_line(name, call):
    with as_rank(0, 2), pytest.raises(shim.StructureError, match=f"{name} at {__file__}:"):
        export(module(lambda self, x: (call(x.clone()), x)[1]), (X,), strict=False)


def test_a_group_is_found_by_its_backend(monkeypatch):
    kinds = {"0": "nccl", "1": "fake", "2": "gloo"}
    live = {name: groups.Group((0, 1), backend) for name, backend in kinds.items()}
    monkeypatch.setattr(groups, "live_groups", lambda: live)
    with as_rank(0, 2), monkeypatch.context() as patched:
        patched.setattr(dist, "get_backend", lambda: "nccl")
        for backends, name in ({"1": "gloo"}, "2"), ({"1": "fake"}, "0"), ({}, "0"):
            assert groups.find(Rank(0, 2, "", {"1": (0, 1)}, {}, (), backends)) == {"1": name}


def as_if_from_a_gpu(program, rank):
    """The file that the rank would save on its own GPU: its graph and its pickles name that."""
    device = b'{"type": "cuda", "index": %d}' % rank
    with mock.patch("torch.serialization.location_tag", return_value=f"cuda:{rank}"):
        original = saved(program)
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'{"type": "cpu", "index": null}', device))
    file.seek(0)
    return file


@pytest.mark.mends("gpu-files", fails="cuda|CUDA|NVIDIA")
def test_files_from_gpus_link_on_a_machine_that_has_none():
    if torch.cuda.is_available():
        pytest.skip("any release, on a machine without a GPU")

    def forward(self, x):
        return summed(x * self.scale + torch.ones(8, device=x.device))

    def one(rank):
        program = export(module(forward, scale=torch.full((8,), rank + 1.0)), (X,), strict=False)
        return as_if_from_a_gpu(program, rank)

    assert_same(shim.link(on_each_rank(one)).module()(X), 3 * X + 2)


@only_on("2.9", because="fake tensors on a GPU that the machine lacks")
def test_a_gpus_kernel_for_attention_becomes_the_public_operator():
    from torch._subclasses import FakeTensorMode

    def forward(self, q):
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        return summed(kernel(q, q, q, None, False, 0.0, True)[0].transpose(1, 2).view(1, 4, 16))

    def one(rank):
        with mode:
            q = torch.empty(1, 2, 4, 8, device=f"cuda:{rank}")
        return export(module(forward), (q,), strict=False)

    mode = FakeTensorMode()
    run, q = shim.link(on_each_rank(one), placements=Replicate()).module(), t(1, 2, 4, 8)
    expected = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert_same(run(q), 2 * expected.transpose(1, 2).flatten(2))
