"""Give every rank the conditions of all, since one that refused a call would hang the others.

The ranks meet in torch's store, as a collective would hang a rank that exports alone. Keys outlive
an export, and even a restart of the job. So each export announces itself under a new random
ticket, and believes only what its peers have addressed to that ticket.
"""

from __future__ import annotations

import json
import time
import uuid
import warnings
from collections.abc import Sequence

import torch.distributed as dist

from ... import _compat
from ..._calls.sizes.contract import Contract
from ..._calls.sizes.expressions import places
from ..._calls.sizes.operations import is_pure
from ..._errors import SizeWarning

PATIENCE = 120.0  # seconds


def agreed(contract: Contract, members: Sequence[int], title: str) -> Contract:
    """Add the conditions of the other `members`, whose exports have the same `title`."""
    others = [rank for rank in members if rank != dist.get_rank()]
    texts = _Meeting(title, json.dumps(contract.as_json())).exchange(others)
    if len(texts) < len(others):
        warnings.warn(
            f"not all of the ranks {list(members)} have exported this model, so their programs may "
            "take different sizes, and hang if only one refuses a call. Export on all at the same "
            "time.",
            SizeWarning,
            stacklevel=_compat.frames_to_caller(),
        )
    contracts = [contract, *(Contract.from_json(json.loads(text)) for text in texts)]
    own = set(contract.conditions())
    # A static size may differ by rank, as that of an uneven shard does.
    theirs = (x for each in contracts for x in each.conditions())
    dynamic = {axis.place for axis in contract.axes}
    conditions = [x for x in theirs if x not in own and dynamic.intersection(places(x.holds))]
    return contract._replace(
        guards=tuple(dict.fromkeys([*contract.guards, *conditions])),
        torch_guards=tuple(dict.fromkeys(x for each in contracts for x in each.torch_guards)),
        dropped=tuple(dict.fromkeys(x for each in contracts for x in each.dropped if is_pure(x))),
    )


class _Meeting:
    """One exchange of texts with the other ranks, through torch's store."""

    def __init__(self, title: str, text: str) -> None:
        self._store = dist.distributed_c10d._get_default_store()
        self._rank = dist.get_rank()
        self._title = title
        self._ticket = uuid.uuid4().hex
        self._text = text
        self._answered: set[str] = set()
        self._patience = PATIENCE

    def exchange(self, others: Sequence[int]) -> list[str]:
        """Return the texts of those of the `others` that come in time."""
        start = time.monotonic()
        texts: dict[int, str] = {}
        self._store.set(f"shim/export/{self._rank}", f"{self._ticket} {self._title}")
        try:
            while len(texts) < len(others) and time.monotonic() < start + self._patience:
                for rank in others:
                    text = None if rank in texts else self._visit(rank)
                    if text:
                        texts[rank] = text
                time.sleep(0.02)
        finally:
            self._store.set(f"shim/export/{self._rank}", " ")
        return [texts[rank] for rank in sorted(texts)]

    def _visit(self, rank: int) -> str | None:
        """Answer a peer's export, and return its answer to ours if there is one yet."""
        # Read in this order: a peer answers before it goes on to announce its next export.
        ticket, _, title = self._read(f"shim/export/{rank}").partition(" ")
        answer = self._read(f"shim/answer/{self._ticket}/{rank}")
        if answer:
            ticket, _, text = answer.partition(" ")
            self._answer(ticket)
            return text
        if title == self._title:
            self._answer(ticket)
        elif title and rank < self._rank:
            # That peer is busy with another export, and gives it up in time for ours.
            self._patience = 2 * PATIENCE
        return None

    def _answer(self, ticket: str) -> None:
        if ticket not in self._answered:
            self._answered.add(ticket)
            self._store.set(f"shim/answer/{ticket}/{self._rank}", f"{self._ticket} {self._text}")

    def _read(self, key: str) -> str:
        return self._store.get(key).decode() if self._store.check([key]) else ""
