"""Let an operator through only if it has been measured right. Decompose or refuse any other."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

from iree.compiler import ir
from iree.turbine import aot
from torch.export import ExportedProgram
from torch.fx import Node

from ... import _compat
from ..._calls.graph.editing import Emitter, Replacement
from ..._calls.graph.nodes import NodeInfo, value_of
from ..._calls.graph.programs import Graphs
from ..._compat import Operator
from ..._errors import CompileWarning
from ..._patches import is_in_force
from ..._patches.steps import step
from ..._progress import log
from ..errors import LoweringError
from . import internals, measured
from .experts import is_grouped_product
from .measured import FAILS, RIGHT, UNTRIED, WRONG
from .rules import Rule, aten, overloads_of, rule
from .spellings.indexing import as_slices
from .value_checks import CHECK

_SPLITS = overloads_of("chunk split split_with_sizes unbind")
# These pass the sweep, but IREE fails or is wrong on other calls of them.
_WITH_FAULTS_BEYOND_THE_SAMPLES = {aten.conv1d.padding, aten.log_softmax.int} | overloads_of(
    """adaptive_max_pool2d conv3d conv_transpose3d instance_norm poisson_nll_loss real
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d cosine_similarity
    celu elu selu stft einsum"""
)


def unless_measured(always: Rule) -> Rule:
    """Keep a rule for the calls that cannot go to IREE as they are."""

    @functools.wraps(always.rewrite)
    def rewrite(emit: Emitter, node: Node) -> Replacement | None:
        is_needed = NodeInfo(node).gives_tensors and not goes_as_it_is(node)
        return always.rewrite(emit, node) if is_needed else None

    return always._replace(rewrite=rewrite)


@rule("iree-operators")
def by_the_users_table(emit: Emitter, node: Node) -> Replacement | None:
    """Decompose an operator by what the user has put into turbine's table."""
    function = aot.current_aot_decompositions().get(node.target)
    is_users = function and not internals.is_torchs(function) and NodeInfo(node).gives_tensors
    return emit.trace(function) if is_users else None


@rule("iree-operators")
def as_torch_does(emit: Emitter, node: Node) -> Replacement | None:
    """Decompose an operator by its composite kernel, or by the decomposition that torch has."""
    operator = NodeInfo(node).target
    torchs = internals.composite_kernel(operator), internals.registered_decomposition(operator)
    for function in filter(None, torchs):
        try:
            with internals.without_onednn():
                return emit.trace(function)
        except Exception as error:  # many decompositions take only some arguments
            log.debug("cannot decompose %s: %s", operator, error)
    return None


def goes_as_it_is(node: Node) -> bool:
    """Return whether this use of an operator has been measured right without decomposing."""
    has_dynamic_sizes = len(node.all_input_nodes) > 1
    if node.target in _SPLITS and (has_dynamic_sizes or is_in_force("split-tensors")):
        return False
    if node.target is CHECK or is_grouped_product(node):
        return True
    if node.target in _WITH_FAULTS_BEYOND_THE_SAMPLES:
        return False
    if node.target is aten.pad.default and NodeInfo(node).arguments["mode"] != "constant":
        return False  # each mode is an operator of its own
    if node.target is aten.roll.default and not NodeInfo(node).arguments["dims"]:
        return False
    if node.target is aten.matmul.default and any(value_of(x).dim() == 1 for x in node.args):
        return False  # IREE lacks the products of a vector and a batch
    return is_known(node) and measured.of(node).is_right_for(measured.use_of(node))


@step("wrong-operators")
def judge(program: ExportedProgram) -> None:
    """Refuse or warn of each operator that is still there, and has not been measured right."""
    doubtful: dict[object, str] = {}
    for node in Graphs(program).calls():
        info = NodeInfo(node)
        is_torchs = info.namespace in ("aten", "prims")
        if (
            not (is_torchs and info.gives_tensors)
            or node.target is CHECK
            or is_grouped_product(node)
        ):
            continue
        outcome = measured.of(node).on_installed_release()
        at_static_sizes = measured.of(node, "static").on_installed_release()
        if outcome == WRONG:
            sizes = measured.sizes_of(node)
            raise LoweringError.of(f"it computes {info} wrongly, with {sizes} sizes")
        if not is_known(node) or (outcome in (FAILS, UNTRIED) and at_static_sizes == FAILS):
            raise LoweringError.of(f"it cannot take {info}")
        if outcome != RIGHT:
            doubtful.setdefault(node.target, str(info))
    if doubtful:
        warnings.warn(
            "\n  ".join(["IREE has not been measured right for these calls", *doubtful.values()]),
            CompileWarning,
            stacklevel=_compat.frames_to_caller(),
        )


def is_known(node: Node) -> bool:
    """Return whether the installed IREE has heard of the operator at all."""
    if node.target in internals.RENAMED_BY_IREE:
        return True
    name = f"torch.{node.target}".removesuffix(".default")
    return bool(ir.Context.current.is_registered_operation(name))


def with_splits_as_slices(current_table: Callable[..., Any]) -> dict[Operator, Callable[..., Any]]:
    """Turbine's table of decompositions, with ours for `split_with_sizes` in place of torch's."""
    table: dict[Operator, Callable[..., Any]] = current_table()
    split = aten.split_with_sizes.default
    if split in table and internals.is_torchs(table[split]):
        return table | {split: as_slices}
    return table
