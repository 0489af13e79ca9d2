"""The patches for tracing a model."""

from .._patching.changes import Add, Hook, HookInPlace, Patch, Redirect, Releases, Wrap
from .shared import DECOMPOSE, EXPORT, NEW_PROGRAM, SHAPES, SUPPORTED, TRACE

_DIMS = "torch.export.dynamic_shapes"
_DECOMPOSITIONS = "torch._decomp.decompositions"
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
_OLD_ENTRIES = (
    Redirect("torch._export:aot_compile", "_export.entries:read_hints"),
    Redirect(
        "torch._export:capture_pre_autograd_graph",
        "_export.entries:read_hints",
        Releases("2.3", "2.5"),
    ),
)


def _in_export(id: str, releases: Releases, reason: str, upstream: str | None = None) -> Patch:
    """A patch whose fix is a step of the one wrapper of export."""
    return Patch(id, releases, reason, EXPORT, upstream)


PATCHES = (
    _in_export(
        "spec-structure",
        SUPPORTED,
        "The spec must mirror the arguments down to list versus tuple; a wrong axis is ignored.",
        upstream="https://github.com/pytorch/pytorch/issues/148564",
    ),
    _in_export(
        "default-spec",
        Releases("2.5", "2.5"),
        "Without a spec, a node that flattens to a tuple dies with `Node type mismatch`.",
        upstream="https://github.com/nod-ai/amd-shark-ai/issues/683",
    ),
    _in_export(
        "named-axes",
        SUPPORTED,
        "A string cannot name a dim, and older releases cannot read the newer hints.",
    ),
    Patch(
        "dim-hints",
        Releases("2.3", "2.5"),
        "`Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC` are missing, or do not mix with named dims.",
        (
            Add(f"{_DIMS}:Dim.AUTO", "_export.hints:AUTO"),
            Add(f"{_DIMS}:Dim.DYNAMIC", "_export.hints:DYNAMIC"),
            Add(f"{_DIMS}:Dim.STATIC", "_export.hints:STATIC"),
            Wrap(f"{SHAPES}:ShapeEnv.produce_guards", "_export.hints:relax"),
            Wrap(
                f"{TRACE}:_process_constraints",
                "_export.hints:skip_fixed_axes",
                Releases("2.3", "2.3"),
            ),
            *_OLD_ENTRIES,
        ),
        upstream="https://github.com/pytorch/pytorch/pull/138490",
    ),
    Patch(
        "hint-bounds",
        Releases("2.5", "2.7"),
        "A hint takes no bounds, as in `Dim.AUTO(max=64)`.",
        (Add(f"{_DIMS}:_DimHint.__call__", "_export.hints:with_bounds"), *_OLD_ENTRIES),
        upstream="https://github.com/pytorch/pytorch/issues/147483",
    ),
    _in_export(
        "small-examples",
        SUPPORTED,
        "An axis whose example has size 0 or 1 cannot be dynamic.",
        upstream="https://github.com/pytorch/pytorch/issues/133653",
    ),
    Patch(
        "keyword-bounds",
        Releases("2.4", "2.13"),
        "Keywords out of signature order get each other's bounds, and `**kwargs` are miscounted.",
        (*EXPORT, Wrap(f"{TRACE}:make_constraints", "_export.tracer:order_constraints")),
        upstream="https://github.com/pytorch/pytorch/issues/150022",
    ),
    Patch(
        "unread-inputs",
        Releases("2.3", "2.9"),
        "Strict export silently makes a shard static if `forward` does not read it.",
        (
            *EXPORT,
            Wrap(
                "torch._dynamo.eval_frame:FlattenInputOutputSignature.__init__",
                "_export.tracer:keep_unread_axes",
            ),
        ),
    ),
    _in_export(
        "aliased-examples",
        SUPPORTED,
        "One tensor passed as two examples becomes one input: `a - b` exports as `b - b`.",
        upstream="https://github.com/pytorch/pytorch/issues/144683",
    ),
    _in_export(
        "tensor-marks",
        Releases("2.5"),
        "Export rewrites dynamo's marks on the caller's tensors, which changes later exports.",
        upstream="https://github.com/pytorch/pytorch/pull/137230",
    ),
    Patch(
        "mutated-containers",
        Releases("2.3", "2.7"),
        "Strict export replays the model's changes on the caller's containers, with fake tensors.",
        (*EXPORT, Wrap(f"{TRACE}:_export_to_torch_ir", "_export.tracer:keep_containers")),
        upstream="https://github.com/pytorch/pytorch/issues/147213",
    ),
    Patch(
        "lost-writes",
        SUPPORTED,
        "An assignment to `.data`, a change to an input container or a write with gaps is lost.",
        (*EXPORT, DECOMPOSE),
    ),
    Patch(
        "undeclared-views",
        Releases("2.3", "2.5"),
        "A write through the result of `type_as` or `einsum`, or on 2.3 of `dropout`, is lost.",
        (
            *EXPORT,
            HookInPlace(
                f"{_DECOMPOSITIONS}:dropout",
                "_export.undeclared_views:note_dropout",
                Releases("2.3", "2.3"),
            ),
            Hook(
                "torch._subclasses.functional_tensor:return_and_correct_aliasing",
                "_export.undeclared_views:note_writes",
            ),
        ),
    ),
    Patch(
        "old-values",
        Releases("2.4"),
        "A buffer's old value turns into its new one, as a result or on its way to another buffer.",
        (*EXPORT, DECOMPOSE),
    ),
    Patch(
        "decomposed-source",
        SUPPORTED,
        "A decomposition that fixes a size fixes it in the original program too.",
        (DECOMPOSE,),
    ),
    Patch(
        "masked-decomposition",
        Releases("2.3", "2.4"),
        "`run_decompositions` fails on attention that is causal, or has a mask of bools.",
        (DECOMPOSE,),
    ),
    Patch(
        "ignored-factors",
        SUPPORTED,
        "Decomposed upsampling goes by a factor that eager ignores, such as 1.125 at size 7.",
        (
            Hook(f"{_DECOMPOSITIONS}:_upsample_linear", "_export.upsampling:linear"),
            Hook(
                f"{_DECOMPOSITIONS}:_compute_upsample_nearest_indices",
                "_export.upsampling:nearest",
            ),
        ),
    ),
    Patch(
        "keyless-nodes",
        SUPPORTED,
        "A node registered without `flatten_with_keys_fn` can be neither exported nor passed.",
        (*EXPORT, NEW_PROGRAM),
    ),
    Patch(
        "node-attributes",
        Releases("2.4", "2.7"),
        "Non-strict export rebuilds the nodes among a module's attributes with `None` for tensors.",
        (
            Wrap(
                "torch._functorch.aot_autograd:_detect_attribute_assignment",
                "_export.attributes:watch",
            ),
        ),
    ),
    _in_export(
        "compiled-module",
        Releases("2.3", "2.10"),
        "Non-strict export cannot trace the result of `torch.compile`.",
        upstream="https://github.com/pytorch/pytorch/issues/150926",
    ),
    _in_export(
        "partial-forward",
        SUPPORTED,
        "A `forward` that is a partial, as diffusers and accelerate install it, fails to export.",
    ),
    _in_export(
        "module-paths",
        Releases("2.3", "2.9"),
        "After strict export of a `Sequential`, `unflatten` cannot read the paths of its modules.",
        upstream="https://github.com/pytorch/pytorch/issues/130931",
    ),
    Patch(
        "unknown-results",
        SUPPORTED,
        "A result of an unregistered class fails without its path, or with a bare assertion.",
        (
            *EXPORT,
            Hook(
                "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
                "_export.results:note_outermost",
            ),
            Hook(
                "torch._dynamo.symbolic_convert:InliningInstructionTranslator.run",
                "_export.results:note_inlined",
            ),
        ),
    ),
    Patch(
        "leaked-tracing",
        SUPPORTED,
        "An export leaves fake tensors in the model, or a hook that makes it fail in eager.",
        (*EXPORT, DECOMPOSE),
        upstream="https://github.com/pytorch/pytorch/issues/155114",
    ),
    Patch(
        "threads",
        SUPPORTED,
        "Tracing keeps its state in globals, so concurrent exports corrupt each other.",
        (*EXPORT, DECOMPOSE),
    ),
    Patch(
        "early-training",
        Releases("2.3", "2.4"),
        "`export_for_training` does not exist yet.",
        (Add("torch.export:export_for_training", "_export.entries:export_for_training"),),
        upstream="https://github.com/pytorch/pytorch/pull/134677",
    ),
    Patch(
        "late-training",
        Releases("2.11"),
        "`export_for_training` has been removed.",
        (Add("torch.export:export_for_training", "_export.entries:export_for_training"),),
        upstream="https://github.com/pytorch/pytorch/pull/171714",
    ),
    _in_export(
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
            Redirect(f"{_C10D}:destroy_process_group", "_parallel.in_turn:destroy_group"),
            Wrap(
                "torch.distributed.tensor._collective_utils:mesh_scatter",
                "_parallel.in_turn:scatter",
            ),
        ),
    ),
    Patch(
        "meta-weights",
        SUPPORTED,
        "A model on the meta device does not export with ordinary inputs.",
        (
            *EXPORT,
            DECOMPOSE,
            Hook(
                "torch._subclasses.fake_tensor:FakeTensorConverter.from_real_tensor",
                "_program.meta_weights:make_fake",
            ),
            Wrap(
                "torch.export.pt2_archive._package:_create_flat_tensor_from_bytes",
                "_files.weights:read_flat",
                Releases("2.9", "2.12"),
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
                "_sizes.hooks:discarding_guards",
            ),
        ),
    ),
    Patch(
        "plain-collectives",
        Releases("2.5"),
        "Without dynamo, `dist.broadcast` cannot be traced, nor up to 2.6 any plain collective.",
        (
            *(
                HookInPlace(f"{_C10D}:{name}", f"_parallel.collectives:{name}")
                for name in _COLLECTIVES
            ),
            *(HookInPlace(f"{_C10D}:{x}", "_parallel.collectives:refuse") for x in _UNRECORDED),
            HookInPlace(
                f"{_C10D}:all_gather_single",
                "_parallel.collectives:all_gather_into_tensor",
                Releases("2.13"),
            ),
            HookInPlace(
                f"{_C10D}:reduce_scatter_single",
                "_parallel.collectives:reduce_scatter_tensor",
                Releases("2.13"),
            ),
        ),
    ),
    _in_export(
        "rank-record",
        SUPPORTED,
        "A program with a collective runs on any rank, with wrong numbers.",
    ),
    _in_export(
        "data-parallel",
        SUPPORTED,
        "`DistributedDataParallel` fails without a way out, and `fully_shard` breaks the model.",
    ),
)
