"""The patches for ONNX and AOTInductor."""

from .._patching.changes import Patch, Releases, Wrap

_ONNX = "torch.onnx._internal.exporter"
_MAKE_PACKAGE = Wrap(
    "torch._inductor.compile_fx:_aoti_flatten_inputs", "_adapters.inductor:write_settings"
)
_CALL_PACKAGE = tuple(
    Wrap(f"{module}:AOTICompiledModel.__call__", "_adapters.inductor:call_package", releases)
    for module, releases in [
        ("torch._inductor.package.package", Releases("2.6", "2.7")),
        ("torch.export.pt2_archive._package", Releases("2.8")),
    ]
)

PATCHES = (
    Patch(
        "onnx-refusals",
        Releases("2.5"),
        "The ONNX exporter buries a refusal, or falls back to a static model.",
        (
            Wrap(
                f"{_ONNX}._capture_strategies:CaptureStrategy.__call__",
                "_adapters.onnx:raise_refusal",
            ),
        ),
        upstream="https://github.com/pytorch/pytorch/pull/148627",
    ),
    Patch(
        "onnx-axis-names",
        Releases("2.7"),
        "The ONNX exporter names axes in the order of the spec, not in that of the inputs.",
        (Wrap(f"{_ONNX}._compat:export_compat", "_adapters.onnx:spell_out_spec"),),
        upstream="https://github.com/pytorch/pytorch/pull/146321",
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
