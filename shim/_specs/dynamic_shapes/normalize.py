"""From any spelling of a spec to the one that torch takes."""

from __future__ import annotations

import logging
from typing import Any

import torch

from ... import _compat
from ..arguments.call import Call, bind
from ..arguments.tree import Kind
from .align import align, is_container
from .dims import Specs
from .emit import emit, spec_container
from .infer import conformed

_log = logging.getLogger("shim")


def normalize(
    model: object, args: object, kwargs: object = None, dynamic_shapes: object = None
) -> Any:
    """Return `dynamic_shapes` in the containers that the installed torch wants.

    Patches nothing and changes none of its arguments. Dims stay as they are written, and a spec
    of a class that the shim does not know is returned as it is.

    Raises:
        StructureError: the spec does not describe these arguments.
    """
    call = bind(model, args, kwargs)
    spec = resolve(model, call, dynamic_shapes)
    spec = as_torch_wants(call, specs_of_leaves(call, spec), like=spec)
    return spell_out_default(call, spec) if _compat.MAKES_UP_A_SPEC else spec


def resolve(model: object, call: Call, spec: object) -> Any:
    """Turn a `ShapesCollection` or `AdditionalInputs` into a plain spec for the call."""
    if _compat.is_additional_inputs(spec):
        return conformed(model, call, spec).dynamic_shapes(model, *call.values())
    if _compat.HAS_SHAPES_COLLECTION and isinstance(spec, torch.export.ShapesCollection):
        return spec.dynamic_shapes(model, *call.values())
    return spec


def specs_of_leaves(call: Call, spec: object) -> Specs:
    """Return what the spec says about each leaf."""
    alignment = align(call, spec)
    if _log.isEnabledFor(logging.DEBUG):
        for node, repair in alignment.repairs.items():
            _log.debug("%s: %s: %s", call.title, node.path, repair)
    return alignment.specs


def as_torch_wants(call: Call, specs: Specs, like: object) -> Any:
    """Write the specs out, by position or by name as the user's spec `like` was."""
    if not is_container(like):
        return like
    if len(like) == 0:
        return like if type(like) in (dict, list, tuple) else {}
    return emit(call, specs, like)


def spell_out_default(call: Call, spec: object) -> Any:
    """Replace an absent spec where torch would make up one with a list in place of a tuple."""
    absent = spec is None or (is_container(spec) and len(spec) == 0)
    if absent and any(
        node.kind is Kind.REGISTERED and spec_container(node) is not list for node in call.nodes()
    ):
        _log.debug("%s: spelled out a static spec", call.title)
        return emit(call, {})
    return spec
