"""The patches of the layer `files`, for saving and loading programs and packages."""

from .._patching.changes import Hook, Patch, Read, Redirect, Releases, Wrap
from .shared import SUPPORTED

_SERDE = "torch._export.serde.serialize"
_PACKAGE = "torch.export.pt2_archive._package"
_UNPICKLER = "torch._weights_only_unpickler"
_VET = "_files.vetting"
_WRITER = f"{_SERDE}:GraphModuleSerializer"
_READER = f"{_SERDE}:GraphModuleDeserializer"
_SAVE = Redirect("torch.export:save", "_files.archive:save")
_LOAD = Redirect("torch.export:load", "_files.archive:load")
_READ_GRAPH = Wrap(f"{_READER}.deserialize", "_files.graphs:read_graph")
_MAKE_PACKAGE = Wrap(
    "torch._inductor.compile_fx:_aoti_flatten_inputs", "_files.inductor:write_settings"
)
_CALL_PACKAGE = tuple(
    Wrap(f"{module}:AOTICompiledModel.__call__", "_files.inductor:call_package", releases)
    for module, releases in [
        ("torch._inductor.package.package", Releases("2.6", "2.7")),
        ("torch.export.pt2_archive._package", Releases("2.8")),
    ]
)


PATCHES = (
    Patch(
        "saved-record",
        SUPPORTED,
        "A file holds neither the model's signature nor what its sizes must meet.",
        (_SAVE, _LOAD),
    ),
    Patch(
        "packaged-record",
        Releases("2.8"),
        "A package of several programs holds neither their signatures nor their size contracts.",
        (
            Redirect(f"{_PACKAGE}:package_pt2", "_files.archive:package"),
            Redirect(f"{_PACKAGE}:load_pt2", "_files.archive:load_package"),
        ),
    ),
    Patch(
        "saved-views",
        Releases("2.9"),
        "A weight that is a conjugated or negated view loads with other values.",
        (_SAVE,),
    ),
    Patch(
        "loaded-weights",
        SUPPORTED,
        "Tied weights load as two, a frozen one as trainable, and a meta one not at all.",
        (
            _SAVE,
            _LOAD,
            Wrap(
                f"{_PACKAGE}:_create_flat_tensor_from_bytes",
                "_files.weights:read_flat",
                Releases("2.9", "2.12"),
            ),
        ),
    ),
    Patch(
        "frozen-parameters",
        Releases("2.9", "2.9"),
        "Every parameter is loaded as trainable, which fails for one of integers.",
        (
            Wrap(f"{_PACKAGE}:_load_payload_config", "_files.weights:read_as_tensors"),
            Wrap(f"{_PACKAGE}:_load_state_dict", "_files.weights:make_parameters"),
        ),
        upstream="https://github.com/pytorch/pytorch/pull/164290",
    ),
    Patch(
        "saved-names",
        SUPPORTED,
        "A module with a comma in its name is saved, and does not load.",
        (
            Wrap(f"{_WRITER}.serialize_metadata", "_files.graphs:write_module_stack"),
            Wrap(f"{_READER}.deserialize_metadata", "_files.graphs:read_module_stack"),
        ),
        upstream="https://github.com/pytorch/pytorch/issues/126063",
    ),
    Patch(
        "unheld-programs",
        SUPPORTED,
        "What a file cannot hold fails without its name, or is saved and does not load.",
        (_SAVE,),
        upstream="https://github.com/pytorch/pytorch/issues/131654",
    ),
    Patch(
        "damaged-files",
        Releases("2.8"),
        "A file with a flipped bit loads, since torch reads no checksum.",
        (_LOAD,),
        upstream="https://github.com/pytorch/pytorch/issues/126952",
    ),
    Patch(
        "other-files",
        SUPPORTED,
        "A checkpoint, or a file from before 2.3, fails without saying what it is.",
        (_LOAD,),
        upstream="https://github.com/pytorch/pytorch/pull/156361",
    ),
    Patch(
        "saved-types",
        SUPPORTED,
        "`save` refuses a class with no serialised name, and turns tuples in a context to lists.",
        (
            Wrap(f"{_WRITER}.serialize_module_call_signature", "_files.structures:write"),
            Wrap(
                f"{_READER}.deserialize_module_call_signature", "_files.structures:read_signature"
            ),
            _READ_GRAPH,
        ),
        upstream="https://github.com/pytorch/pytorch/issues/109460",
    ),
    Patch(
        "saved-arithmetic",
        SUPPORTED,
        "`save` refuses arithmetic on sizes that export takes, such as `-n` and `math.ceil`.",
        (
            _SAVE,
            Wrap(
                f"{_READER}.deserialize_graph",
                "_files.graphs:know_functions",
                Releases("2.4", "2.4"),
            ),
        ),
        upstream="https://github.com/pytorch/pytorch/issues/136113",
    ),
    Patch(
        "saved-nan",
        Releases("2.7", "2.8"),
        "`save` refuses a program that has a NaN among its numbers.",
        (Wrap(f"{_SERDE}:_dataclass_to_dict", "_files.arithmetic:write_nan"),),
        upstream="https://github.com/pytorch/pytorch/pull/155359",
    ),
    Patch(
        "whole-files",
        SUPPORTED,
        "A `save` that fails may already have destroyed the file that it was to replace.",
        (
            _SAVE,
            Wrap(
                f"{_PACKAGE}:PT2ArchiveWriter.__exit__",
                "_files.targets:close_archive",
                Releases("2.8", "2.15"),
            ),
        ),
    ),
    Patch(
        "older-files",
        Releases("2.4"),
        "A file from 2.3, 2.4 or 2.5 loads on no later release, nor one from 2.6 with `cond`.",
        (_LOAD,),
        upstream="https://github.com/chaidiscovery/chai-lab/issues/132",
    ),
    Patch(
        "newer-files",
        SUPPORTED,
        "A file from a later release fails without naming either release.",
        (_LOAD,),
    ),
    Patch(
        "loaded-blocks",
        Releases("2.3", "2.6"),
        "A new process cannot load a program with a loop, or with a `no_grad` or `autocast` block.",
        (_LOAD,),
    ),
    Patch(
        "slow-loading",
        SUPPORTED,
        "`load` parses the same sizes and resolves the same type hints for each node.",
        (
            _LOAD,
            Hook("typing:get_type_hints", "_files.parsing:type_hints"),
            Wrap(f"{_READER}._parse_sym_expr", "_files.parsing:size_expression", Releases("2.6")),
        ),
    ),
    Patch(
        "slow-saving",
        SUPPORTED,
        "`save` spends a third of its time on a sorted copy of the graph, which it throws away.",
        (Hook(f"{_SERDE}:canonicalize", "_files.parsing:skip_sorting"),),
    ),
    Patch(
        "gpu-files",
        SUPPORTED,
        "A file of a GPU's tensors cannot be read without one, even to link or compile it.",
        (
            Hook(f"{_SERDE}:deserialize_device", "_files.devices:read_device"),
            Hook("torch.serialization:default_restore_location", "_files.devices:restore_storage"),
        ),
    ),
    Patch(
        "loaded-loops",
        Releases("2.3", "2.6"),
        "A loaded `while_loop` is given lists, and takes only tuples.",
        (_READ_GRAPH,),
        upstream="https://github.com/pytorch/pytorch/issues/145785",
    ),
    Patch(
        "loaded-derived-dims",
        Releases("2.7"),
        "A loaded program with a derived dim, or a dynamic stride, cannot be decomposed.",
        (_READ_GRAPH,),
    ),
    Patch(
        "inert-files",
        SUPPORTED,
        "A file can run any code: by its pickles, its names, its sizes, its guards or a library.",
        (
            _LOAD,
            Hook(
                f"{_SERDE}:ExportedProgramDeserializer.deserialize", f"{_VET}.program:deserialize"
            ),
            Hook("torch:load", f"{_VET}.pickles:load"),
            Hook(
                f"{_UNPICKLER}:_get_allowed_globals",
                f"{_VET}.pickles:allowed_globals",
                Releases("2.3", "2.3"),
            ),
            Hook(
                f"{_UNPICKLER}:_get_user_allowed_globals",
                f"{_VET}.pickles:allowed_globals",
                Releases("2.4"),
            ),
            Hook(
                f"{_UNPICKLER}:Unpickler._check_set_item_target",
                f"{_VET}.pickles:check_dict",
                Releases("2.10"),
            ),
            Hook(
                f"{_PACKAGE}:_load_payload_config",
                f"{_VET}.pickles:refuse_objects",
                Releases("2.9"),
            ),
            Hook(
                f"{_PACKAGE}:PT2ArchiveReader.get_file_names",
                f"{_VET}.libraries:hide",
                Releases("2.8"),
            ),
        ),
        probe=f"{_VET}.probe:probe",
        if_applied="`load` checks each file before torch builds anything from it",
        if_skipped="`load` refuses every file, unless TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1",
    ),
    Patch(
        "quoted-guards",
        Releases("2.9"),
        "A string or a key with a quote in it becomes code in the guards of `module()`.",
        (Wrap("torch.export._unlift:_get_input_guards_for_graph", f"{_VET}.guards:without_code"),),
    ),
    Patch(
        "inductor-calls",
        Releases("2.6"),
        "A package from AOTInductor swaps the entries of a dict that is passed in another order.",
        _CALL_PACKAGE,
    ),
    Patch(
        "inductor-sizes",
        Releases("2.6"),
        "A package from AOTInductor runs at any size, also where the model would branch.",
        (_MAKE_PACKAGE,),
        requires=("inductor-calls",),
    ),
    Patch(
        "inductor-types",
        Releases("2.6"),
        "AOTInductor refuses a class with no serialised name.",
        (_MAKE_PACKAGE,),
        upstream="https://github.com/pytorch/pytorch/issues/197104",
    ),
)

READS = (
    Read("torch._export.serde.schema:SCHEMA_VERSION"),
    Read("torch._export.serde.serialize:SerializedArtifact"),
    Read("torch._export.serde.serialize:_TORCH_TO_SERIALIZE_DTYPE"),
    Read("torch._export.serde.serialize:_reconstruct_fake_tensor"),
    Read("torch._export.serde.serialize:deserialize"),
    Read("torch._export.serde.serialize:serialize"),
    Read("torch._export.serde.serialize:deserialize_scalar_type", releases=Releases("2.9")),
    Read("torch._export.serde.serialize:deserialize_size", releases=Releases("2.9")),
    Read("torch._utils:_rebuild_parameter_with_state"),
    Read("torch._utils:_rebuild_qtensor"),
    Read("torch._utils:_rebuild_wrapper_subclass"),
    Read("torch.utils._pytree:SUPPORTED_SERIALIZED_TYPES"),
    Read("torch.utils._sympy.numbers:int_oo", releases=Releases("2.5")),
)
