"""The one wrapper of torch's export, and the steps that it takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.export import ExportedProgram

from ... import _compat
from ..._errors import CallError, StructureError, with_patch, with_torchs_words
from ..._patches import is_in_force, patcher
from ..._patches.steps import no_context, step, unchanged
from ..arguments.snapshot import preserved
from ..arguments.tree import refuse_too_large
from ..dynamic_shapes.infer import conformed
from ..dynamic_shapes.normalize import as_torch_wants, resolve, specs_of_leaves, spell_out_default
from ..programs import registry
from . import dims, examples, failures, forwards, guards, internals, module_paths, results
from .state import Export, Traced, current, export_class, one_at_a_time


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
        errors = []
        for attempt in request.attempts():
            try:
                program = trace_once(trace, attempt)
            except Exception as error:
                errors.append(failures.explained(attempt, error))
                if not attempt.may_pass_next_time(error):
                    errors = errors[-1:]
                    break
            else:
                _try_additional_inputs(request, dynamic_shapes, program)
                return program
        raise errors[0]


def trace_once(trace: Callable[..., Any], export: Export) -> ExportedProgram:
    """Make one attempt: trace the model, and give the program what torch has left out."""
    export.examples = examples.replacements(export)
    export.torch_dims = dims.for_torch(export)
    call = export.call.values(export.examples)
    spec = write_spec(export)
    with export.prepared(call), in_progress(export):
        traced = Traced(trace(export.model, *call, spec, **export.options), export.call)
    dims.settle(export, traced)
    guards.rename_inputs(export, traced)
    if export.is_strict:
        module_paths.normalise(traced.program, export.model)
    export.finish(traced)
    return traced.program


@step("spec-structure")
def _try_additional_inputs(export: Export, spec: Any, program: ExportedProgram) -> None:
    """Raise unless the program takes each further example, as torch would have."""
    if _compat.is_additional_inputs(spec):
        examples = conformed(export.model, export.call, spec)
        examples.verify(program)
        export.try_calls(program, _compat.examples_in(examples))


def read_call(
    model: torch.nn.Module, args: object, kwargs: object, spec: object, options: dict[str, Any]
) -> Export:
    """Bind the arguments, and align the spec with them."""
    registry.complete()
    is_strict = options.get("strict", True)
    cls = export_class()
    call = cls.bind(model, args, kwargs, is_strict)
    specs = {}
    if is_in_force("spec-structure"):
        spec = resolve(model, call, spec)
        specs = specs_of_leaves(call, spec)
    if _compat.is_compiled(model) and not is_strict:
        model = examples.uncompiled(model)
    return cls(model, call, spec, specs, options)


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
        raise with_patch(with_torchs_words(refusal, check), "spec-structure") from None


def write_spec(export: Export) -> Any:
    """Return the spec to give torch."""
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
        export.watch(stack)
        stack.enter_context(results.noted(export))
        stack.enter_context(_marks_kept(export))
        yield


@step("tensor-marks", otherwise=no_context)
def _marks_kept(export: Export) -> AbstractContextManager[object]:
    """Restore the marks that dynamo keeps on the example's tensors."""
    return preserved(node.value for node in export.call.tensors())
