"""From any spelling of a spec to the one that torch takes."""

from __future__ import annotations

import logging
from typing import Any

from torch.export import dynamic_shapes as torch_dims

from .align import align, is_container
from .call import Call, bind
from .emit import emit, spec_container
from .tree import Kind

_log = logging.getLogger("shim")


def normalize(model: Any, args: Any, kwargs: Any = None, dynamic_shapes: Any = None) -> Any:
    """Return `dynamic_shapes` in the containers that the installed torch wants.

    Patches nothing and changes none of its arguments. Dims stay as they are written, and a spec
    of a class that the shim does not know is returned as it is.

    Raises:
        StructureError: the spec does not describe these arguments.
    """
    call = bind(model, args, kwargs)
    spec = respell(call, resolve(model, call, dynamic_shapes))
    if hasattr(torch_dims, "_transform_shapes_for_default_dynamic"):
        return spell_out_default(call, spec)
    return spec


def resolve(model: Any, call: Call, spec: Any) -> Any:
    """Turn a `ShapesCollection` into a plain spec, while the tensors are still the caller's."""
    if hasattr(torch_dims, "ShapesCollection") and isinstance(spec, torch_dims.ShapesCollection):
        return spec.dynamic_shapes(model, *call.values())
    return spec


def respell(call: Call, spec: Any) -> Any:
    alignment = align(call, spec)
    if not is_container(spec):
        return spec
    if len(spec) == 0:
        return spec if type(spec) in (dict, list, tuple) else {}
    if _log.isEnabledFor(logging.DEBUG):
        for node, repair in alignment.repairs.items():
            _log.debug("%s: %s: %s", call.title, node.path, repair)
    return emit(call, alignment.specs, like=spec)


def spell_out_default(call: Call, spec: Any) -> Any:
    """Replace an absent spec where torch would make up one with a list in place of a tuple."""
    absent = spec is None or (is_container(spec) and len(spec) == 0)
    registered = (node for node in call.nodes() if node.kind is Kind.REGISTERED)
    if absent and any(spec_container(node) is not list for node in registered):
        _log.debug("%s: spelled out a static spec", call.title)
        return emit(call, {})
    return spec
