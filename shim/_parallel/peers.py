"""Give every rank the conditions of all, since one that refused a call would hang the others.

The ranks meet in torch's store. A collective would hang a rank that exports alone.
"""

from __future__ import annotations

import collections
import datetime
import json
import warnings

import torch.distributed as dist

from .. import _torch
from .._arguments.errors import SizeWarning
from .._sizes.contract import Contract
from .._sizes.expressions import places
from .._sizes.operations import is_pure

PATIENCE = datetime.timedelta(minutes=2)
_exports: collections.Counter[str] = collections.Counter()


def agreed(contract: Contract, members: list[int], title: str) -> Contract:
    """`title` tells this export from others, and is the same on each of the `members`."""
    _exports[title] += 1
    store, prefix = _torch.default_store(), f"shim/{title}/{_exports[title]}"
    store.set(f"{prefix}/{dist.get_rank()}", json.dumps(contract._asdict()))
    keys = [f"{prefix}/{rank}" for rank in members]
    try:
        store.wait(keys, PATIENCE)
    except RuntimeError:
        warnings.warn(
            f"not all of the ranks {members} have exported this model, so their programs may take "
            "different sizes, and hang if only one refuses a call. Export on all at the same time.",
            SizeWarning,
            stacklevel=_torch.frames_to_caller(),
        )
        return contract
    contracts = [Contract.from_json(json.loads(store.get(key))) for key in keys]
    own = set(contract.conditions())
    # A static size may differ by rank, as that of an uneven shard does.
    theirs = (x for each in contracts for x in each.conditions())
    dynamic = {axis.place for axis in contract.axes}
    conditions = [x for x in theirs if x not in own and dynamic.intersection(places(x.holds))]
    return contract._replace(
        guards=tuple(dict.fromkeys([*contract.guards, *conditions])),
        assumptions=tuple(dict.fromkeys(x for each in contracts for x in each.assumptions)),
        dropped=tuple(dict.fromkeys(x for each in contracts for x in each.dropped if is_pure(x))),
    )
