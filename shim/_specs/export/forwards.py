"""Let torch read a `forward` that is a partial, as diffusers and accelerate install it."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._errors import StructureError, joined
from ..._patches.steps import no_context, step


@step("partial-forward", otherwise=no_context)
@contextmanager
def like_a_method(model: object, args: Any, kwargs: Any, *, is_strict: bool) -> Iterator[None]:
    """Within the block, give such a `forward` the attributes that torch asks it for."""
    forward = getattr(model, "forward", None)
    if not isinstance(forward, functools.partial):
        yield
        return
    wanted: dict[str, object] = {"__signature__": _signature_for(forward, args, kwargs)}
    if not is_strict:
        wanted["__code__"] = getattr(inspect.unwrap(forward.func), "__code__", _no_code.__code__)
    added = wanted.keys() - vars(forward).keys()
    vars(forward).update({name: wanted[name] for name in added})
    try:
        yield
    except AssertionError as error:
        # On some releases dynamo asserts, without a message, that `forward` has a file.
        *_, last = traceback.extract_tb(error.__traceback__)
        if not last.filename.endswith("trace_rules.py"):
            raise
        text = "`forward` is a partial, which strict export cannot trace here; pass strict=False"
        raise joined(StructureError(text), error) from error
    finally:
        for name in added:
            del vars(forward)[name]


def _signature_for(forward: functools.partial[object], args: Any, kwargs: Any) -> inspect.Signature:
    """Return the signature that it shows, or its true one if the call does not fit that.

    After `update_wrapper`, a partial shows the arguments that it has bound as still to be passed.
    """
    shown = inspect.signature(forward)
    try:
        shown.bind(*args, **kwargs or {})
    except TypeError:
        return inspect.signature(functools.partial(forward.func, *forward.args, **forward.keywords))
    return shown


def _no_code() -> None:
    """Lends its code to a callable that has none. Torch only names it in messages."""
