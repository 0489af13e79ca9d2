"""Convert the published names and layouts of a checkpoint by the mapping of transformers."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._errors import StructureError
from ..._progress import log
from .reading import Stored


def converted(tensors: Mapping[str, Stored], folder: Path) -> dict[str, Stored] | None:
    """Return the tensors as `from_pretrained` gives them to its model, or None without one."""
    if not ((folder / "config.json").exists() and importlib.util.find_spec("transformers")):
        return None
    try:
        model = _model_in(folder)
        mapping = importlib.import_module("transformers.conversion_mapping")
    except Exception as error:  # a model that it does not know, or a release that converts nothing
        log.debug("transformers cannot convert %s: %r", folder, error)
        return None
    try:
        return _converted(tensors, model, mapping.get_model_conversion_mapping(model))
    except Exception as error:
        # A tensor may keep its name and change its layout, so the stored ones are not safe to use.
        raise StructureError(
            f"transformers cannot convert {folder} for {type(model).__name__}: {error!r:.500}. To "
            "take the tensors as they are stored, name a copy without the config.json"
        ) from error


def _model_in(folder: Path) -> Any:
    """Build the model without weights. No setting in its configuration may fetch or run code."""
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    cls = getattr(transformers, config.architectures[0])
    with torch.device("meta"):
        return cls._from_config(config, attn_implementation="eager", experts_implementation="eager")


def _converted(
    tensors: Mapping[str, Stored], model: Any, transforms: Sequence[object]
) -> dict[str, Stored]:
    loading = importlib.import_module("transformers.core_model_loading")
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state = model.state_dict()
    found = {}
    sources: dict[str, list[tuple[str, Stored]]] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if name not in state:
            found[key] = tensors[key]
        elif pattern is None:
            found[name] = tensors[key]
        else:
            sources.setdefault(name, []).append((pattern, tensors[key]))
    for name, parts in sources.items():
        convert = functools.partial(_convert, by_pattern[parts[0][0]], model, name, parts)
        for target, outline in convert(_outline).items():
            read = functools.partial(_read, convert, target)
            found[target] = Stored(outline.dtype, tuple(outline.shape), read)
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    kept = (x for x in found if x in state or not any(re.search(each, x) for each in ignored))
    return {name: found[name] for name in kept}


_Load = Callable[[Stored], torch.Tensor]


def _convert(
    converter: Any, model: Any, name: str, parts: list[tuple[str, Stored]], load: _Load
) -> dict[str, torch.Tensor]:
    """Make the model's tensors from some of the checkpoint's, such as those of all experts."""
    converter = copy.deepcopy(converter)
    for pattern, stored in parts:
        converter.add_tensor(name, name, pattern, functools.partial(load, stored))
    results = converter.convert(name, model=model, config=model.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}


def _outline(stored: Stored) -> torch.Tensor:
    assert isinstance(stored.dtype, torch.dtype)
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _read(convert: Callable[[_Load], Mapping[str, torch.Tensor]], name: str) -> torch.Tensor:
    return convert(lambda stored: stored.read())[name]
