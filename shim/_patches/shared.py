"""The targets and changes that the patches of several subjects have in common."""

from .._patching.changes import Releases, Wrap

SUPPORTED = Releases("2.3")

TRACE = "torch.export._trace"
PROGRAM = "torch.export.exported_program:ExportedProgram"
SHAPES = "torch.fx.experimental.symbolic_shapes"
EXPORT = (
    Wrap(f"{TRACE}:_export", "_export.pipeline:export"),
    Wrap(f"{TRACE}:_export_for_training", "_export.pipeline:export", Releases("2.5", "2.10")),
)
DECOMPOSE = Wrap(f"{PROGRAM}.run_decompositions", "_export.decomposing:decompose")
NEW_PROGRAM = Wrap(f"{PROGRAM}.__init__", "_program.registry:complete_first")
