"""The private names of torch that only this folder needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._compat import flagged_as_exporting


def tracing_mode() -> Any:
    """Return a fake mode with symbols of its own, set as export sets it."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)


def as_fake(mode: Any, tensor: torch.Tensor, dynamic: Iterable[int], name: str = "") -> Any:
    """Make a fake copy of a tensor, with a new symbol for each axis in `dynamic`."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    axes = set(dynamic)
    if not axes:
        return mode.from_tensor(tensor.detach())
    kinds = [DimDynamic.DYNAMIC if at in axes else DimDynamic.STATIC for at in range(tensor.dim())]
    options = {"source": LocalSource(name), "symbolic_context": StatelessSymbolicContext(kinds)}
    own = torch.empty_like(tensor.detach())  # a view would bring symbols for its base
    return mode.from_tensor(own, static_shapes=False, **options)


@contextmanager
def tracing_with(mode: Any) -> Iterator[None]:
    """Trace under a fake mode, with torch's flags set as export sets them."""
    from torch._dispatch.python import enable_python_dispatcher

    with mode, enable_python_dispatcher(), flagged_as_exporting():
        yield


def clear_dtensor_caches() -> None:
    """Forget each sharding, plan and mesh that DTensor has cached on this release."""
    from torch.distributed.tensor import DTensor, _collective_utils, _redistribute

    propagator: Any = DTensor._op_dispatcher.sharding_propagator
    propagator.propagate_op_sharding.cache.cache_clear()
    for holder in _redistribute, _collective_utils.MeshTopoInfo, type(propagator):
        for name in vars(holder):
            getattr(getattr(holder, name, None), "cache_clear", bool)()
    getattr(_redistribute, "_planner_cache", {}).clear()
    getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", bool)()
