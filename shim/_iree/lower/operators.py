"""Let an operator through only if it has been measured right. Decompose or refuse any other."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence

from iree.compiler import ir
from iree.turbine import aot
from torch.fx import Node

from ... import _compat
from ..._compat import Operator, Original
from ..._errors import CompileWarning, LoweringError
from ..._graph.editing import Emitter, Replacement, aten, gives_tensors, value_of
from ..._patches import mends
from ..._sizes.lines import described
from . import internals, measured
from .measured import FAILS, RIGHT, UNTRIED, WRONG
from .rules import overloads_of, rule
from .spellings import SPELLINGS
from .spellings.indexing import as_slices

_log = logging.getLogger("shim")
_SPLITS = overloads_of("chunk split split_with_sizes unbind")
# IREE fails on some of their calls that the sweep does not make, or is wrong there.
_WITH_FAULTS_BEYOND_THE_SAMPLES = {aten.conv1d.padding, aten.log_softmax.int} | overloads_of(
    """adaptive_max_pool2d conv3d conv_transpose3d instance_norm poisson_nll_loss real
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d"""
)


@rule("iree-operators")
def decompose(emit: Emitter, node: Node) -> Replacement | None:
    """Decompose an operator by the user's own table, by a spelling of ours, or as torch does."""
    if not gives_tensors(node) or goes_as_it_is(node):
        return None
    operator = _compat.target_of(node)
    in_table = aot.current_aot_decompositions().get(operator)
    if in_table and not internals.is_torchs(in_table):
        return emit.trace(in_table)
    for each in SPELLINGS:
        replacement = each.rewrite(emit, node) if each.applies_to(node) else None
        if replacement is not None:
            return replacement
    torchs = internals.composite_kernel(operator), internals.registered_decomposition(operator)
    for function in filter(None, torchs):
        try:
            with internals.without_onednn():
                return emit.trace(function)
        except Exception as error:  # many of torch's are only for some arguments
            _log.debug("cannot decompose %s: %s", operator, error)
    return None


def goes_as_it_is(node: Node) -> bool:
    """Whether this use of an operator has been measured right, and needs no decomposition."""
    has_dynamic_sizes = len(node.all_input_nodes) > 1
    if node.target in _SPLITS and (has_dynamic_sizes or mends("split-tensors")):
        return False
    if node.target in _WITH_FAULTS_BEYOND_THE_SAMPLES:
        return False
    if node.target is aten.pad.default and _compat.arguments_of(node)["mode"] != "constant":
        return False  # each mode is an operator of its own
    if node.target is aten.matmul.default and value_of(node.args[0]).dim() == 1:
        return False  # IREE has no product of a vector and a batch
    return is_known(node) and measured.of(node).is_right_for(measured.use_of(node))


def judge(nodes: Sequence[Node]) -> None:
    """Refuse or warn of each operator that is still there, and has not been measured right."""
    doubtful: dict[object, str] = {}
    for node in filter(gives_tensors, nodes):
        if _compat.target_of(node).namespace not in ("aten", "prims"):
            continue
        outcome = measured.of(node).on_installed_release()
        at_static_sizes = measured.of(node, "static").on_installed_release()
        if outcome == WRONG:
            sizes = measured.sizes_of(node)
            raise LoweringError.of(f"it computes {described(node)} wrongly, with {sizes} sizes")
        if not is_known(node) or (outcome in (FAILS, UNTRIED) and at_static_sizes == FAILS):
            raise LoweringError.of(f"it cannot take {described(node)}")
        if outcome != RIGHT:
            doubtful.setdefault(node.target, described(node))
    if doubtful:
        warnings.warn(
            "\n  ".join(["IREE has not been measured right for these calls", *doubtful.values()]),
            CompileWarning,
            stacklevel=_compat.frames_to_caller(),
        )


def is_known(node: Node) -> bool:
    """Whether the installed IREE has heard of the operator at all."""
    if node.target in internals.RENAMED_BY_IREE:
        return True
    name = f"torch.{node.target}".removesuffix(".default")
    return bool(ir.Context.current.is_registered_operation(name))


def with_splits_as_slices(current_table: Original) -> dict[Operator, Original]:
    """Turbine's table of decompositions, with ours for `split_with_sizes` in place of torch's."""
    table: dict[Operator, Original] = current_table()
    split = aten.split_with_sizes.default
    if split in table and internals.is_torchs(table[split]):
        return table | {split: as_slices}
    return table
