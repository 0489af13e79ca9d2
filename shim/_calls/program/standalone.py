"""A check of sizes and dtypes that needs no graph, for a pickled module or a compiled package."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from ..._errors import Problems, SizeError
from ..sizes.check import SizeCheck
from ..sizes.contract import Contract
from . import record
from .calls import CallCheck, has_proxy


class StandaloneCheck(torch.nn.Module):
    """Call it with the leaves of a call. It is made from text, and is pickled as that text."""

    _is_impure = True  # it returns nothing, and must outlive dead code elimination

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text
        data = record.within_limits(text.encode())
        contract = Contract.from_json(data["sizes"])
        contract.validate()
        self._paths = list(map(str, data["paths"]))
        self._dtypes = {int(leaf): str(dtype) for leaf, dtype in data["dtypes"]}
        self._sizes = SizeCheck(contract, self._paths)

    @staticmethod
    def text_of(check: CallCheck) -> str | None:
        """Return the text to make one from, or None for a program without a contract."""
        if check.sizes is None:
            return None
        exact = [leaf for leaf, is_exact, _ in check.reads.dtypes if is_exact]
        return json.dumps(
            {
                "sizes": check.sizes.standalone().as_json(),
                "paths": [leaf.path for leaf in check.leaves],
                "dtypes": [(leaf, str(check.leaves[leaf].value.dtype)) for leaf in exact],
            }
        )

    def forward(self, *leaves: Any) -> None:
        if len(leaves) != len(self._paths) or has_proxy(leaves):
            return
        ranks = map(len, self._sizes.contract.example)
        self._sizes(tuple(map(_shape_of, leaves, ranks)))
        problems = Problems()
        for leaf, dtype in self._dtypes.items():
            given = str(getattr(leaves[leaf], "dtype", dtype))
            if given != dtype:
                problems.add(self._paths[leaf], f"is {given}, but was traced as {dtype}")
        problems.raise_any("the call does not fit the exported program", SizeError)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return StandaloneCheck, (self._text,)


def _shape_of(leaf: Any, rank: int) -> Sequence[int]:
    """Return a dynamic int counts as one axis, and any other number or constant as none."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape
    return (leaf,) if rank else ()
