"""Choose the files of a checkpoint, and read their headers and tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..._errors import StructureError

_INDEX = "*.safetensors.index.json"
_DTYPES = {
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BOOL": "bool", "C64": "complex64", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{"F8_E8M0": "float8_e8m0fnu"},
}


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    dtype: torch.dtype | str  # as safetensors calls it, if this torch lacks it
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]


def files_in(path: Path) -> list[Path]:
    """Return the files of a checkpoint. In a folder, choose them as transformers does."""
    if not path.exists():
        raise StructureError(f"there is no checkpoint {path}")
    if not path.is_dir():
        return _listed_in(path) if path.match(_INDEX) else [path]
    if (path / "adapter_config.json").exists():
        raise StructureError(
            f"{path} has an adapter, which transformers would apply. Merge it with peft's "
            "`merge_and_unload`, or name the file of the base model"
        )
    for name in "model.safetensors", "model.safetensors.index.json":
        if (path / name).exists():
            return files_in(path / name)
    indices = sorted(path.glob(_INDEX))
    if len(indices) > 1:
        raise StructureError(f"{path} has several indices; name one, such as {indices[0]}")
    if indices:
        return _listed_in(indices[0])
    files = sorted(path.glob("*.safetensors"))
    if not files:
        raise StructureError(f"{path} holds no safetensors file")
    # A variant, such as `model.fp16.safetensors`, counts only if there is nothing else.
    return [each for each in files if len(each.suffixes) == 1] or files


def headers_of(files: list[Path]) -> tuple[dict[str, Stored], dict[str, str]]:
    """Return the tensors by name, and the names that safetensors has dropped as tied to others."""
    tensors: dict[str, Stored] = {}
    aliases: dict[str, str] = {}
    homes: dict[str, Path] = {}
    for file in files:
        with _opened(file) as opened:
            aliases |= opened.metadata() or {}
            for name in opened.keys():  # noqa: SIM118 (it is no mapping)
                if homes.setdefault(name, file) != file:
                    raise StructureError(f"{name} is in {homes[name]} and in {file}")
                header = opened.get_slice(name)
                dtype = getattr(torch, _DTYPES.get(header.get_dtype(), ""), header.get_dtype())
                read = functools.partial(_read, file, name)
                tensors[name] = Stored(dtype, tuple(header.get_shape()), read)
    return tensors, aliases


def _read(file: Path, name: str) -> torch.Tensor:
    with _opened(file) as opened:
        tensor: torch.Tensor = opened.get_tensor(name)
    return tensor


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
