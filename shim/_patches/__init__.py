"""The table of patches, in a file for each layer. Gating, `status`, the manual and tests read it.

A patch names the changes that it needs as strings, so reading the table imports no torch. Patches
may share a change, such as the one wrapper of export, whose steps each name their own patch.
"""

from .._patching.changes import Releases
from .._patching.patcher import Patcher
from .._patching.table import Layer, Table
from .shared import SUPPORTED

VERSION = "0.4.0"  # the shim's own
NEWEST_TESTED = "2.16"  # `python -m matrix` raises it when a newer release passes

NOTES = {
    Releases("2.3", "2.7"): "export is strict by default here and not from 2.8: pass `strict`",
    Releases("2.8"): "export is not strict by default here and was up to 2.7: pass `strict`",
}

LAYERS = (
    Layer("specs"),
    Layer("calls", needs=("specs",), export="_calls.export.joining:RecordedExport"),
    Layer("files", needs=("specs",)),
    Layer("ranks", needs=("specs", "calls"), export="_ranks.trace.sharded:RankExport"),
    Layer("iree", needs=("specs", "calls")),
)

TABLE = Table(LAYERS, __name__)
patcher = Patcher(TABLE, SUPPORTED, __name__.rpartition(".")[0], NEWEST_TESTED)
is_in_force = patcher.is_in_force
