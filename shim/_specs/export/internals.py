"""The private names of torch that only this folder needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.export import dynamic_shapes

from ..._compat import RELEASE, RESOLVES_STAR_ARGS_IN_GUARDS


def check_spec(model: Any, args: Any, kwargs: Any, spec: Any) -> None:
    """Run the checks that torch's export makes of a spec before it traces."""
    if RELEASE < (2, 5):
        process: Callable[..., Any] = dynamic_shapes._process_dynamic_shapes
        process(model, args, kwargs, spec)
    else:
        combined = dynamic_shapes._combine_args(model, args, kwargs)
        dynamic_shapes._check_dynamic_shapes(combined, spec)


def buffer_registration_hooks() -> dict[int, Callable[..., Any]]:
    return torch.nn.modules.module._global_buffer_registration_hooks


def as_module_resolves(printed: list[str], paths: list[Any], names: Iterable[str]) -> list[str]:
    """Return the names of inputs after the repairs that `module()` makes to its guards."""
    from torch.export import _unlift

    if not RESOLVES_STAR_ARGS_IN_GUARDS:
        return printed
    signature = Signature([Parameter(name, Parameter.KEYWORD_ONLY) for name in set(names)])
    printed = _unlift._force_ep_signature_match(printed, paths)
    return list(_unlift._force_gm_signature_match(printed, signature))
