"""Keep a trial at size 0 away from kernels that may kill the process there.

Some of torch's divide by a size in C++, as attention does on 2.3. An export must not die of a size
that its user may never pass.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import torch
from torch.utils import _pytree as pytree

_HEAVY = re.compile(
    "attention|transformer|conv(?!ert)|pool|norm$|rnn|lstm|gru|_bag|sample|interpolate|shuffle|fft"
)


class WithoutEmptyKernels(torch.overrides.TorchFunctionMode):
    """Gives the empty result of such a kernel without running it. Any other result fails."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        call = args, kwargs or {}
        if not _is_heavy(getattr(func, "__name__", "")):
            return func(*call[0], **call[1])
        empty = [x for x in pytree.tree_leaves(call) if torch.is_tensor(x) and not x.numel()]
        if not empty:
            return func(*call[0], **call[1])
        call = pytree.tree_map_only(torch.Tensor, lambda each: each.to("meta"), call)
        result = func(*call[0], **call[1])
        if pytree.tree_leaves(result)[0].numel():
            raise NotImplementedError(f"{func} is not tried on an empty tensor")
        zeros = functools.partial(torch.zeros_like, device=empty[0].device)
        return pytree.tree_map_only(torch.Tensor, zeros, result)


@functools.cache
def _is_heavy(name: str) -> bool:
    return bool(_HEAVY.search(name.partition(".")[0]))
