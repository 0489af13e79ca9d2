"""The hooks through which a trace reaches its `Capture`, and the answers that they forgive.

Each wraps a named function of torch, as a row of the table. What none of them forgives is required,
so an answer that comes by a new route makes the contract refuse too much, and never too little.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils import _pytree as pytree

from ... import _compat
from . import code, dtypes, functions, internals, shape_env
from .capture import Capture, of_this_thread, running
from .dtypes import Recorded
from .functions import INDEXING, SAME_VALUES, VIEW_OR_COPY
from .lines import current_line, frames_of_the_model
from .operations import TracedCall
from .provenance import Read, storages_in, tensors_in
from .shape_env import Answer

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

_Result = TypeVar("_Result")
_Position = tuple[CodeType, int | None]  # some code, and the offset of its running instruction
# These return their input itself if it has the right layout already.
_RETURN_SELF = ("contiguous", "ravel", "to")
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


# The places at which torch answers a question about sizes.


def evaluate(
    ask: Callable[..., Any], env: ShapeEnv, orig_expr: object, *args: object, **kwargs: object
) -> object:
    """Note the answer that `ShapeEnv` gives to a question, and the symbols that it has fixed."""
    capture = of_this_thread()
    if capture is None:
        return _evaluate_in_another_thread(ask, env, orig_expr, *args, **kwargs)
    if capture.is_answering:
        return ask(env, orig_expr, *args, **kwargs)
    capture.is_answering = True
    known = len(env.replacements)
    try:
        value = code.unwatched(ask, env, orig_expr, *args, **kwargs)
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


def _evaluate_in_another_thread(
    ask: Callable[..., Any], env: ShapeEnv, question: object, /, *args: object, **kwargs: object
) -> object:
    """Require an answer that is given in a thread which the model has started.

    Nothing is forgiven there. A contract passes over answers about the sizes of other traces.
    """
    value = ask(env, question, *args, **kwargs)
    if shape_env.is_answer(question, value):
        for capture in list(running):
            capture.require(Answer(env, question, value))
    return value


def evaluate_statically(
    ask: Callable[..., Any], env: ShapeEnv, expr: object, **options: object
) -> object:
    """Note an answer that `ShapeEnv` finds without adding a guard."""
    # Torch is only reading the example's value here, and promises that nothing depends on it.
    if options.get("compute_hint"):
        return ask(env, expr, **options)
    return evaluate(ask, env, expr, **options)


def guess(ask: Callable[..., Any], question: object, default: bool) -> object:
    """Note torch's guess: under `backed_size_oblivious` it gives a default for the unproven."""
    value = ask(question, default)
    capture = of_this_thread()
    if capture and isinstance(question, torch.SymBool) and _compat.traces_small_sizes():
        capture.note(shape_env.guessed(question, value))
    return value


# Operators. They run again at the call, and a replay checks the shapes of their results.


def dispatch(
    run: Callable[..., Any],
    mode: object,
    func: object,
    types: object,
    args: object = (),
    *rest: object,
) -> object:
    """Forgive what an operator asks while it runs on fake tensors, and keep the call to replay."""
    capture = of_this_thread()
    if capture is None or capture.is_dispatching:
        return run(mode, func, types, args, *rest)
    _note_accesses(capture, func, args, *rest)
    capture.is_dispatching = True
    mark = capture.enter()
    try:
        result = run(mode, func, types, args, *rest)
        if _has_only_tensors(result) and isinstance(func, _compat.OpOverload):
            capture.forgive(mark)
            capture.calls.append(TracedCall(func, args, (rest and rest[0]) or {}, result, ""))
        return result
    finally:
        capture.is_dispatching = False
        capture.leave()


def record_operator(record: Callable[..., Any], mode: Any, func: Any, *rest: object) -> object:
    """Forgive an operator that is recorded whole. In a decomposed one, answers shape the graph."""
    capture = of_this_thread()
    if capture is None:
        return record(mode, func, *rest)
    nodes = mode.tracer.graph.nodes
    mark = capture.enter()
    try:
        last = next(iter(reversed(nodes)), None)
        result = record(mode, func, *rest)
        added = itertools.takewhile(lambda node: node is not last, reversed(nodes))
        operators = [node.target for node in added if _computes_tensors(node.target)]
        if operators == [func] and _has_only_tensors(result):
            capture.forgive(mark)
            capture.recorded.append(Recorded(func, rest))
        return result
    finally:
        capture.leave()


