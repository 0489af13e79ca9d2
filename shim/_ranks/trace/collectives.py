"""Record the in-place collectives of torch.distributed as functional ones, or refuse them.

`dist.all_reduce` and its kin end in operators that hold a live process group, and that do not
declare what they write. A graph with one cannot be saved, and loses it when it is decomposed.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from ... import _compat
from ..._calls.graph.nodes import NodeInfo
from ..._calls.program import groups
from ..._calls.sizes.lines import current_line
from ..._errors import Problems, StructureError, joined, made_by
from ..._patches import patcher

_HEADLINE = "cannot export this use of torch.distributed"
_UNTRACKED = "is given a tensor that the trace has lost, such as `x.data`; use `x` or `x.detach()`"
_UNRECORDED = (
    "cannot be recorded. A program holds all_reduce, all_gather, reduce_scatter, "
    "all_to_all_single and broadcast, called as functions of torch.distributed. It cannot hold a "
    "stage of a pipeline"
)
_includes_eager = ContextVar("includes_eager", default=False)


class _Done:
    """What `async_op=True` returns. The graph waits for each collective at once."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> NoReturn:
        raise _refusal(self.get_future, "cannot be recorded; use `wait`")


@contextmanager
def recorded(*, even_in_eager: bool = False) -> Iterator[None]:
    """Make collectives functional during a trace without dynamo, which has its own way."""
    token = _includes_eager.set(even_in_eager)
    try:
        with patcher.hooked("plain-collectives") if groups.is_initialized() else nullcontext():
            yield
    finally:
        _includes_eager.reset(token)


def refuse_unrecorded(module: torch.fx.GraphModule, lost: Callable[[torch.fx.Node], bool]) -> None:
    """Refuse each collective that the graph does not hold faithfully.

    `lost` says whether a node is a constant that stands where the trace lost a tensor.
    """
    problems = Problems()
    for node in groups.collectives_in(module):
        info = NodeInfo(node)
        where = f"{node.target} at {info.line}" if info.line else str(node.target)
        if info.namespace == "c10d" and info.name != "barrier":
            problems.add(where, _UNRECORDED)
        elif any(map(lost, node.all_input_nodes)):
            problems.add(where, _UNTRACKED)
    problems.raise_any(_HEADLINE)


def _record(
    name: str, original: Callable[..., Any], /, *args: object, **kwargs: object
) -> _Done | None:
    """Call the functional collective `name` in place of an in-place one, if a tensor is traced."""
    from torch.distributed import _functional_collectives as functional

    traced = _traced_in((args, kwargs))
    if not (traced or _includes_eager.get()):
        result: _Done | None = original(*args, **kwargs)
        return result
    if any(map(_is_untracked, traced)):
        raise _refusal(original, _UNTRACKED)
    arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    is_async = arguments.pop("async_op", False)
    if arguments.get("group") == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if "op" in arguments:
        operation = getattr(arguments["op"], "op", arguments["op"])  # it may be a `ReduceOp`
        if operation not in functional.REDUCE_OP_TO_STR or operation.name == "PREMUL_SUM":
            raise _refusal(original, f"{operation.name} cannot be recorded; multiply, and use SUM")
        arguments["op"] = functional.REDUCE_OP_TO_STR[operation]
    function = _OURS.get(name) or getattr(functional, name)
    try:
        function(**arguments)
    except (AssertionError, RuntimeError) as error:
        reason = "can be recorded only with shards of one shape, joined along the first axis"
        raise joined(_refusal(original, reason), error) from error
    return _Done() if is_async else None


def refuse(original: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Refuse a function that no program can hold, if it is being traced."""
    from torch.fx.experimental import proxy_tensor

    if proxy_tensor.get_proxy_mode() or _traced_in((args, kwargs)) or _includes_eager.get():
        raise _refusal(original, _UNRECORDED)
    return original(*args, **kwargs)


def _traced_in(tree: object) -> list[torch.Tensor]:
    # Up to 2.5 a traced tensor is inside a functional one.
    return [x for x in pytree.tree_leaves(tree) if _compat.is_traced(getattr(x, "elem", x))]


def _refusal(function: Callable[..., Any], reason: str) -> StructureError:
    problem = f"{function.__name__} at {current_line()}: {reason}"
    return StructureError(f"{_HEADLINE}\n  {problem}\n{made_by('plain-collectives')}")


def _is_untracked(tensor: torch.Tensor) -> bool:
    from torch.fx.experimental import proxy_tensor

    mode = proxy_tensor.get_proxy_mode()
    is_plain = type(tensor).__name__ == "FakeTensor"
    return bool(mode and is_plain and not proxy_tensor.get_proxy_slot(tensor, mode.tracer, None))


def _all_reduce(
    tensor: torch.Tensor, op: str = "sum", group: dist.ProcessGroup | None = None
) -> None:
    from torch.distributed import _functional_collectives as functional

    group = group or dist.distributed_c10d._get_default_group()
    # The method `copy_` would look for the tensor's GPU, which a fake one need not have.
    torch.ops.aten.copy_.default(tensor, functional.all_reduce(tensor, op, group))


def _broadcast(
    tensor: torch.Tensor,
    src: int | None = None,
    group: dist.ProcessGroup | None = None,
    group_src: int | None = None,
) -> None:
    from torch.distributed import _functional_collectives as functional

    group = group or dist.distributed_c10d._get_default_group()
    source = dist.get_group_rank(group, src or 0) if group_src is None else group_src
    tensor.copy_(functional.broadcast(tensor, source, group))


def _reduce_scatter(output: torch.Tensor, input_list: list[torch.Tensor], **options: Any) -> None:
    from torch.distributed import _functional_collectives as functional

    if hasattr(functional, "reduce_scatter_inplace"):
        functional.reduce_scatter_inplace(output, input_list, **options)
    else:
        functional.reduce_scatter_tensor_inplace(output[None], torch.stack(input_list), **options)


_OURS: Mapping[str, Callable[..., None]] = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    "reduce_scatter": _reduce_scatter,
}

all_reduce = functools.partial(_record, "all_reduce")
all_gather = functools.partial(_record, "all_gather_inplace")
all_gather_into_tensor = functools.partial(_record, "all_gather_tensor_inplace")
all_to_all_single = functools.partial(_record, "all_to_all_inplace")
broadcast = functools.partial(_record, "broadcast")
reduce_scatter = functools.partial(_record, "reduce_scatter")
reduce_scatter_tensor = functools.partial(_record, "reduce_scatter_tensor_inplace")
