"""A module from `parallelize_module` exports as one program for each rank."""

import copy
import socket
import warnings

import pytest
import torch
import torch.distributed as dist
from iree.turbine import aot
from torch import nn
from torch.distributed.tensor import parallel
from torch.export import Dim, export, unflatten

import shim
from shim._ranks.trace import peers

from ..support import RELEASE, assert_same, module, only_on, python, reloaded, slow, t
from .ranks import on_two_ranks

if RELEASE >= (2, 5):
    from torch.distributed.tensor import Replicate, Shard

pytestmark = slow
DYNAMIC = only_on("2.9", because="dynamic sizes of DTensors")
STATIC = only_on("2.5", because="DTensors that can be traced")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
        self.head, self.gain = nn.Linear(8, 5), nn.Parameter(t(8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, *, scale=2):
        self.calls = self.calls + 1
        x = self.embed(ids)
        return {"logits": self.head((x + self.mlp(self.norm(x))) * self.gain) * scale + self.calls}


def split(model, mesh, along_the_sequence=False):
    """The embedding and the head have shards of uneven size."""
    between = Shard(1) if along_the_sequence else Replicate()
    plan = {
        "embed": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "mlp": parallel.PrepareModuleInput(
            input_layouts=between, desired_input_layouts=Replicate()
        ),
        "mlp.0": parallel.ColwiseParallel(),
        "mlp.2": parallel.RowwiseParallel(output_layouts=between),
        "head": parallel.ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    plan |= {"norm": parallel.SequenceParallel(use_local_output=True)} if along_the_sequence else {}
    return parallel.parallelize_module(copy.deepcopy(model), mesh, plan)


def ids(*shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape) % 11


def exports_each_style(mesh, folder):
    for along_the_sequence in (False, True):
        model = split(whole := Block(), mesh, along_the_sequence)
        program = export(model, (ids(2, 4),), {"scale": 3})
        assert program.state_dict.keys() == whole.state_dict().keys()
        assert len(program.state_dict["head.weight"]) == 3 - dist.get_rank()
        assert model.calls == 0
        run = reloaded(program).module()
        assert_same(model(ids(2, 4), scale=3), copy.deepcopy(whole)(ids(2, 4), scale=3))
        for _ in range(2):
            assert_same(run(ids(2, 4), scale=3), whole(ids(2, 4), scale=3))
    assert "Shard(dim=0)" in str(shim.explain(program))
    with pytest.raises(shim.StructureError, match=r"shim\.link"):
        aot.export(program)
    if RELEASE < (2, 9):
        with pytest.raises(shim.StructureError, match=r"ids: axis 0 is dynamic, .* torch 2\.9"):
            export(model, (ids(2, 4),), dynamic_shapes={"ids": {0: "batch"}})
    torch.export.save(export(split(Block(), mesh), (ids(2, 4),)), folder / f"{dist.get_rank()}.pt2")


def loads_without_the_model(mesh, folder):
    own, other = (
        torch.export.load(folder / f"{rank}.pt2") for rank in (dist.get_rank(), 1 - dist.get_rank())
    )
    assert own.module()(ids(2, 4))["logits"].shape == (2, 4, 5)
    with pytest.raises(shim.StructureError, match=f"is called on rank {dist.get_rank()} of 2"):
        other.module()(ids(2, 4))


@STATIC
@pytest.mark.mends("tensor-parallel", fails="a rank has failed")
def test_a_tensor_parallel_model_exports_saves_and_loads(tmp_path, left_out):
    on_two_ranks(exports_each_style, tmp_path, without=left_out.id if left_out else "")
    on_two_ranks(loads_without_the_model, tmp_path)
    with pytest.raises(shim.StructureError, match="there is no process group"):
        torch.export.load(tmp_path / "0.pt2").module()(ids(2, 4))
    assert shim.explain(tmp_path / "0.pt2").programs["model"].ranks["mesh_shape"] == [2]


def takes(run, *args):
    try:
        run(*args)
    except shim.StructureError:
        return False
    return True


def exports_with_dynamic_dims(mesh, folder):
    shapes = {"ids": {0: Dim("batch", min=2, max=9), 1: "seq"}}
    for along_the_sequence in (False, True):
        model = split(whole := Block(), mesh, along_the_sequence)
        run = reloaded(export(model, (ids(3, 6),), dynamic_shapes=shapes)).module()
        for shape in [(2, 4), (5, 10)] + [(4, 7)] * (not along_the_sequence):
            assert_same(run(ids(*shape)), whole(ids(*shape)))
        assert not takes(run, ids(10, 4))

    limit = 5 + dist.get_rank() * 3  # so that the ranks ask different questions
    model = module(lambda self, x: self.linear(x) * (1 if x.shape[0] < limit else 2))
    model.linear = nn.Linear(4, 4)
    parallel.parallelize_module(model, mesh, {"linear": parallel.RowwiseParallel()})
    run = export(model, (t(3, 2),), dynamic_shapes={0: "rows"}).module()
    assert [takes(run, t(rows, 2)) for rows in (4, 6, 9)] == [True, False, False]

    for limit in (4, 7):  # rank 0 makes the first export alone, and the second is not upset
        if dist.get_rank() == 0 or limit == 7:
            peers.PATIENCE = 1 if limit == 4 else 60
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", shim.SizeWarning)
                run = export(model, (t(3, 2),), dynamic_shapes={0: "rows"}).module()
            assert any("not all of the ranks [0, 1]" in str(x.message) for x in caught) == (
                limit == 4
            )
        dist.barrier()
    assert [takes(run, t(rows, 2)) for rows in (5, 7)] == [True, False]


@DYNAMIC
def test_dims_are_dynamic_and_all_ranks_take_the_same_calls():
    on_two_ranks(exports_with_dynamic_dims)


def finds_groups_by_their_members(mesh, folder):
    def forward(self, x):
        y = x * (1 + dist.get_rank())
        dist.all_reduce(y, group=group)
        return y

    alone = [dist.new_group([rank]) for rank in (0, 1)][dist.get_rank()]
    group, x = dist.new_group([0, 1]), t(3)
    program = reloaded(export(module(forward), (x,), strict=False))
    made_before = program.module(), unflatten(program)
    made_before[0](x)
    dist.destroy_process_group(group)
    for run in *made_before, copy.deepcopy(made_before[0]), program.module():
        assert_same(run(x), x * 3)
    again = export(made_before[0], (x,), strict=False)
    assert_same(again.module()(x), x * 3)

    group = alone  # so each rank is a replica of the other
    torch.export.save(
        export(module(forward), (x,), strict=False), folder / f"{dist.get_rank()}.pt2"
    )
    dist.barrier()
    assert_same(torch.export.load(folder / "0.pt2").module()(x), x)


@STATIC
def test_groups_are_found_by_their_members(tmp_path):
    on_two_ranks(finds_groups_by_their_members, tmp_path)


def refuses_data_parallel_models(mesh, folder):
    whole, x = nn.Linear(4, 4), t(2, 4)
    models = {"DistributedDataParallel": nn.parallel.DistributedDataParallel(copy.deepcopy(whole))}
    if RELEASE >= (2, 6):
        from torch.distributed.fsdp import fully_shard

        models["fully_shard"] = fully_shard(copy.deepcopy(whole), mesh=mesh)
    for word, model in models.items():
        with pytest.raises(shim.StructureError, match=word):
            export(model, (x,), strict=False)
        if word == "fully_shard" and not hasattr(torch.cpu.Stream, "record_event"):
            continue  # on 2.6 such a model cannot run on a CPU at all
        with torch.no_grad():
            assert_same(model(x), whole(x))


def test_data_parallel_models_work_after_their_refusal():
    on_two_ranks(refuses_data_parallel_models)


def is_refused(mesh, folder):
    model = parallel.parallelize_module(nn.Linear(4, 4), mesh, parallel.ColwiseParallel())
    with pytest.raises(shim.StructureError, match=r"cannot trace DTensors; use 2\.5"):
        export(model, (t(2, 4),))


@only_on("2.3", "2.4", because="DTensors that cannot be traced")
def test_an_earlier_release_says_which_one_is_needed():
    on_two_ranks(is_refused)


@only_on("2.16", because="an example that is slow to start, so the newest release runs it")
def test_the_example():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", *address
    result = python(*torchrun, "examples/tensor_parallel.py", GLOO_SOCKET_IFNAME="lo", timeout=300)
    assert "equal the whole model" in result.stdout, result.stderr
