"""The hooks through which a trace reaches its `Capture`, and the answers that they forgive.

Each wraps a named function of torch, as a row of the table. What none of them forgives binds, so
an answer that comes by a new route makes the contract refuse too much, and never too little.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _torch
from .._torch import Original
from . import shape_env
from .capture import Capture, current
from .lines import current_line
from .operations import Call
from .shape_env import Answer

# The layout decides whether these give a view or a copy, which only a write tells apart.
_VIEW_OR_COPY = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
# These ask about layout and broadcasting, to choose among ways that compute the same values.
_SAME_VALUES = frozenset(
    """to type_as unflatten view view_as dropout embedding
    addmm baddbmm bmm einsum linear matmul __matmul__ conv1d conv2d conv3d
    batch_norm group_norm layer_norm rms_norm softmax log_softmax
    scaled_dot_product_attention multi_head_attention_forward""".split()  # noqa: SIM905
)
# These leave a slice out if it ends where its axis does. After a no, the slice is recorded.
_INDEXING = ("__getitem__", "__setitem__")
_IN_PLACE = re.compile(r"[a-z]\w*_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or|.shift)__")


# Where answers are given.


def evaluate(ask: Original, env: Any, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
    capture = current.get()
    if capture is None or capture.is_answering:
        return ask(env, orig_expr, *args, **kwargs)
    capture.is_answering, known = True, len(env.replacements)
    try:
        value = ask(env, orig_expr, *args, **kwargs)
    finally:
        capture.is_answering = False
    if shape_env.is_answer(orig_expr, value):
        capture.note(Answer(env, orig_expr, value))
    if len(env.replacements) > known:
        line = current_line()
        for symbol, fixed in shape_env.replacements_since(env, known):
            capture.replaced[symbol] = line
            capture.fixed |= dict.fromkeys(fixed, line)
    return value


def evaluate_statically(ask: Original, env: Any, expr: Any, **options: Any) -> Any:
    if options.get("compute_hint"):  # the example's value, on which nothing may depend
        return ask(env, expr, **options)
    return evaluate(ask, env, expr, **options)


def guess(ask: Original, question: Any, default: bool) -> Any:
    """Under `backed_size_oblivious`, torch gives the default for whatever it cannot prove."""
    value = ask(question, default)
    capture = current.get()
    if capture and isinstance(question, torch.SymBool) and _torch.traces_small_sizes():
        capture.note(shape_env.guessed(question, value))
    return value


def _compare(relation: str, compare: Original, left: torch.SymInt, right: Any) -> Any:
    result = compare(left, right)
    if (capture := current.get()) and (answer := shape_env.folded(left, relation, right, result)):
        capture.note(answer)
    return result


compare_eq, compare_ne, compare_lt, compare_le, compare_gt, compare_ge = (
    functools.partial(_compare, relation) for relation in ("==", "!=", "<", "<=", ">", ">=")
)


# Operators. They run again at the call, and a replay checks the shapes of their results.


def dispatch(run: Original, mode: Any, func: Any, types: Any, args: Any = (), *rest: Any) -> Any:
    capture = current.get()
    if capture is None or capture.is_dispatching:
        return run(mode, func, types, args, *rest)
    capture.is_dispatching, mark = True, capture.enter()
    try:
        result = run(mode, func, types, args, *rest)
        if _has_only_tensors(result) and isinstance(func, _torch.OpOverload):
            capture.forgive(mark)
            capture.calls.append(Call(func, args, (rest and rest[0]) or {}, result, ""))
        return result
    finally:
        capture.is_dispatching = False
        capture.leave()


def record_operator(record: Original, mode: Any, func: Any, *rest: Any) -> Any:
    """Not one that the tracer decomposes, since its answers choose what is recorded."""
    if (capture := current.get()) is None:
        return record(mode, func, *rest)
    nodes, mark = mode.tracer.graph.nodes, capture.enter()
    try:
        last = next(iter(reversed(nodes)), None)
        result = record(mode, func, *rest)
        added = itertools.takewhile(lambda node: node is not last, reversed(nodes))
        operators = [node.target for node in added if _computes_tensors(node.target)]
        if operators == [func] and _has_only_tensors(result):
            capture.forgive(mark)
            capture.last_recorded = func
        return result
    finally:
        capture.leave()


def run_dynamo_node(run: Original, tracer: Any, node: torch.fx.Node, *rest: Any) -> Any:
    """Export traces dynamo's graph again, and the answers of a node in it are judged then."""
    if (capture := current.get()) is None:
        return run(tracer, node, *rest)
    _note_layout_read(capture, node.target)
    capture.dynamo_graphs.add(node.graph)
    mark = capture.enter()
    try:
        result = run(tracer, node, *rest)
        if _has_only_tensors(result):
            capture.forgive_unless_erased(mark, node)
        return result
    finally:
        capture.leave()


