"""Find a program's weights in the whole model's checkpoint, and cut out each rank's shard."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .._calls.program.rank import Shard
from .._errors import Problems, StructureError
from .run.archives import File

_INDEX = "*.safetensors.index.json"
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_OTHERS = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BOOL": "bool", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
}


class Checkpoint:
    """A safetensors file, or a folder of them with its index. At first it reads only headers."""

    def __init__(self, path: File) -> None:
        self.path = Path(path)
        self.files = _files_in(self.path)
        self._homes: dict[str, Path] = {}
        self._types: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._aliases: dict[str, str] = {}  # safetensors notes there what it has dropped as tied
        for file in self.files:
            with _opened(file) as tensors:
                self._aliases |= tensors.metadata() or {}
                for name in tensors.keys():  # noqa: SIM118 (it is no mapping)
                    if self._homes.setdefault(name, file) != file:
                        raise StructureError(f"{name} is in {self._homes[name]} and in {file}")
                    header = tensors.get_slice(name)
                    self._types[name] = header.get_dtype(), tuple(header.get_shape())

    def prefix_of(self, names: Sequence[str]) -> str:
        """The beginning of these names that the checkpoint's lack: the one that finds the most."""
        found = Counter(
            name[:start]
            for name in dict.fromkeys(names)
            for start in range(len(name))
            if (start == 0 or name[start - 1] == ".") and name[start:] in self._homes
        )
        return min(found, key=lambda prefix: (-found[prefix], len(prefix)), default="")

    def key_of(self, name: str, prefix: str) -> str | None:
        """The checkpoint's name for a weight, or None if it has no such tensor."""
        key = name.removeprefix(prefix)
        key = key if key in self._homes else self._aliases.get(key, key)
        return key if name.startswith(prefix) and key in self._homes else None

    def add_misfit(self, key: str, shard: Shard, like: torch.Tensor, problems: Problems) -> None:
        """Add a problem if this tensor of the checkpoint cannot be cut and cast to a weight."""
        dtype, shape = self._types[key]
        is_float = dtype in _FLOATS and like.dtype in _FLOATS.values()
        if shard.shape is None:
            problems.add(key, "has a placement by which no checkpoint can be cut")
        elif shape != shard.shape:
            problems.add(key, f"the model has {list(shard.shape)}, the checkpoint {list(shape)}")
        elif not (is_float or f"torch.{_OTHERS.get(dtype)}" == str(like.dtype)):
            problems.add(key, f"the model has {like.dtype}, the checkpoint {dtype}")
        elif shard.cut_from(torch.empty(shape, device="meta")).shape != like.shape:
            problems.add(key, f"its placement does not give the rank's {list(like.shape)}")

    def tensor(self, key: str) -> torch.Tensor:
        with _opened(self._homes[key]) as tensors:
            tensor: torch.Tensor = tensors.get_tensor(key)
        return tensor


def _files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise StructureError(f"there is no checkpoint {path}")
    if not (path.is_dir() or path.match(_INDEX)):
        return [path]
    indices = sorted(path.glob(_INDEX)) if path.is_dir() else [path]
    if len(indices) > 1:
        raise StructureError(f"{path} has several indices; name one, such as {indices[0]}")
    files = _listed_in(indices[0]) if indices else sorted(path.glob("*.safetensors"))
    if not files:
        raise StructureError(f"{path} holds no safetensors file")
    return files


def _listed_in(index: Path) -> list[Path]:
    try:
        homes: Mapping[str, str] = json.loads(index.read_bytes())["weight_map"]
        # Only a name counts, so that an index cannot lead out of its folder.
        return [index.with_name(name) for name in sorted(set(homes.values()))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise StructureError(f"{index} is no index of a checkpoint: {error!r}") from None


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import safetensors

    try:
        # The system refuses to map a file that is larger than its memory, as torch would map it.
        tensors = safetensors.safe_open(file, "pt", backend="pread")
    except (safetensors.SafetensorError, OSError) as error:
        raise StructureError(
            f"{file} is no whole safetensors file; is it missing, cut short, a Git LFS pointer "
            f"or a pickle? ({error})"
        ) from None
    with tensors:
        yield tensors
