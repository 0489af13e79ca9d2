"""What the sweep found for each operator. `python -m matrix.operators` writes the file."""

from __future__ import annotations

import csv
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from ..._calls.graph.nodes import NodeInfo, value_of
from ..._patching.changes import Releases
from ..releases import SWEPT

FILE = Path(__file__).with_name("measured.csv")
# An operator is right if some of its calls came out as in eager, and none came out otherwise.
RIGHT = "right"
WRONG = "wrong"
FAILS = "fails"
UNTRIED = ""
BUT = " but "  # in a cell, before each use that did not compile


class Measured(NamedTuple):
    """An operator, at static sizes or at dynamic ones."""

    outcomes: tuple[str, ...] = (UNTRIED,) * len(SWEPT)  # on each release of `SWEPT`
    failing_uses: frozenset[str] = frozenset()  # the uses that did not compile

    def is_right_for(self, use: str) -> bool:
        return set(self.outcomes) == {RIGHT} and use not in self.failing_uses

    def on_installed_release(self) -> str:
        """Return the outcome on the last swept release up to this one, or else on the first."""
        return self.outcomes[sum(Releases(each).has_installed_iree() for each in SWEPT[1:])]


def of(node: Node, sizes: str | None = None) -> Measured:
    """Return what was measured for a node's operator, at its own kind of sizes by default."""
    return table().get((str(node.target), sizes or sizes_of(node)), Measured())


@functools.cache
def table() -> dict[tuple[str, str], Measured]:
    """Read the file, by operator and kind of sizes."""
    found = {}
    for row in csv.DictReader(FILE.read_text("utf-8").splitlines()):
        static = _read(row, "static")
        dynamic = _read(row, "dynamic")
        # Fewer calls are tried at dynamic sizes, so a fault at static ones counts there too.
        pairs = zip(static.outcomes, dynamic.outcomes, strict=True)
        outcomes = tuple(WRONG if first == WRONG else second for first, second in pairs)
        found[row["operator"], "static"] = static
        found[row["operator"], "dynamic"] = Measured(
            outcomes, static.failing_uses | dynamic.failing_uses
        )
    return found


def _read(row: dict[str, str], sizes: str) -> Measured:
    cells = [row[f"{sizes} {release}"].split(BUT) for release in SWEPT]
    failing = frozenset(use for _, *uses in cells for use in uses)
    return Measured(tuple(outcome for outcome, *_ in cells), failing)


def sizes_of(node: Node) -> str:
    """Say whether a node's tensors have "static" or "dynamic" sizes."""
    values = pytree.tree_leaves(list(map(value_of, [node, *node.all_input_nodes])))
    sizes = (size for each in values if torch.is_tensor(each) for size in each.shape)
    is_dynamic = any(isinstance(x, torch.SymInt) and x.node.expr.free_symbols for x in sizes)
    return "dynamic" if is_dynamic else "static"


def use_of(node: Node) -> str:
    """Describe what tells calls of an operator apart: ranks, modes, a dtype and used results."""
    words = []
    for value in map(value_of, pytree.tree_leaves((node.args, node.kwargs))):
        if isinstance(value, torch.Tensor):
            words.append(str(value.dim()))
        elif isinstance(value, str):
            words.append(value.replace(" ", ""))
        elif isinstance(value, torch.dtype):
            words.append("dtype")
    if NodeInfo(node).arguments.get("dropout_p"):
        words.append("dropout")
    if isinstance(value_of(node), tuple) and any(x.args[1] and x.users for x in node.users):
        words.append("all-results")
    return " ".join(words) or "plain"
