"""The targets and changes that the patches of several layers have in common."""

from .._patching.changes import Patch, Releases, Wrap

SUPPORTED = Releases("2.3")

AOT = "iree.turbine.aot"
TRACE = "torch.export._trace"
PROGRAM = "torch.export.exported_program:ExportedProgram"
SHAPES = "torch.fx.experimental.symbolic_shapes"
EXPORT = (
    Wrap(f"{TRACE}:_export", "_specs.export.pipeline:export"),
    Wrap(f"{TRACE}:_export_for_training", "_specs.export.pipeline:export", Releases("2.5", "2.10")),
)
DECOMPOSE = Wrap(f"{PROGRAM}.run_decompositions", "_calls.export.decomposing:decompose")
NEW_PROGRAM = Wrap(f"{PROGRAM}.__init__", "_specs.programs.registry:complete_first")


def in_export(id: str, releases: Releases, reason: str, upstream: str | None = None) -> Patch:
    """Return a patch whose fix is a step of the one wrapper of export."""
    return Patch(id, releases, reason, EXPORT, upstream)
