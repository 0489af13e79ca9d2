"""The layers of a table of patches, and which patches a user's switches choose."""

from __future__ import annotations

import difflib
import functools
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

from .changes import Patch, Read

VARIABLE = "TORCH_EXPORT_SHIM"


@dataclass(frozen=True)
class Layer:
    """The patches of one subject. They are listed in the table's module of the same name."""

    name: str
    needs: tuple[str, ...] = ()  # all the layers, direct or not, without which it is left out
    export: str | None = None  # the class through which it joins the pipeline of an export


@dataclass(frozen=True)
class Switches:
    """The names of the layers and patches that a user wants, and of those to leave out."""

    only: tuple[str, ...] = ()  # none means all
    without: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Switches:
        """Read a setting such as `specs,files` or `-small-sizes`."""
        names = [each for each in text.lower().replace(",", " ").split() if each != "on"]
        only = (each for each in names if not each.startswith("-"))
        return cls(tuple(only), tuple(each[1:] for each in names if each.startswith("-")))

    def __str__(self) -> str:
        return ",".join([*self.only, *(f"-{each}" for each in self.without)]) or "on"


class Table:
    """Reads the patches of a layer only when they are asked for."""

    def __init__(self, layers: Sequence[Layer], package: str) -> None:
        self.layers = {each.name: each for each in layers}
        self._package = package

    def patches_of(self, layer: str) -> tuple[Patch, ...]:
        return tuple(self._module(layer).PATCHES)

    def reads_of(self, layer: str) -> tuple[Read, ...]:
        """Return the private names that a layer uses without changing them."""
        return tuple(self._module(layer).READS)

    @functools.cached_property
    def patches(self) -> dict[str, Patch]:
        return {each.id: each for layer in self.layers for each in self.patches_of(layer)}

    def chosen(self, switches: Switches) -> dict[Patch, Layer]:
        """Return the patches that are wanted or needed, less all that need an unwanted one."""
        self._refuse_unknown([*switches.only, *switches.without])
        wanted = set(switches.only or self.layers)
        named = wanted - self.layers.keys()
        for layer in self.layers.values():
            own = [x for x in self.patches_of(layer.name) if x.id in named] if named else []
            if own or layer.name in wanted:
                wanted |= {*layer.needs, *(id for each in own for id in each.requires)}
        return {
            patch: layer
            for layer in self.layers.values()
            if layer.name in wanted or named
            for patch in self.patches_of(layer.name)
            if wanted & {layer.name, patch.id}
            if {patch.id, *patch.requires, layer.name, *layer.needs}.isdisjoint(switches.without)
        }

    def _refuse_unknown(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.layers and name not in self.patches:
                known = [*self.layers, *self.patches]
                nearest = ", ".join(map(repr, difflib.get_close_matches(name, known, cutoff=0.3)))
                raise ValueError(
                    f"the shim has no layer or patch {name!r:.80}. The nearest are "
                    f"{nearest or ', '.join(self.layers)}; `python -m shim status` lists all"
                )

    def _module(self, layer: str) -> ModuleType:
        return importlib.import_module(f".{layer}", self._package)