def run_dynamo_node(
    run: Callable[..., Any], tracer: Any, node: torch.fx.Node, *rest: object
) -> object:
    """Forgive the answers of a node of dynamo's graph, unless the node is erased.

    Export traces dynamo's graph again, and the answers of a node in it are judged then.
    """
    capture = of_this_thread()
    if capture is None:
        return run(tracer, node, *rest)
    arguments = node.args, node.kwargs
    if functions.reads_a_layout(node.target):
        capture.layouts.note_read(arguments, current_line())
    capture.dynamo_graphs.add(node.graph)
    mark = capture.enter()
    try:
        result = run(tracer, node, *rest)
        if _has_only_tensors(result):
            answers = capture.forgive_unless_erased(mark, node)
            name = _compat.name_of_function(node.target)
            name = name if node.op == "call_method" else functions.own_name(node.target)
            if name in _RETURN_SELF and _is_view_or_copy(name, arguments):
                running = _interpreted_code(tracer.current_tx)
                _note_may_be_self(capture, name, arguments, answers, running)
            _note_call(capture, name, arguments, result, answers)
        return result
    finally:
        capture.leave()


def erase_node(erase: Callable[..., Any], graph: torch.fx.Graph, to_erase: torch.fx.Node) -> object:
    """Keep the call of a node that is erased, since the model may have read its shape."""
    capture = of_this_thread()
    if capture and to_erase not in capture.erased:
        capture.erased[to_erase] = TracedCall.of(to_erase)  # erasing clears its arguments
    return erase(graph, to_erase)


def _has_only_tensors(result: object) -> bool:
    if not isinstance(result, list | tuple):
        return isinstance(result, torch.Tensor)
    leaves = [each for each in pytree.tree_leaves(result) if each is not None]
    return bool(leaves) and all(isinstance(each, torch.Tensor) for each in leaves)


def _computes_tensors(target: object) -> bool:
    return isinstance(target, _compat.OpOverload) and not str(target).startswith("aten.sym_")


def functionalize(
    run: Callable[..., Any],
    mode: object,
    func: object,
    types: object,
    *rest: object,
    **named: object,
) -> object:
    """Note a write before torch turns it into an operator that writes nothing."""
    capture = of_this_thread()
    if capture:
        _note_accesses(capture, func, *rest, **named)
    return run(mode, func, types, *rest, **named)


def _note_accesses(capture: Capture, func: object, args: Any = (), kwargs: Any = None) -> None:
    """Note the tensors that an operator writes to, and those that it reads."""
    if isinstance(func, _compat.OpOverload) and _compat.schema_of(func).is_mutable:
        for position, each in enumerate(_compat.schema_of(func).arguments):
            if each.alias_info and each.alias_info.is_write:
                written = args[position] if position < len(args) else kwargs.get(each.name)
                capture.layouts.note_write(written)
    capture.layouts.note_use((args, kwargs))


# Functions, and the layouts of their results.


def call_function(
    run: Callable[..., Any],
    mode: object,
    func: object,
    types: object,
    *rest: object,
    **named: object,
) -> object:
    """Watch a call of one of torch's functions, unless dynamo is tracing it."""
    capture = None if torch.compiler.is_dynamo_compiling() else of_this_thread()
    if capture is None:
        return run(mode, func, types, *rest, **named)
    return code.unwatched(_watcher(), capture, run, mode, func, types, *rest, **named)


@functools.cache
def _watcher() -> Callable[..., Any]:
    """Return `_watch_function` hidden from dynamo, which would compile it within `cond`."""
    return _compat.outside_dynamo(_watch_function)


def _watch_function(
    capture: Capture,
    run: Callable[..., Any],
    mode: object,
    func: object,
    types: object,
    /,
    *rest: object,
    **named: object,
) -> object:
    """Run a function. Forgive its answers if it is listed as harmless, and note its layout."""
    name = functions.own_name(func)
    arguments = (rest, named)
    _note_layout_read(capture, func, arguments)
    _note_data_assignment(capture, func, arguments)
    if name == "type" and len(pytree.tree_leaves(arguments)) == 1:
        name = "dtype"  # without an argument it tells the dtype, and casts nothing
    attribute = name or _compat.name_of_function(func)
    if attribute in dtypes.TELL and internals.is_asked_by_the_model(or_by_dynamo=False):
        _note_dtype_read(capture, attribute, arguments)
    capture.layouts.note_use(arguments)
    known = len(capture.forgiven)
    capture.recorded.clear()
    is_listed = name in VIEW_OR_COPY or name in SAME_VALUES or name in INDEXING
    if is_listed or _compat.is_pointwise(name):
        mark = capture.enter()
        try:
            result = run(mode, func, types, *rest, **named)
            if name in INDEXING:
                capture.forgive(mark, shape_env.denies_an_equality)
            elif _has_only_tensors(result):
                capture.forgive(mark)
        finally:
            capture.leave()
    else:
        result = run(mode, func, types, *rest, **named)
    if dtypes.is_fixed_by(name, arguments, capture.recorded):
        _note_dtype_read(capture, "dtype", arguments)
    if isinstance(result, torch.Tensor | list | tuple) and type(result) is not torch.Size:
        answers = capture.forgiven[known:]
        if _is_view_or_copy(name, arguments):
            # If the function is itself in the graph, it chooses again at the call.
            if name not in [_compat.name_of_function(x.operator) for x in capture.recorded[-1:]]:
                # Torch may have found out when it made the view, and then does not ask again.
                asked = answers or capture.layouts.answers_of_views(arguments)
                choosing = _choosing(name, arguments, result, asked)
                capture.layouts.note_view_or_copy(arguments, result, choosing, current_line())
            if name in _RETURN_SELF:
                _note_may_be_self(capture, name, arguments, answers, _running_code())
        _note_call(capture, name, arguments, result, answers)
    return result


