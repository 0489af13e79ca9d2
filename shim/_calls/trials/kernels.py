"""Keep a trial in the caller's process away from kernels that may ruin that process.

Some of torch's divide by a size of 0 in C++, as attention does on 2.3. On a GPU, an index that is
out of range ends the process's use of the device. An export must not die of a call that its user
may never make.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ... import _compat

_HEAVY = re.compile(
    "attention|transformer|conv(?!ert)|pool|norm$|rnn|lstm|gru|_bag|sample|interpolate|shuffle|fft"
)


class WithSafeKernels(TorchDispatchMode):
    """Raises, as the CPU does, where a kernel would assert. It gives an empty result itself."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = args, kwargs or {}
        if not set(types) <= {torch.Tensor, torch.nn.Parameter}:
            return func(*call[0], **call[1])
        name = _compat.name_of_function(func)
        parameters = [each.name for each in _compat.schema_of(func).arguments]
        arguments = dict(zip(parameters, args, strict=False)) | call[1]
        if func.namespace == "aten":
            _check_values(name, arguments)
        empty = [x for x in pytree.tree_leaves(call) if torch.is_tensor(x) and not x.numel()]
        if not (empty and _HEAVY.search(name)):
            return func(*call[0], **call[1])
        call = pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), call)
        result = func(*call[0], **call[1])
        if pytree.tree_leaves(result)[0].numel():
            raise NotImplementedError(f"{func} is not tried on an empty tensor")
        zeros = functools.partial(torch.zeros_like, device=empty[0].device)
        return pytree.tree_map_only(torch.Tensor, zeros, result)


def _check_values(name: str, arguments: Mapping[str, Any]) -> None:
    if name == "_assert_async" and not arguments["self"].all():
        raise RuntimeError("an assertion of the model's fails")
    for index, least, length in _indices(name, arguments):
        if index.numel() and not least <= index.min() <= index.max() < length:
            raise IndexError(f"{name} gets an index outside of {length} elements")


def _indices(name: str, arguments: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Yield each index of a call, with its least allowed value and the length of its axis."""
    index = arguments.get("index", arguments.get("indices"))
    if name.startswith("nll_loss"):
        target = arguments["target"]
        scores = arguments["self"]
        yield target[target != arguments["ignore_index"]], 0, scores.shape[min(1, scores.dim() - 1)]
    elif "embedding" in name and "weight" in arguments:
        yield arguments["indices"], 0, len(arguments["weight"])
    elif isinstance(index, Sequence) and "index" in name:
        axis = 0
        for each in index:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            if each is not None and not is_mask:
                length = arguments["self"].shape[axis]
                yield each, -length, length
            axis += each.dim() if is_mask else 1
    elif torch.is_tensor(index) and "self" in arguments and "pool" not in name:
        source = torch.atleast_1d(arguments["self"])
        length = source.shape[arguments["dim"]] if "dim" in arguments else source.numel()
        counts_back = name.rstrip("_") in ("take", "put", "index_fill")
        yield index, -length if counts_back else 0, length
