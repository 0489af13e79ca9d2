"""What the export of one rank records and refuses, under torch's fake process group."""

import json

import pytest
import torch
import torch.distributed as dist
from iree.turbine import aot
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.export import export

import shim
from shim._calls.program import record

from ..support import RELEASE, module, only_on, reloaded, saved, t
from .ranks import as_rank

pytestmark = [
    only_on("2.5", because="DTensors and collectives that can be traced"),
]
DYNAMIC = only_on("2.9", because="dynamic sizes of DTensors")


def sharded(forward, **options):
    model = module(forward)
    model.linear = nn.Linear(4, 6)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {"linear": parallel.ColwiseParallel(**options)}
    return loaded(parallel.parallelize_module(model, mesh, plan))


def loaded(model):
    """A fake group sends no shard, so each rank has to fill its own."""
    for each in model.parameters():
        each.detach().to_local().fill_(0.5)
    return model


def reduced(self, x):
    y = x * 2
    dist.all_reduce(y)
    return y


def operators_of(program):
    return {
        str(node.target).split(".")[-2]
        for node in program.graph.nodes
        if "c10d" in str(node.target)
    }


@pytest.mark.mends("tensor-parallel", fails=".")
def test_the_record_holds_placements_and_whole_shapes():
    with as_rank(1, 2):
        model = sharded(lambda self, x: self.linear(x), use_local_output=False)
        program = export(model, (t(3, 4),))
    ranks = shim.explain(saved(program)).programs["model"].ranks
    assert (ranks["rank"], ranks["mesh_shape"]) == (1, [2])
    assert ranks["placements"]["linear.weight"] == ["Shard(dim=0)"]
    assert ranks["placements"]["result 0"] == ["Shard(dim=1)"]
    assert ranks["whole_shapes"] == {
        "linear.weight": [6, 4],
        "linear.bias": [6],
        "result 0": [3, 6],
    }


@pytest.mark.mends("plain-collectives", fails="broadcast|allreduce")
def test_plain_collectives_are_recorded_beside_dtensors():
    def forward(self, x):
        y = self.linear(x)
        dist.broadcast(y, 1)
        dist.all_reduce(y, async_op=True).wait()
        return y

    with as_rank(0, 2):
        program = export(sharded(forward), (t(3, 4),))
    assert operators_of(reloaded(program)) >= {"all_reduce", "broadcast"}


@pytest.mark.mends("rank-record", fails="DID NOT RAISE|Could not resolve")
def test_a_program_written_by_hand_knows_its_place(strict):
    with as_rank(0, 2):
        program = export(module(reduced), (t(3),), strict=strict)
    again = export(program.module(), (t(3),), strict=strict)
    around = module(lambda self, x: self.inner(x) + 1)
    around.inner = program.module()
    for each in reloaded(program), again, export(around, (t(3),), strict=False):
        with as_rank(1, 2), pytest.raises(shim.StructureError, match=r"for rank 0 .* rank 1 of 2"):
            each.module()(t(3))
    with as_rank(0, 3), pytest.raises(shim.StructureError, match=r"group of the ranks \[0, 1\]"):
        program.module()(t(3))
    with pytest.raises(shim.StructureError, match=r"shim\.link"):
        aot.export(program)


def test_a_replica_takes_the_file_of_its_place_only():
    def in_mesh():
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]

    with as_rank(1, 4):
        model = parallel.parallelize_module(nn.Linear(4, 4), in_mesh(), parallel.RowwiseParallel())
        run = reloaded(export(loaded(model), (t(3, 2),))).module()
    with as_rank(3, 4):
        in_mesh()
        assert run(t(3, 2)).shape == (3, 4)
    with as_rank(2, 4):
        in_mesh()
        with pytest.raises(shim.StructureError, match="is called on rank 2 of 4"):
            run(t(3, 2))


@DYNAMIC
@pytest.mark.mends("short-axes", fails="rows")
def test_an_example_smaller_than_the_mesh_keeps_its_axis():
    def forward(self, x):
        y = self.linear(x)
        return (y @ y.t()).full_tensor()

    with as_rank(0, 3):
        model = sharded(forward, use_local_output=False)
        run = export(model, (t(2, 4),), dynamic_shapes={0: "rows"}).module()
        assert [run(t(n, 4)).shape for n in (2, 7)] == [model(t(n, 4)).shape for n in (2, 7)]


@DYNAMIC
def test_a_fixed_axis_is_refused_with_the_line():
    with as_rank(0, 2):
        model = sharded(lambda self, x: self.linear(x) + torch.ones(5, 3))
        with pytest.raises(shim.StructureError, match=f"axis 0 is fixed .* {__file__}"):
            export(model, (t(5, 4),), dynamic_shapes={0: "rows"})


@pytest.mark.parametrize("has_dtensors", [False, True])
@pytest.mark.parametrize("name", ["send", "recv"])
def test_a_message_to_one_rank_is_refused(name, has_dtensors):
    def forward(self, x):
        y = self.linear(x) if has_dtensors else x * 2
        getattr(dist, name)(y, 1)
        return y

    with as_rank(0, 2), pytest.raises(Exception, match=name):
        export(sharded(forward) if has_dtensors else module(forward), (t(3, 4),), strict=False)


@only_on("2.7", because="an export that loses `.data` without an error")
def test_a_collective_on_data_is_refused(strict):
    def forward(self, x):
        y = x * 2
        dist.all_reduce(y.data)
        return y

    with as_rank(0, 2), pytest.raises(shim.StructureError, match=r"such as `x\.data`"):
        export(module(forward), (t(3, 4),), strict=strict)


def test_nothing_that_torch_would_say_is_lost():
    def forward(self, x):
        self.last = self.linear(x)
        return self.last

    with as_rank(0, 2):
        model = sharded(forward)
        model.last = t(3, 3)
        with pytest.raises(shim.StructureError, match="preserve_module_call_signature"):
            export(model, (t(3, 4),), preserve_module_call_signature=("linear",))
        is_warning = RELEASE >= (2, 10)
        expect, kind = (pytest.warns, UserWarning) if is_warning else (pytest.raises, ValueError)
        with expect(kind, match=r"self\.last"):
            export(model, (t(3, 4),))


@pytest.mark.mends("data-parallel", fails=".")
def test_distributed_data_parallel_is_refused_with_the_way_out():
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        with pytest.raises(shim.StructureError, match=r"Export its `\.module`"):
            export(model, (t(3, 4),))
    finally:
        dist.destroy_process_group()


def test_a_record_of_format_version_3_keeps_its_place():
    ranks = {"rank": 0, "world_size": 2, "mesh_shape": [2], "groups": {}}
    ranks["placements"] = {"weight": ["Shard(dim=0)"], "bias": ["Replicate()"]}
    old = record.parse(json.dumps({"version": 3, "signature": None, "sizes": None, "ranks": ranks}))
    assert record.parse(record.as_text(old)) == old
    assert old.rank.peers() == {(0, 1)}
    assert old.rank.weights["weight"].placements == (("shard", 0, None),)