def _is_view_or_copy(name: str, arguments: object) -> bool:
    return name in VIEW_OR_COPY or (name == "to" and _names_a_memory_format(arguments))


def _choosing(
    name: str, arguments: object, result: object, answers: Sequence[Answer]
) -> Sequence[Answer]:
    """Return the answers that may have chosen the layout of a function's result.

    A reshape that gave a view would give one too where more sizes or strides are equal.
    """
    if name in VIEW_OR_COPY and set(storages_in(result)) <= set(storages_in(arguments)):
        return [each for each in answers if not shape_env.denies_an_equality(each)]
    return answers if name in functions.CHOOSE_A_LAYOUT else ()


def _names_a_memory_format(arguments: object) -> bool:
    formats = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.memory_format)]
    return any(each is not torch.preserve_format for each in formats)


def _note_call(
    capture: Capture, name: str, arguments: object, result: object, answers: Sequence[Answer]
) -> None:
    with torch._C.DisableTorchFunction():
        capture.dtypes.note_call(name, arguments, result)
    is_packed = name == "contiguous" and not _names_a_memory_format(arguments)
    capture.layouts.note_call(
        arguments,
        result,
        answers,
        choosing=_choosing(name, arguments, result, answers),
        is_contiguous=is_packed or name in functions.GIVE_CONTIGUOUS,
    )


def _note_may_be_self(
    capture: Capture,
    name: str,
    arguments: object,
    answers: Sequence[Answer],
    running: list[_Position],
) -> None:
    """Note a call of which the model could ask `x.contiguous() is x`."""
    if not (running and code.calls_on_a_result(*running[0], name)):
        codes = [each for each, _ in running]
        capture.layouts.note_may_be_self(arguments, current_line(), answers, codes)


def _running_code() -> list[_Position]:
    return [(frame.f_code, frame.f_lasti) for frame in frames_of_the_model()]


def _interpreted_code(tx: Any) -> list[_Position]:
    found = []
    while tx is not None:
        found.append((tx.f_code, tx.current_instruction.offset))
        tx = getattr(tx, "parent", None)
    return found


class _FunctionMode(torch.overrides.TorchFunctionMode):
    """Sends each call of a function through `call_function`."""

    def __torch_function__(
        self, func: object, types: object, args: object = (), kwargs: object = None
    ) -> object:
        return call_function(_pass_on, self, func, types, args, kwargs or {})


def _pass_on(
    mode: object,
    func: Callable[..., Any],
    types: object,
    args: Sequence[object],
    kwargs: dict[str, object],
) -> object:
    return func(*args, **kwargs)


