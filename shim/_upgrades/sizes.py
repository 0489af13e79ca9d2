"""Find sizes that one program takes and another refuses. Nothing is computed for that."""

from __future__ import annotations

from collections.abc import Iterator

from .._calls.program.calls import CallCheck
from .._calls.sizes.check import SizeCheck
from .._calls.sizes.expressions import Place, Shapes, numbers_in
from .._calls.sizes.search import SizeSearch

_USUAL_SIZES = (*range(9), 100, 1000, 2**16)


def lost(old: CallCheck, new: CallCheck) -> Iterator[str]:
    """Yield a sentence for each dim with a size that only the old program takes."""
    for sizes, refusal in _taken_only_by(old, new):
        reason = refusal.partition("\n")[2].strip().partition("\n")[0]
        yield f"it no longer takes {sizes}: {reason}"


def gained(old: CallCheck, new: CallCheck) -> Iterator[str]:
    """Yield a size of each dim that only the new program takes."""
    return (sizes for sizes, _ in _taken_only_by(new, old))


def _taken_only_by(taking: CallCheck, refusing: CallCheck) -> Iterator[tuple[str, str]]:
    ours, theirs = taking.sizes, refusing.sizes
    if not (ours and theirs):
        return
    refusal = theirs.refusal(ours.contract.example)
    if refusal and not ours.refusal(ours.contract.example):
        yield "the sizes of its example", refusal
        return
    search = SizeSearch(ours.contract)
    names = {axis.place: axis.name for axis in ours.contract.axes}
    for dim in search.example:
        leaf, axis = dim
        for shapes in _candidates(search, dim, [ours, theirs]):
            refusal = theirs.refusal(shapes)
            if refusal and not ours.refusal(shapes):
                name = names[dim] or f"{taking.leaves[leaf].path}.shape[{axis}]"
                yield f"{name} = {shapes[leaf][axis]}", refusal
                break


def _candidates(search: SizeSearch, dim: Place, checks: list[SizeCheck]) -> Iterator[Shapes]:
    """Yield shapes with one dim at usual sizes, and around each number in either contract."""
    turns = {search.example[dim], 2 * search.example[dim]}
    for contract in (each.contract for each in checks):
        turns |= {x for axis in contract.axes for x in (axis.lower, axis.upper) if x}
        turns |= {x for guard in contract.conditions() for x in numbers_in(guard.holds)}
    sizes = {*_USUAL_SIZES, *(each + step for each in turns for step in (-1, 0, 1))}
    found = (search.near({dim: size}) for size in sorted(sizes) if size >= 0)
    return iter(dict.fromkeys(filter(None, found)))
