"""`shim.vouch`: the user's word that a program is right at sizes where it was not shown to be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch.export import ExportedProgram

from ..._errors import Problems, StructureError
from ..graph.programs import editable
from ..sizes.contract import Axis, Finding, Guard
from ..sizes.expressions import places, size
from .calls import CallCheck
from .record import Record


def vouch(program: ExportedProgram, sizes: Mapping[str, int | Iterable[int]]) -> ExportedProgram:
    """Return a copy of the program that takes these sizes without proof. It shares the weights.

    `sizes` has a size or several for each dim, under the name that `explain` shows. This lifts
    only the refusals that advise it. Bounds stay, and so do the model's tests of larger sizes.

    Raises:
        StructureError: the program has no such dim, or no record of its sizes.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError("vouch takes an ExportedProgram; load a file with torch.export.load")
    check = CallCheck(program).sizes
    if check is None:
        raise StructureError("the program has no record of its sizes, so torch's own checks apply")
    axes = {check.wording.name_of(axis.place): axis for axis in reversed(check.contract.axes)}
    guards = list(check.contract.guards)
    problems = Problems()
    for name, given in sizes.items():
        values = list(given) if isinstance(given, Iterable) else [given]
        if name not in axes:
            problems.add_unknown("", "dim", name, axes)
        elif not all(type(each) is int and each >= 0 for each in values):
            problems.add(name, f"{given!r} is neither a size nor a list of sizes")
        else:
            for value in values:
                guards = _vouching_for(axes[name], value, guards)
    problems.raise_any("cannot vouch for these sizes")
    copy = editable(program)
    contract = check.contract._replace(guards=tuple(guards))
    Record.of(program)._replace(contract=contract).store_in(copy)
    return copy


def _vouching_for(axis: Axis, value: int, guards: list[Guard]) -> list[Guard]:
    """Excuse each guard that reads the axis, wherever that has this size."""
    finding = ("==", size(axis.place), value), Finding.VOUCHED
    related = {axis.place, *places(axis.equals)}
    # A call counts as excused if it breaks a guard, and what only an operator asked has none.
    own = Guard(("!=", size(axis.place), value), "", is_excusable=True)
    if all(each.holds != own.holds for each in guards):
        guards = [*guards, own]
    return [
        each._replace(findings=(finding, *each.findings))
        if each.is_excusable and not related.isdisjoint(places(each.holds))
        else each
        for each in guards
    ]
