"""Say what a contract demands, in the user's names for the arguments and their dims."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set

from .contract import Contract, Finding, Guard
from .expressions import Expr, Place, Shapes, evaluator, places, show, size

_DERIVED = re.compile(r"(?:(\d+)\*)?([^\W\d]\w*)(?: ([+-]) (\d+))?")  # as torch names `2 * n + 1`


def root_of_name(name: str) -> str | None:
    """Return `n` for the dim `2*n + 1`, and None for a dim that is not derived."""
    derived = _DERIVED.fullmatch(name)
    return derived[2] if derived and derived[2] != name else None


class Wording:
    """Words the conditions of one contract."""

    def __init__(self, contract: Contract, paths: Sequence[str], ints: Set[int]) -> None:
        """Take the path of each leaf, and the numbers of the leaves that are dynamic ints."""
        self._contract = contract
        self._paths = paths
        self._ints = ints
        self._axes = {axis.place: axis for axis in contract.axes}

    def broken(self, guard: Guard, shapes: Shapes) -> tuple[str, str]:
        """Word a guard that a call breaks: the argument's path, and what is wrong with it."""
        involved = list(dict.fromkeys(places(guard.holds)))
        at = f" at {guard.line}" if guard.line else ""
        if guard in self._contract.guards:
            path, sizes = self.sizes(involved, shapes)
            return path, f"{sizes}, but was traced for {self.show(guard.holds)}{at}"
        test, _, allowed = guard.holds  # type: ignore[misc]
        path, sizes = self.sizes(involved[:1], shapes)
        if not isinstance(allowed, tuple):
            words = {"==": "only", ">=": "at least", "<=": "at most"}[test]
            return path, f"{sizes}; the program takes {words} {allowed}"
        if len(involved) == 1:  # the root of a derived dim is on no axis of its own
            return path, f"{sizes}; the program takes {self.show(allowed)}, for a whole number"
        others = ", ".join(": ".join(self.sizes([each], shapes)) for each in involved[1:])
        wanted = f"{self.show(allowed)} = {evaluator(allowed)(shapes)}"
        return path, f"{sizes}; the program takes {wanted}{at} ({others})"

    def advice(self, found: Finding | None, involved: Sequence[Place], shapes: Shapes) -> str:
        """Say why sizes that the program might have taken are refused, and what to do."""
        if found is Finding.DIFFERS:
            return "The model computes something else there. Export it again with that size static."
        if found is Finding.FAILS:
            return "The model itself failed there, when it was tried at export."
        small = [(leaf, axis) for leaf, axis in involved if shapes[leaf][axis] < 2]
        sizes = {self.name_of(at): shapes[at[0]][at[1]] for at in small or involved}
        return (
            "The program has not been compared with its model there. Export it again, with real "
            f"weights. If you know that it is right, use shim.vouch(program, {sizes})."
        )

    def demand(self, guard: Guard) -> str:
        """Say what a condition asks of a call, for a message that cannot hold its sizes."""
        leaf, index = next(places(guard.holds))
        what = "the int" if leaf in self._ints else f"axis {index}"
        at = f" at {guard.line}" if guard.line else ""
        if guard in self._contract.guards:
            return self.traced_for(guard.holds) + at
        test, _, allowed = guard.holds  # type: ignore[misc]
        name = self._axes[leaf, index].name
        what += f" ({name!r})" if name else ""
        words = {"==": "", ">=": "at least ", "<=": "at most "}[test]
        source = next(places(allowed), None)
        of = f" of {self._paths[source[0]]}" if source and source != (leaf, index) else ""
        return f"{self._paths[leaf]}: {what} must be {words}{self.show(allowed)}{of}{at}"

    def traced_for(self, condition: Expr) -> str:
        leaf, _ = next(places(condition))
        return f"{self._paths[leaf]}: the program was traced for {self.show(condition)}"

    def sizes(self, involved: Sequence[Place], shapes: Shapes) -> tuple[str, str]:
        """Return the first argument's path, and the sizes in words."""
        first = self._paths[involved[0][0]]
        parts = []
        for leaf, index in involved[:3]:
            axis = self._axes.get((leaf, index))
            path = self._paths[leaf]
            text = "the int" if leaf in self._ints else f"axis {index}"
            text += f" of {path}" if path != first else ""
            text += f" ({axis.name!r})" if axis and axis.name else ""
            parts.append(f"{text} is {shapes[leaf][index]}")
        return first, " and ".join(parts)

    def show(self, expr: Expr) -> str:
        """Write an expression in the user's names."""
        names: dict[Expr, str] = {}
        for place in places(expr):
            name = self.name_of(place)
            names[size(place)] = name
            derived = _DERIVED.fullmatch(name)
            if derived and name != derived[2]:
                factor, root, sign, offset = derived.groups()
                undone = ("+", size(place), -int(sign + offset)) if offset else size(place)
                names[undone if factor is None else ("//", undone, int(factor))] = root
        return show(expr, names)

    def name_of(self, place: Place) -> str:
        leaf, index = place
        axis = self._axes.get(place)
        if axis and axis.name:
            return axis.name
        return self._paths[leaf] + ("" if leaf in self._ints else f".shape[{index}]")
