"""The patches of the layer `ranks`, which export one rank of a sharded model."""

from .._patching.changes import Hook, HookInPlace, Patch, Read, Redirect, Releases, Wrap
from .shared import SUPPORTED, in_export

_C10D = "torch.distributed.distributed_c10d"
_COLLECTIVES = (
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "broadcast",
    "reduce_scatter",
    "reduce_scatter_tensor",
)
_UNRECORDED = (
    *("send", "recv", "isend", "irecv", "batch_isend_irecv", "reduce", "gather", "scatter"),
    *("all_to_all", "all_reduce_coalesced", "all_gather_coalesced"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
)

PATCHES = (
    in_export(
        "tensor-parallel",
        SUPPORTED,
        "A module from `parallelize_module` cannot be exported.",
        upstream="https://github.com/pytorch/pytorch/issues/147172",
    ),
    Patch(
        "ranks-in-turn",
        Releases("2.5"),
        "A process that plays each rank in turn gets rank 0's mesh, or shards of stray memory.",
        (
            Redirect(f"{_C10D}:destroy_process_group", "_ranks.trace.in_turn:destroy_group"),
            Wrap(
                "torch.distributed.tensor._collective_utils:mesh_scatter",
                "_ranks.trace.in_turn:scatter",
            ),
        ),
    ),
    Patch(
        "short-axes",
        Releases("2.14"),
        "DTensor's search for a strategy rules out each size that is smaller than the mesh.",
        (
            Hook(
                "torch.distributed.tensor._ops.utils:is_tensor_shardable",
                "_calls.sizes.hooks:discarding_guards",
            ),
        ),
    ),
    Patch(
        "plain-collectives",
        Releases("2.5"),
        "Without dynamo, `dist.broadcast` cannot be traced, nor up to 2.6 any plain collective.",
        (
            *(
                HookInPlace(f"{_C10D}:{name}", f"_ranks.trace.collectives:{name}")
                for name in _COLLECTIVES
            ),
            *(HookInPlace(f"{_C10D}:{x}", "_ranks.trace.collectives:refuse") for x in _UNRECORDED),
            HookInPlace(
                f"{_C10D}:all_gather_single",
                "_ranks.trace.collectives:all_gather_into_tensor",
                Releases("2.13"),
            ),
            HookInPlace(
                f"{_C10D}:reduce_scatter_single",
                "_ranks.trace.collectives:reduce_scatter_tensor",
                Releases("2.13"),
            ),
        ),
    ),
    in_export(
        "rank-record",
        SUPPORTED,
        "A program with a collective runs on any rank, with wrong numbers.",
    ),
    in_export(
        "data-parallel",
        SUPPORTED,
        "`DistributedDataParallel` fails without a way out, and `fully_shard` breaks the model.",
    ),
)

READS = (
    Read("torch._functorch.aot_autograd:_detect_attribute_assignment", releases=Releases("2.4")),
    Read("torch.distributed._functional_collectives:REDUCE_OP_TO_STR"),
    Read(
        "torch.distributed._functional_collectives:reduce_scatter_inplace",
        releases=Releases("2.14"),
    ),
    Read("torch.distributed._functional_collectives:reduce_scatter_tensor_inplace"),
    Read("torch.distributed.distributed_c10d:_get_default_group"),
    Read("torch.distributed.distributed_c10d:_get_default_store"),
    Read("torch.distributed.tensor:DTensor._op_dispatcher", releases=Releases("2.5")),
    Read("torch.distributed.tensor._collective_utils:MeshTopoInfo", releases=Releases("2.5")),
    Read("torch.fx.experimental.proxy_tensor:get_proxy_mode", releases=Releases("2.5")),
    Read("torch.fx.experimental.proxy_tensor:get_proxy_slot"),
    Read("torch.fx.experimental.symbolic_shapes:DimDynamic"),
    Read("torch.fx.experimental.symbolic_shapes:StatelessSymbolicContext"),
)
