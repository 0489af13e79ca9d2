"""Two kinds of sharded tensor, registered with torch's pytree the way sharktank does it."""

import torch
from iree.turbine.ops.iree import transfer_to_logical_device
from torch.utils import _pytree as pytree


class Split:
    """Each device holds some of the channels."""

    def __init__(self, shards):
        self.shards = tuple(shards)

    def gather(self, device):
        """All channels, on one device."""
        here = [
            shard if owner == device else transfer_to_logical_device(str(device), shard)
            for owner, shard in enumerate(self.shards)
        ]
        return torch.cat(here, dim=1)


class Replicated:
    """Each device holds all of it."""

    def __init__(self, shards):
        self.shards = list(shards)


def _register(cls):
    pytree.register_pytree_node(
        cls,
        lambda tensor: (tensor.shards, None),
        lambda shards, _: cls(shards),
        flatten_with_keys_fn=lambda tensor: (
            [(pytree.SequenceKey(device), shard) for device, shard in enumerate(tensor.shards)],
            None,
        ),
    )


# One flattens to a tuple and the other to a list. Stock torch wants the spec to know which.
_register(Split)
_register(Replicated)
