"""What a model has read of its inputs besides their sizes, as data. Saved records hold it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..._compat import Json
from ..._specs.arguments.conform import Change
from ..sizes.capture import Capture
from ..sizes.contract import as_tuples
from ..sizes.provenance import storages_in
from .refills import Refill


class Reads(NamedTuple):
    """What a call must keep as the example had it. A number is that of a leaf of the call."""

    # For each input whose dtype was read: its number, whether it was read exactly, and the line.
    dtypes: tuple[tuple[int, bool, str], ...] = ()
    layouts: tuple[tuple[int, str], ...] = ()
    # Groups of inputs that the model compares by `is`. No two in a group may be the same tensor.
    identities: tuple[tuple[int, ...], ...] = ()
    # The ways in which a call's containers may not differ from the example's.
    containers: tuple[Change, ...] = ()
    # The paths of the input containers whose changes a program cannot repeat.
    changed: tuple[str, ...] = ()
    refills: tuple[Refill, ...] = ()  # the changes that it repeats
    # The names of the fields of registered nodes that matter, though flattening drops them.
    fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, capture: Capture, inputs: Sequence[object]) -> Reads:
        """Return what a trace has read of the tensors that its graph holds for the leaves."""
        dtypes = capture.dtypes.reads_by_storage()
        layouts = capture.layouts.visible_roots()
        storages = [(leaf, x) for leaf, each in enumerate(inputs) for x in storages_in(each)]
        return cls(
            tuple((leaf, *dtypes[each]) for leaf, each in storages if each in dtypes),
            tuple((leaf, layouts[each]) for leaf, each in storages if each in layouts),
        )

    def merged(self, other: Reads) -> Reads:
        """Return what both have read of the same leaves."""
        pairs = zip(self, other, strict=True)
        return Reads._make(tuple(dict.fromkeys((*ours, *theirs))) for ours, theirs in pairs)

    def leaves(self) -> set[int]:
        firsts = [leaf for leaf, _, _ in self.dtypes] + [leaf for leaf, _ in self.layouts]
        return {*firsts, *(leaf for group in self.identities for leaf in group)}

    @classmethod
    def from_json(cls, data: Json) -> Reads:
        return cls(
            tuple((int(leaf), bool(exactly), str(line)) for leaf, exactly, line in data["dtypes"]),
            tuple((int(leaf), str(line)) for leaf, line in data["layouts"]),
            tuple(tuple(map(int, group)) for group in data["identities"]),
            tuple(map(Change, data["containers"])),
            tuple(map(str, data["changed"])),
            tuple(map(Refill._make, as_tuples(data.get("refills", [])))),
            tuple(map(str, data.get("fields", []))),
        )