def erase_node(erase: Original, graph: torch.fx.Graph, to_erase: torch.fx.Node) -> Any:
    if (capture := current.get()) and to_erase not in capture.erased:
        capture.erased[to_erase] = Call.of(to_erase)  # erasing clears its arguments
    return erase(graph, to_erase)


def _has_only_tensors(result: Any) -> bool:
    if not isinstance(result, list | tuple):
        return isinstance(result, torch.Tensor)
    leaves = [each for each in pytree.tree_leaves(result) if each is not None]
    return bool(leaves) and all(isinstance(each, torch.Tensor) for each in leaves)


def _computes_tensors(target: Any) -> bool:
    return isinstance(target, _torch.OpOverload) and not target.__name__.startswith("sym_")


# Layout.


def call_function(run: Original, mode: Any, func: Any, types: Any, *rest: Any, **named: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or (capture := current.get()) is None:
        return run(mode, func, types, *rest, **named)
    return _watcher()(capture, run, mode, func, types, *rest, **named)


@functools.cache
def _watcher() -> Original:
    """Within `cond`, dynamo would compile it as if it were the model's."""
    return _torch.outside_dynamo(_watch_function)


def _watch_function(
    capture: Capture, run: Original, mode: Any, func: Any, types: Any, /, *rest: Any, **named: Any
) -> Any:
    name = _torch.name_of_function(func)
    _note_layout_read(capture, name)
    capture.hides_writes |= name in _torch.DETACHES_VERSION
    if not _torch.COUNTS_TRACED_WRITES and _IN_PLACE.fullmatch(name):
        for written in filter(torch.is_tensor, pytree.tree_leaves(rest)[:1]):
            capture.note_write(written)
    is_listed = name in _VIEW_OR_COPY or name in _SAME_VALUES or name in _INDEXING
    if not (is_listed or _torch.is_pointwise(name)):
        return run(mode, func, types, *rest, **named)
    capture.last_recorded, mark = None, capture.enter()
    try:
        result = run(mode, func, types, *rest, **named)
        if name in _INDEXING:
            capture.forgive_some(mark, shape_env.denies_an_equality)
        elif _has_only_tensors(result):
            capture.forgive(mark)
            # If the function is itself in the graph, it chooses again at the call.
            if name in _VIEW_OR_COPY and name != _torch.name_of_function(capture.last_recorded):
                capture.note_view_or_copy(pytree.tree_leaves((rest, named, result)))
        return result
    finally:
        capture.leave()


class _FunctionMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_function(_pass_on, self, func, types, args, kwargs or {})


def _pass_on(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def add_function_mode(trace: Original, /, *args: Any, **kwargs: Any) -> Any:
    """For a release whose tracer has none to hook."""
    if current.get() is None:
        return trace(*args, **kwargs)
    with _FunctionMode():
        return trace(*args, **kwargs)


def interpret_method(
    call: Original, self: Any, tx: Any, name: str, *rest: Any, **named: Any
) -> Any:
    """Dynamo answers `is_contiguous` and `stride` itself, and leaves no node for them."""
    if capture := current.get():
        _note_layout_read(capture, name)
    return call(self, tx, name, *rest, **named)


def _note_layout_read(capture: Capture, function: Any) -> None:
    is_first = not capture.depth and capture.layout_read_at is None
    if is_first and _torch.reads_layout(function) and not _torch.is_asked_by_dtensor():
        capture.layout_read_at = current_line()


# The tracer's own work, on which no recorded operator depends.


def keep_records(function: Original, /, *args: Any, **kwargs: Any) -> Any:
    if (capture := current.get()) is None:
        return function(*args, **kwargs)
    mark = capture.enter()
    try:
        result = function(*args, **kwargs)
        capture.forgive(mark)
        return result
    finally:
        capture.leave()


def make_dry_run(make: Original, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Torch runs the model once to learn what it writes to, and then again to record it."""
    return functools.partial(keep_records, make(*args, **kwargs))


def call_module(call: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo's export runs its finished graph once, to match the results with the model's."""
    capture = current.get()
    if (
        capture
        and isinstance(module, torch.fx.GraphModule)
        and module.graph in capture.dynamo_graphs
    ):
        return keep_records(call, module, *args, **kwargs)
    return call(module, *args, **kwargs)


def find_user_frame(find: Original) -> FrameType | None:
    """Torch words its advice with the locals of the nearest frame that is not its own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((_torch.TORCH_FOLDER, _torch.SHIM_FOLDER)):
        frame = frame.f_back
    return frame
