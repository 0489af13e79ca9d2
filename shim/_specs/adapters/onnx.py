"""Keep the ONNX exporter from losing a refusal or the names of axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._errors import StructureError
from ..arguments.call import bind
from ..dynamic_shapes.align import align, is_container
from ..dynamic_shapes.emit import emit


def raise_refusal(capture: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Raise a refusal of the shim's at once.

    After a failure the exporter tries other tracers, some of which ignore the spec.
    """
    result = capture(*args, **kwargs)
    if isinstance(result.exception, StructureError):
        raise result.exception
    return result


def spell_out_spec(
    export: Callable[..., Any], model: Any, args: Any, *rest: Any, **options: Any
) -> Any:
    """Give the ONNX exporter the spec in the order of the graph's inputs.

    The exporter pairs the flattened spec with those inputs, one by one.
    """
    from torch.onnx._internal.exporter._compat import _get_torch_export_args

    spec = options.get("dynamic_shapes")
    is_eager = isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    if is_eager and is_container(spec) and spec and (args or options.get("kwargs")):
        call = bind(model, *_get_torch_export_args(args, options.get("kwargs")))
        by_name = emit(call, align(call, spec).specs)
        order = {keyword: index for index, keyword in enumerate(call.keywords)}
        in_order = sorted(by_name, key=lambda name: order.get(name, -1))
        options["dynamic_shapes"] = {name: by_name[name] for name in in_order}
    return export(model, args, *rest, **options)