def run_model(trace: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Watch the code that a tracer runs. On 2.3 add a function mode, since it has none to hook."""
    capture = of_this_thread()
    with ExitStack() as stack:
        if capture and not internals.HAS_FUNCTION_MODE:
            stack.enter_context(_FunctionMode())
        if capture and capture.runs_the_model:
            stack.enter_context(capture.code.watching())
        return trace(*args, **kwargs)


def interpret_code(init: Callable[..., Any], tx: Any, /, *args: object, **kwargs: object) -> None:
    """Note a function that dynamo begins to interpret."""
    init(tx, *args, **kwargs)
    capture = of_this_thread()
    if capture and code.is_of_the_model(tx.f_code):
        callers = [each for each, _ in _interpreted_code(_interpreting(tx))]
        capture.code.note(tx.f_code, callers, tx.f_globals)


def _interpreting(tx: Any) -> object:
    """Return the interpreter that calls a new one. Early releases have none for the first."""
    with suppress(AttributeError, IndexError):
        return tx.output.current_tx
    return None


def interpret_side_effect(
    check: Callable[..., Any], effects: object, item: Any, /, *args: object, **kwargs: object
) -> object:
    """Note that dynamo changes an object. One that has a source was there before the call."""
    capture = of_this_thread()
    if capture and item.source is not None:
        capture.code.has_side_effects = True
    return check(effects, item, *args, **kwargs)


def interpret_method(
    call: Callable[..., Any], self: Any, tx: object, name: str, *rest: object, **named: object
) -> object:
    """Note a read of a layout or a dtype that dynamo answers itself, and leaves no node for."""
    capture = of_this_thread()
    if capture and functions.reads_a_layout(name):
        capture.layouts.note_read(self.as_proxy().node, current_line())
    if capture and (name in dtypes.TELL or (name == "type" and not any(rest))):
        _note_dtype_read(capture, name, self.as_proxy().node)
    return call(self, tx, name, *rest, **named)


def interpret_dtype(read: Callable[..., Any], self: Any, tx: object) -> object:
    """Note that dynamo answers `x.dtype`."""
    capture = of_this_thread()
    if capture:
        _note_dtype_read(capture, "dtype", self.as_proxy().node)
    return read(self, tx)


def interpret_function(
    call: Callable[..., Any], self: Any, tx: object, args: Any, kwargs: object
) -> object:
    """Note that dynamo answers a function such as `torch.is_floating_point`."""
    capture = of_this_thread()
    name = _compat.name_of_function(self.value)
    if capture and name in dtypes.TELL:
        proxies = [each.as_proxy() for each in args]
        _note_dtype_read(capture, name, [getattr(each, "node", None) for each in proxies])
    return call(self, tx, args, kwargs)


def wrap_functional(wrap: Callable[..., Any], x: torch.Tensor) -> object:
    """Note that a functional tensor stands for a fake one, though it has a storage of its own."""
    wrapper = wrap(x)
    capture = of_this_thread()
    if capture:
        capture.dtypes.note_wrapper(wrapper, x)
        capture.layouts.note_call(x, wrapper, (), choosing=(), is_contiguous=False)
    return wrapper


def _note_dtype_read(capture: Capture, name: str, tensors: object) -> None:
    capture.dtypes.note_read(tensors, Read(name not in dtypes.TELL_THE_KIND, current_line()))


def _note_data_assignment(capture: Capture, function: object, arguments: object) -> None:
    if getattr(function, "__name__", "") == "__set__" and function == _SET_DATA:
        old, *_, new = tensors_in(arguments)
        if storages_in(old) != storages_in(new):
            capture.data_assignments.append((old, current_line()))


def _note_layout_read(capture: Capture, function: object, arguments: object) -> None:
    is_read = not capture.depth and functions.reads_a_layout(function)
    if is_read and not internals.is_asked_by_dtensor():
        capture.layouts.note_read(arguments, current_line())


# The tracer's own work, on which no recorded operator depends.


def discarding_guards(
    function: Callable[..., _Result], /, *args: object, **kwargs: object
) -> _Result:
    """Run a function that decides nothing about the graph, and keep none of its guards."""
    capture = of_this_thread()
    if capture is None:
        return function(*args, **kwargs)
    mark = capture.enter()
    try:
        result = code.unwatched(function, *args, **kwargs)
        capture.forgive_all(mark)
        return result
    finally:
        capture.leave()


def make_dry_run(
    make: Callable[..., Any], /, *args: object, **kwargs: object
) -> Callable[..., object]:
    """Forgive the run in which torch only learns what the model writes to."""
    return functools.partial(discarding_guards, make(*args, **kwargs))


def call_module(
    call: Callable[..., Any], module: object, /, *args: object, **kwargs: object
) -> object:
    """Forgive the run in which dynamo only matches its graph's results with the model's."""
    capture = of_this_thread()
    graph = module.graph if isinstance(module, torch.fx.GraphModule) else None
    if capture and graph in capture.dynamo_graphs:
        return discarding_guards(call, module, *args, **kwargs)
    return call(module, *args, **kwargs)


def find_user_frame(find: Callable[..., Any]) -> FrameType | None:
    """Return the nearest frame outside torch and the shim. Torch words advice by its locals."""
    frame: FrameType | None = sys._getframe()
    folders = _compat.TORCH_FOLDER, _compat.SHIM_FOLDER
    while frame and frame.f_code.co_filename.startswith(folders):
        frame = frame.f_back
    return frame


def _hide_from_dynamo() -> None:
    """Keep dynamo from compiling the hooks, which are called while it watches for new frames."""
    own = [x for x in globals().values() if inspect.isfunction(x) and x.__module__ == __name__]
    _compat.never_compile(*(each.__code__ for each in own))


_hide_from_dynamo()
