"""Each collective as transfers between devices, and arithmetic on one of them.

All goes through the group's first member, so that n ranks make at most 2(n - 1) transfers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ..._calls.graph.nodes import NamedArguments, NodeInfo

_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def transfer(tensor: Tensor, device: int) -> Tensor:
    """Copy a tensor to one of IREE's devices. In eager it is a clone."""
    from iree.turbine.ops.iree import transfer_to_logical_device

    moved: Tensor = transfer_to_logical_device(str(device), tensor)
    return moved


def piece_of(tensor: Tensor, dim: int, start: int, size: int) -> Tensor:
    """Slice as `narrow` does, but without its assertions, which not every release can save."""
    piece: Tensor = torch.ops.aten.slice(tensor, dim, start, start + size)
    return piece


def only_waits(node: Node) -> bool:
    """Return whether an operator only waits for a collective, and gives its argument back."""
    return NodeInfo(node).name in ("wait_tensor", "_wrap_tensor_autograd")


def is_supported(node: Node) -> bool:
    info = NodeInfo(node)
    return info.name in _SENT and info.arguments.get("reduce_op", "sum") in _REDUCTIONS


def is_same_for_all(node: Node) -> bool:
    """Return whether all members of this collective get the same result."""
    return _SENT[NodeInfo(node).name] is _whole


def senders(node: Node, count: int) -> Sequence[int]:
    """Return the members whose inputs make up the result."""
    source = NodeInfo(node).arguments.get("src")
    return range(count) if source is None else [source]


def results(node: Node, calls: Sequence[NamedArguments], devices: Sequence[int]) -> list[Tensor]:
    """Compute what each member gets. `calls` has the arguments of each."""
    sent = _SENT[NodeInfo(node).name]
    hub, *others = senders(node, len(calls))
    arrived = [calls[hub]]
    arrived += [calls[at] | {"input": transfer(calls[at]["input"], devices[hub])} for at in others]

    @functools.cache
    def result_for(receiver: int) -> Tensor:
        return _combined([sent(each, receiver, len(calls)) for each in arrived], calls[hub])

    found = [result_for(0 if sent is _whole else at) for at in range(len(calls))]
    return [x if at == hub else transfer(x, devices[at]) for at, x in enumerate(found)]


def _combined(pieces: list[Tensor], own: NamedArguments) -> Tensor:
    """Reduce or join what the members have sent to one of them."""
    if len(pieces) == 1:
        return pieces[0].clone(memory_format=torch.contiguous_format)
    if "reduce_op" not in own:
        return torch.cat(pieces, own.get("gather_dim", 0)).contiguous()
    total = functools.reduce(_REDUCTIONS[own["reduce_op"]], pieces).contiguous()
    if own["reduce_op"] != "avg":
        return total
    rounding = None if total.is_floating_point() else "trunc"
    return torch.div(total, len(pieces), rounding_mode=rounding)


def _whole(arguments: NamedArguments, receiver: int, count: int) -> Tensor:
    tensor: Tensor = arguments["input"]
    return tensor if tensor.dim() or "group_size" not in arguments else tensor[None]


def _equal_share(arguments: NamedArguments, receiver: int, count: int) -> Tensor:
    tensor: Tensor = arguments["input"]
    dim = arguments.get("shard_dim", 0)
    size = tensor.shape[dim] // count
    return piece_of(tensor, dim, receiver * size, size)


def _given_share(arguments: NamedArguments, receiver: int, count: int) -> Tensor:
    tensor: Tensor = arguments["input"]
    sizes = arguments["input_split_sizes"]
    return piece_of(tensor, 0, sum(sizes[:receiver]), sizes[receiver])


# What a member sends to another, in each collective.
_SENT: dict[str, Callable[[NamedArguments, int, int], Tensor]] = {
    "all_reduce": _whole,
    "all_gather_into_tensor": _whole,
    "broadcast": _whole,
    "reduce_scatter_tensor": _equal_share,
    "shard_dim_alltoall": _equal_share,
    "all_to_all_single": _given_share,
}
