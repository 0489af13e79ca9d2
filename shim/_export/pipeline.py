"""The one wrapper of torch's export, and the steps that it takes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _compat
from .._arguments.call import bind
from .._arguments.snapshot import preserved
from .._arguments.tree import refuse_too_large
from .._compat import Original
from .._errors import CallError, StructureError, with_torchs_words
from .._parallel import collectives, local, place
from .._patches import mends, patcher
from .._program import registry
from .._program.modules import check_of
from .._sizes.capture import Capture
from .._spec.normalize import as_torch_wants, read, resolve, spell_out_default
from . import (
    dims,
    examples,
    failures,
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
from .changes import Changes
from .state import Export, Traced, current, one_at_a_time


def export(
    trace: Original,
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

    with one_at_a_time():
        patcher.run_probes()
        request = _read_or_refuse(mod, args, kwargs, dynamic_shapes, options.get("strict", True))
        if mends("data-parallel"):
            sharded.refuse_data_parallel(request.model)
        if mends("rank-record"):
            place.bind_inner_programs(request.model)
        if mends("tensor-parallel") and local.is_parallel(request.model):
            request = replace(request, model=sharded.as_local(request.model, options))
            request.is_strict = False
            # The rank is a graph by the time that torch traces it, so dynamo is not needed.
            options["strict"] = False
        errors = []
        for widened in widening.candidates(request):
            export = replace(
                request, widened=widened, capture=Capture(), results=[], changes=Changes()
            )
            try:
                export.examples = examples.replacements(export)
                export.stand_ins = dims.stand_ins(export)
                call = export.call.values(export.examples)
                spec = write_spec(export)
                if isinstance(export.model, local.Local):
                    with leaks.undone(mod):
                        sharded.trace_first(export, export.model, call)
                with in_progress(export):
                    traced = Traced(trace(export.model, *call, spec, **options), export.call)
                _finish(export, traced)
                recording.record(export, traced)
            except Exception as error:
                errors.append(failures.explained(export, error))
            else:
                return traced.program
        raise errors[0]


def read_call(
    model: torch.nn.Module, args: object, kwargs: object, spec: object, is_strict: bool
) -> Export:
    """Bind the arguments, and align the spec with them."""
    registry.complete()
    call = bind(model, args, kwargs)
    check = check_of(model)
    if check and isinstance(model, torch.fx.GraphModule):
        if is_strict:
            internals.show_graph_to_dynamo(model)
        # Torch runs such a module's graph directly, so the call is repaired here.
        with suppress(StructureError):
            call = bind(model, *check.check(*call.values(), sizes=False))
    specs = {}
    if mends("spec-structure"):
        spec = resolve(model, call, spec)
        specs = read(call, spec)
    if mends("compiled-module") and _compat.is_compiled(model) and not is_strict:
        model = examples.uncompiled(model)
    return Export(model, call, spec, specs, is_strict)


def _read_or_refuse(
    model: torch.nn.Module, args: object, kwargs: object, spec: object, is_strict: bool
) -> Export:
    """Read the call. A refusal gets torch's own words too, since users match those."""
    # Torch's check walks all of both, so it must not be asked for its words on these.
    refuse_too_large(spec, "dynamic_shapes")
    refuse_too_large((args, kwargs), "the example")
    try:
        return read_call(model, args, kwargs, spec, is_strict)
    except StructureError as refusal:
        if spec is None or isinstance(refusal, CallError):  # torch's check needs a call that binds
            raise refusal from None
        check = functools.partial(internals.check_spec, model, args, kwargs, spec)
        raise with_torchs_words(refusal, check) from None


def _finish(export: Export, traced: Traced) -> None:
    """Give a traced program what the spec declared, and the caller's names and example."""
    dims.settle(export, traced)
    if mends("guard-paths"):
        guards.rename_inputs(export, traced)
    if mends("module-paths") and export.is_strict:
        module_paths.normalise(traced.program, export.model)
    if mends("single-hits"):
        single_hits.assert_several(traced.program, export.capture)
    widening.restore_example(export, traced)


def write_spec(export: Export) -> Any:
    """The spec to give torch."""
    spec = export.spec
    if mends("spec-structure"):
        spec = as_torch_wants(export.call, export.specs_for_torch(), like=spec)
    return spell_out_default(export.call, spec) if mends("default-spec") else spec


@contextmanager
def in_progress(export: Export) -> Iterator[None]:
    """Put in place all that watches a trace, and all that tidies up after it."""
    with ExitStack() as stack:
        token = current.set(export)
        stack.callback(current.reset, token)
        export.capture.identity_tests = export.code.identity_tests()
        stack.enter_context(export.capture.active())
        stack.enter_context(leaks.undone(export.model))
        stack.enter_context(results.noted(export))
        if not export.is_strict:
            stack.enter_context(collectives.recorded())
        if export.runs_its_hooks():
            stack.enter_context(export.changes.noted(export.model, export.call))
        if mends("tensor-marks"):
            stack.enter_context(preserved(node.value for node in export.call.tensors()))
        yield
