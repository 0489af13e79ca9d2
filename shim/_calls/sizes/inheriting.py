"""Pass a program's contract on to a trace that runs the program's graph node by node."""

from __future__ import annotations

from collections.abc import Sequence

from ..._specs.programs.symbols import sizes_of
from . import capture
from .contract import Contract
from .expressions import evaluator
from .hooks import discarding_guards


def inherit(contract: Contract, inputs: Sequence[object]) -> None:
    """Make the running trace demand a contract of these traced inputs."""
    shapes = list(map(sizes_of, inputs))
    outer = capture.current.get()
    if outer:
        outer.called.append((lambda: contract, shapes))
    # The contract requires these. Torch must know them too, to trace the graph's shapes again.
    for axis in contract.axes:
        size = shapes[axis.place[0]][axis.place[1]]
        if axis.equals is not None:
            discarding_guards(bool, size == evaluator(axis.equals)(shapes))
        if axis.lower > 2:
            discarding_guards(bool, size >= axis.lower)
        if axis.upper is not None:
            discarding_guards(bool, size <= axis.upper)
