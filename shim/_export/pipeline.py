"""The one wrapper of torch's export, and the steps that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._arguments.call import bind
from .._arguments.snapshot import preserved
from .._arguments.tree import refuse_too_large
from .._errors import CallError, StructureError, with_torchs_words
from .._parallel import collectives
from .._patches import is_in_force, patcher
from .._patches.steps import no_context, step, unchanged
from .._program import meta_weights, registry
from .._program.modules import check_of
from .._spec.infer import conformed
from .._spec.normalize import as_torch_wants, resolve, specs_of_leaves, spell_out_default
from . import (
    dims,
    examples,
    failures,
    forwards,
    guards,
    internals,
    leaks,
    module_paths,
    recording,
    results,
    sharded,
    single_hits,
    widening,
)
from .state import Export, Traced, current, one_at_a_time


def export(
    trace: Callable[..., Any],
    mod: torch.nn.Module,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> ExportedProgram:
    """Export a model. `trace` is torch's own entry."""
    outer = current.get()
    if outer and outer.model is mod:  # one entry of torch calls the other
        program: ExportedProgram = trace(mod, args, kwargs, dynamic_shapes, **options)
        return program

    is_strict = options.get("strict", True)
    with one_at_a_time(), forwards.like_a_method(mod, args, kwargs, is_strict=is_strict):
        patcher.run_probes()
        request = _read_or_refuse(mod, args, kwargs, dynamic_shapes, options)
        sharded.prepare(request)
        errors = []
        for widened in widening.candidates(request):
            attempt = request.attempt(widened)
            try:
                program = _trace_and_record(trace, attempt)
            except Exception as error:
                errors.append(failures.explained(attempt, error))
                if not widening.may_cause(error):
                    errors = errors[-1:]
                    break
            else:
                _try_additional_inputs(request, dynamic_shapes, program)
                return program
        raise errors[0]


def _trace_and_record(trace: Callable[..., Any], export: Export) -> ExportedProgram:
    """Make one attempt: trace the model, and give the program what torch has left out."""
    export.examples = examples.replacements(export)
    export.stand_ins = dims.stand_ins(export)
    call = export.call.values(export.examples)
    spec = write_spec(export)
    with meta_weights.traced_on(export.meta_device):
        sharded.trace_first(export, call)
        with in_progress(export):
            traced = Traced(trace(export.model, *call, spec, **export.options), export.call)
    dims.settle(export, traced)
    guards.rename_inputs(export, traced)
    if export.is_strict:
        module_paths.normalise(traced.program, export.model)
    single_hits.assert_several(traced.program, export.capture)
    widening.restore_example(export, traced)
    recording.record(export, traced)
    return traced.program


@step("spec-structure")
def _try_additional_inputs(export: Export, spec: Any, program: ExportedProgram) -> None:
    """Raise unless the program takes each further example, as torch would have."""
    if _compat.is_additional_inputs(spec):
        examples = conformed(export.model, export.call, spec)
        examples.verify(program)
        recording.try_calls(program, _compat.examples_in(examples))


def read_call(
    model: torch.nn.Module, args: object, kwargs: object, spec: object, options: dict[str, Any]
) -> Export:
    """Bind the arguments, and align the spec with them."""
    registry.complete()
    is_strict = options.get("strict", True)
    call = bind(model, args, kwargs)
    check = check_of(model)
    if check and isinstance(model, torch.fx.GraphModule):
        if is_strict:
            internals.show_graph_to_dynamo(model)
        # Torch traces a program's module by its graph, which skips our check, so repair the call
        # now.
        with suppress(StructureError):
            call = bind(model, *check.check(*call.values(), sizes=False))
    specs = {}
    if is_in_force("spec-structure"):
        spec = resolve(model, call, spec)
        specs = specs_of_leaves(call, spec)
    if _compat.is_compiled(model) and not is_strict:
        model = examples.uncompiled(model)
    return Export(model, call, spec, specs, options)


def _read_or_refuse(
    model: torch.nn.Module, args: object, kwargs: object, spec: object, options: dict[str, Any]
) -> Export:
    """Read the call. A refusal gets torch's own words too, since users match those."""
    # Torch's own check would walk all of an oversized spec or example, so refuse those first.
    refuse_too_large(spec, "dynamic_shapes")
    refuse_too_large((args, kwargs), "the example")
    try:
        return read_call(model, args, kwargs, spec, options)
    except StructureError as refusal:
        if spec is None or isinstance(refusal, CallError):  # torch's check needs a call that binds
            raise refusal from None
        check = functools.partial(internals.check_spec, model, args, kwargs, spec)
        raise with_torchs_words(refusal, check) from None


def write_spec(export: Export) -> Any:
    """The spec to give torch."""
    spec = export.spec
    if is_in_force("spec-structure"):
        spec = as_torch_wants(export.call, export.specs_for_torch(), like=spec)
    return _with_default(spec, export)


@step("default-spec", otherwise=unchanged)
def _with_default(spec: object, export: Export) -> object:
    return spell_out_default(export.call, spec)


@contextmanager
def in_progress(export: Export) -> Iterator[None]:
    """Put in place all that watches a trace, and all that tidies up after it."""
    with ExitStack() as stack:
        token = current.set(export)
        stack.callback(current.reset, token)
        stack.enter_context(export.capture.active())
        stack.enter_context(leaks.undone(export.model))
        stack.enter_context(results.noted(export))
        stack.enter_context(patcher.hooked("undeclared-views"))
        if not export.is_strict:
            stack.enter_context(collectives.recorded())
        if export.runs_its_hooks():
            watched = export.model, export.call, export.python_state
            stack.enter_context(export.changes.noted(*watched, knows_numbers=True))
        stack.enter_context(_marks_kept(export))
        yield


@step("tensor-marks", otherwise=no_context)
def _marks_kept(export: Export) -> AbstractContextManager[object]:
    """Restore the marks that dynamo keeps on the example's tensors."""
    return preserved(node.value for node in export.call.tensors())
