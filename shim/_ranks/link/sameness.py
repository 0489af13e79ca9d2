"""Show which values are the same on which ranks, without running anything.

This is value numbering. Equal inputs and weights get one number, and so do equal operators on
equal numbers. Two values with one number are the same in every call; of others nothing is known.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch.fx import Node

from ..._calls.graph import aliasing
from ..._calls.graph.nodes import NodeInfo, value_of
from . import transfers
from .parts import Part
from .schedule import Collective, Step

aten = torch.ops.aten

# A write of all of their result is a write of all of their argument.
_SAME_ELEMENTS = (
    aten.alias.default,
    aten.detach.default,
    aten.permute.default,
    aten.t.default,
    aten.transpose.int,
    aten.unsqueeze.default,
    aten.view.default,
)
# Of the argument at this position they read only the shape and the dtype.
_READS_NO_VALUES = {
    **dict.fromkeys(("empty_like", "full_like", "ones_like", "zeros_like", "copy", "copy_"), 0),
    **dict.fromkeys(("new_empty", "new_full", "new_ones", "new_zeros"), 0),
    **dict.fromkeys(("expand_as", "reshape_as", "type_as", "view_as"), 1),
}
# An operator draws no random numbers if one of these arguments is 0 or false.
_RANDOM_IF = ("dropout_p", "p", "train", "training")


class Sameness:
    """Numbers the values of all ranks."""

    def __init__(
        self,
        parts: Sequence[Part],
        steps: Sequence[Step | Collective],
        inputs: Mapping[Node, Hashable],
    ) -> None:
        """Number all nodes. `inputs` has equal keys for placeholders that get equal arguments."""
        state = dict(_equal_weights(parts))
        # State is the same at the start of every call only if it is so at the end of each.
        while True:
            self._run(parts, steps, {**inputs, **state})
            after: dict[Node, Hashable] = {
                node: (state[node], self._numbers[node]) for node in state
            }
            if len(set(after.values())) == len(set(state.values())):
                break
            state = after

    def number_of(self, value: object) -> Hashable:
        """Return the number of a node or a constant, at the end of the call."""
        return self._numbers[value] if isinstance(value, Node) else repr(value)

    def is_random(self, value: object) -> bool:
        """Return whether a value follows from random numbers, which each rank draws for itself."""
        return value in self._random if isinstance(value, Node) else False

    def _run(
        self,
        parts: Sequence[Part],
        steps: Sequence[Step | Collective],
        placeholders: Mapping[Node, Hashable],
    ) -> None:
        self._known: dict[Hashable, int] = {}
        self._numbers = {node: self._numbered(key) for node, key in placeholders.items()}
        self._storage = {node: node for node in placeholders}
        self._aliases = defaultdict(list, {node: [node] for node in placeholders})
        self._random: set[Node] = set()
        self.written: set[Node] = set()  # the placeholders among them are inputs or state
        for step in steps:
            if isinstance(step, Collective):
                self._collective(step)
            else:
                self._step(*step)
        for part in parts:
            self._numbers |= {old: self._numbers[new] for old, new in part.new_values.items()}
            self.written.update(part.new_values)

    def _numbered(self, *key: Hashable) -> int:
        return self._known.setdefault(key, len(self._known))

    def _define(self, node: Node, number: int, base: Node | None = None) -> None:
        self._numbers[node] = number
        self._storage[node] = self._storage[base] if base else node
        self._aliases[self._storage[node]].append(node)

    def _collective(self, collective: Collective) -> None:
        calls = [NodeInfo(step.node).arguments for step in collective.steps]
        for position, (_, node) in enumerate(collective.steps):
            senders = transfers.senders(node, len(calls))
            sent = tuple(self._numbers[calls[each]["input"]] for each in senders)
            operation = calls[position].get("reduce_op")
            share = None if transfers.is_same_for_all(node) else node
            self._define(node, self._numbered(node.target, operation, sent, share))

    def _step(self, part: Part, node: Node) -> None:
        value = node.meta.get("val")
        if node.op == "get_attr":
            self._define(node, self._numbered(_code_of(part, node)))
        elif NodeInfo(node).is_collective:
            awaited = node.all_input_nodes[0]
            self._define(node, self._numbers[awaited], awaited)
        elif isinstance(value, torch.SymInt) and self._is_of_inputs(part, value):
            self._define(node, self._numbered("size", self._size(part, value)))
        else:
            number = self._numbered(node.target, self._arguments(part, node), _chance_of(node))
            self._define(node, number, _base_of(node))
            for target in _written_by(node):
                self._write(node, target)
            if _chance_of(node) or not self._random.isdisjoint(node.all_input_nodes):
                owners = (self._storage[each] for each in _written_by(node))
                self._random.update([node], *(self._aliases[each] for each in owners))

    def _arguments(self, part: Part, node: Node) -> str:
        args: list[object] = list(torch.fx.node.map_arg(node.args, self._as_text))
        kwargs = torch.fx.node.map_arg(node.kwargs, self._as_text)
        position = _READS_NO_VALUES.get(NodeInfo(node).name, len(args))
        if position < len(args):
            like = value_of(node.args[position])
            if all(self._is_of_inputs(part, size) for size in like.shape):
                args[position] = like.dtype, [self._size(part, size) for size in like.shape]
        if "as_strided" in str(node.target):  # it may read all of the memory behind its argument
            args.append(self._as_text(self._storage[node.all_input_nodes[0]]))
        return repr((args, {name: each for name, each in kwargs.items() if name != "device"}))

    def _as_text(self, node: Node) -> str:
        return f"%{self._numbers[node]}"

    def _is_of_inputs(self, part: Part, size: int | torch.SymInt) -> bool:
        return self._size(part, size) is not None

    def _size(self, part: Part, size: int | torch.SymInt) -> Hashable:
        return part.check.symbols.restate_or_none(size)

    def _write(self, node: Node, target: Node) -> None:
        """Give new numbers to a written tensor and to all that shares its memory."""
        number = self._numbers[node]
        storage = self._storage[target]
        self.written.add(storage)
        where = self._numbers[target]
        for alias in self._aliases[storage]:
            self._numbers[alias] = self._numbered("written", self._numbers[alias], where, number)
        self._numbers[node] = number
        if _base_of(node) is not target or len(list(_written_by(node))) > 1:
            return
        if "as_strided" in str(target.target):  # whose elements may overlap
            return
        # The result is the target, so neither depends on the old values but through `number`.
        self._numbers[target] = number
        while target.target in _SAME_ELEMENTS or _is_in_place(target):
            options = repr(_static(target.args[1:]))
            number = self._numbered("base of", target.target, options, number)
            target = target.all_input_nodes[0]
            shape = str(_static(list(target.meta["val"].shape)))
            self._numbers[target] = self._numbered(number, shape)


def _static(values: object) -> object:
    """Replace each node and symbolic size by a question mark, since names differ by rank."""
    if isinstance(values, list | tuple):
        return list(map(_static, values))
    return "?" if isinstance(values, Node | torch.SymInt) else values


def _equal_weights(parts: Sequence[Part]) -> Iterator[tuple[Node, Hashable]]:
    """Yield, for each weight, its name and the first rank on which it has these values."""
    distinct: dict[str, list[Part]] = defaultdict(list)
    for part in parts:
        for node, name in part.weights.items():
            equal = (x for x in distinct[name] if x.has_same_weight(part, name))
            first = next(equal, part)
            if first is part:
                distinct[name].append(part)
            yield node, (name, first.rank)


def _code_of(part: Part, node: Node) -> Hashable:
    """Return a key for a branch of `cond` or its kin. A random branch gets a key of its own."""
    module = operator.attrgetter(str(node.target))(part.program.graph_module)
    if not isinstance(module, torch.fx.GraphModule):
        return node
    graphs = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    is_random = any(_chance_of(x) for each in graphs for x in each.graph.nodes)
    return node if is_random else tuple(each.code for each in graphs)


def _chance_of(node: Node) -> Node | None:
    """Return the node itself if its result may differ from one run to the next."""
    if not NodeInfo(node).has_tag(torch.Tag.nondeterministic_seeded):
        return None
    arguments = NodeInfo(node).arguments
    return node if all(arguments.get(name) != 0 for name in _RANDOM_IF) else None


def _base_of(node: Node) -> Node | None:
    """Return the argument that the result may share its memory with."""
    _, *bases = itertools.islice(aliasing.bases_of(node), 2)
    return bases[0] if bases else None


def _is_in_place(node: Node) -> bool:
    is_method = str(node.target).split(".")[-2:][0].endswith("_")
    is_inplace_view = NodeInfo(node).has_tag(torch.Tag.inplace_view)
    return is_method and not is_inplace_view and list(_written_by(node)) == list(node.args[:1])


def _written_by(node: Node) -> Iterator[Node]:
    if not NodeInfo(node).is_operator:
        return
    arguments = NodeInfo(node).arguments
    yield from aliasing.written_by(node)
    # A norm in training writes to its statistics, though its schema does not say so.
    if arguments.get("training") or arguments.get("use_input_stats"):
        statistics = arguments.get("running_mean"), arguments.get("running_var")
        yield from (each for each in statistics if isinstance(each, Node))
