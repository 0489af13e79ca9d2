"""Find a program's weights in a checkpoint, and what the checkpoint has beyond them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from ..._calls.program.rank import Shard
from ..._errors import Problems, plural
from ..._progress import log
from ..run.archives import File
from . import published, reading
from .reading import Stored

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Older checkpoints hold these, which a model now computes itself or can do without.
_NEEDLESS = re.compile(r"\.(inv_freq|position_ids|masked_bias)$|\.pooler\.")


class Checkpoint:
    """A safetensors file, or a folder of them. At first it reads only headers."""

    def __init__(self, path: File) -> None:
        self.path = Path(path)
        self.files = reading.files_in(self.path)
        self._stored, self._aliases = reading.headers_of(self.files)
        self._tensors = self._stored
        self._prefix = ""  # the beginning of the program's names that the checkpoint's lack
        self.is_converted = False

    def fit_to(self, names: Collection[str]) -> None:
        """Read the checkpoint's names in the way that finds the most of a program's."""
        converted = published.converted(self._stored, self.files[0].parent)
        self.is_converted = converted is not None
        whole = [each for each in (converted, self._stored) if each]
        readings = [(x, *_best_prefix(names, x)) for x in whole or [self._stored]]
        self._tensors, self._prefix, count = max(readings, key=lambda each: each[2])
        if count:
            return
        # The program may be the part of the model that lies under one name, without its head.
        for tensors in whole:
            parts = [_below(tensors, top) for top in {x.partition(".")[0] for x in tensors}]
            readings = [(each, *_best_prefix(names, each)) for each in parts]
            most = max(count for *_, count in readings)
            best = [each for each in readings if each[2] == most]
            if most and len(best) == 1:  # an encoder and a decoder may fit equally well
                self._tensors, self._prefix, _ = best[0]
                return

    def own_name(self, name: str) -> str:
        """Return a name of the program's as the checkpoint would have it."""
        return name.removeprefix(self._prefix)

    def key_of(self, name: str) -> str | None:
        """Return the checkpoint's name for a weight, or None if it has no such tensor."""
        key = self.own_name(name)
        key = key if key in self._tensors else self._aliases.get(key, key)
        return key if name.startswith(self._prefix) and key in self._tensors else None

    def add_misfit(self, key: str, shard: Shard, like: torch.Tensor, problems: Problems) -> None:
        """Add a problem if this tensor of the checkpoint cannot be cut and cast to a weight."""
        dtype, shape, _ = self._tensors[key]
        if shard.shape is None:
            problems.add(key, "has a placement by which no checkpoint can be cut")
        elif shape != shard.shape:
            problems.add(key, f"the model has {list(shard.shape)}, the checkpoint {list(shape)}")
        elif dtype != like.dtype and not (dtype in _FLOATS and like.dtype in _FLOATS):
            problems.add(key, f"the model has {like.dtype}, the checkpoint {dtype}")
        elif shard.cut_from(torch.empty(shape, device="meta")).shape != like.shape:
            problems.add(key, f"its placement does not give the rank's {list(like.shape)}")

    def add_surplus(self, names: Collection[str], problems: Problems) -> None:
        """Add a problem for each tensor that lies in one of a program's modules, which lacks it."""
        own = {self.own_name(name) for name in names if name.startswith(self._prefix)}
        modules = {module for name in own for module in _modules_of(name)}
        used = own | {self.key_of(name) for name in names}
        unused = [key for key in self._tensors if key not in used and not _NEEDLESS.search(key)]
        # A number at the top is a further layer of a `Sequential`.
        inside = [x for x in unused if x.partition(".")[0].isdecimal() or modules & _modules_of(x)]
        for key in inside:
            problems.add(key, "is in the checkpoint, and the model has no such tensor")
        if unused and not problems:
            count = plural(len(unused), "tensor")
            log.info("left out: %s of parts that the program lacks, such as %s", count, unused[0])

    def tensor(self, key: str) -> torch.Tensor:
        return self._tensors[key].read()


def _best_prefix(names: Collection[str], tensors: Collection[str]) -> tuple[str, int]:
    """Return the beginning without which the most names are among the tensors, and how many."""
    found = Counter(
        name[:start]
        for name in names
        for start in range(len(name))
        if (start == 0 or name[start - 1] == ".") and name[start:] in tensors
    )
    prefix = min(found, key=lambda prefix: (-found[prefix], len(prefix)), default="")
    return prefix, found[prefix]


def _below(tensors: Mapping[str, Stored], top: str) -> dict[str, Stored]:
    """Return the tensors with one first name taken off. All others get a name that fits nothing."""
    return {
        x.removeprefix(f"{top}.") if x.startswith(f"{top}.") else f"/{x}": each
        for x, each in tensors.items()
    }


def _modules_of(name: str) -> set[str]:
    return {name[:at] for at, letter in enumerate(name) if letter == "."}
