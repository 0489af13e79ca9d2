"""Decide how each input and result is shared out, and refuse what could differ between ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._errors import Problems
from ..._specs.arguments.tensors import resized
from ..._specs.arguments.tree import TreeNode
from ..._verify.identical import same_values
from . import replicas, splits
from .parts import HEADLINE, Part
from .sameness import Sameness
from .schedule import schedule
from .splits import Index, Split

_NOT_THE_SAME = "cannot be shown to be the same on"
_IS_RANDOM = (
    "it is random, so draw it on one rank and use `dist.broadcast`, or sample in the caller"
)


class Plan:
    """How the ranks' programs join: the order of their nodes, and the split of each tensor."""

    def __init__(self, parts: Sequence[Part], placements: object, output_placements: object):
        self.parts = parts
        self.devices = {part.rank: device for device, part in enumerate(parts)}
        self.steps = list(schedule(parts))
        replicas.refuse_other_weights(parts)
        self.call = parts[0].call.with_containers(parts[0].program.call_spec.in_spec)
        self._by_rank = {part.rank: part for part in parts}
        self._examples = {part.rank: part.examples() for part in parts}
        self.has_examples = None not in self._examples.values()
        self._reader = splits.Reader(parts)

        self.inputs = self._read_inputs(placements)
        self.shard_shapes = [self._shapes(number) for number in range(len(self.inputs))]
        self.outputs, paths = self._read_outputs(output_placements)
        keys = {
            node: (number, self.inputs[number].indices[part.rank])
            for part in parts
            for number, node in enumerate(part.inputs)
        }
        sameness = Sameness(parts, self.steps, keys)
        self.written = sameness.written
        inputs = dict(zip((leaf.path for leaf in self.call.leaves()), self.inputs, strict=True))
        replicas.refuse_mixed_operands(parts, inputs, sameness)
        self._refuse_what_may_differ(sameness, paths)

    def is_written(self, number: int) -> bool:
        return any(part.inputs[number] in self.written for part in self.parts)

    def shards(self, number: int, *, as_traced: bool) -> dict[Index, Any]:
        """Return the examples of one input, as they were given or at the sizes that were traced."""
        holders = self.inputs[number].holders()
        return {x: self._example(ranks[0], number, as_traced) for x, ranks in holders.items()}

    def whole_examples(self, *, as_traced: bool) -> list[object]:
        numbered = enumerate(self.inputs)
        return [split.join(self.shards(at, as_traced=as_traced)) for at, split in numbered]

    def _shapes(self, number: int) -> dict[Index, tuple[int, ...]]:
        holders = self.inputs[number].holders().items()
        return {index: self._by_rank[ranks[0]].contract.example[number] for index, ranks in holders}

    def _example(self, rank: int, number: int, as_traced: bool) -> Any:
        part = self._by_rank[rank]
        examples = self._examples[rank]
        traced = part.call.leaves()[number].value
        shape = part.contract.example[number]
        if not isinstance(traced, Tensor):
            return shape[0] if isinstance(traced, torch.SymInt) else traced
        if examples is None:
            return torch.zeros(shape, dtype=traced.dtype, device=traced.device)
        return resized(examples[number], dict(enumerate(shape))) if as_traced else examples[number]

    def _read_inputs(self, placements: object) -> list[Split]:
        problems = Problems(theirs="placements has")
        given = self._reader.of_call(self.call, placements, problems)
        problems.raise_any("placements does not fit the arguments")
        found = []
        for number, leaf in enumerate(self.call.leaves()):
            split = given.get(leaf, Split.replicated(list(self.devices)))
            found.append(split)
            rank = None if leaf in given else self._rank_with_another_example(number)
            if rank is not None:
                problems.add(
                    leaf.path,
                    f"has other examples on rank {self.parts[0].rank} and rank {rank}; give it a "
                    "placement: Shard(dim), or Replicate() if all ranks are to get the same",
                )
            elif peers := self._parted_against_examples(number, split):
                problems.add(
                    leaf.path,
                    f"this placement gives the input's shards to ranks {peers}, which work on one "
                    "and the same example; give it a placement for each axis of the mesh, such as "
                    "(Shard(0), Replicate())",
                )
            elif not self._fit_together(number, split):
                problems.add(leaf.path, "the ranks take shapes that do not make up one tensor")
        problems.raise_any(HEADLINE)
        return found

    def _rank_with_another_example(self, number: int) -> int | None:
        first, *others = (self._example(rank, number, False) for rank in self.devices)
        pairs = zip(self.parts[1:], others, strict=True)
        return next((part.rank for part, each in pairs if not same_values(first, each)), None)

    def _parted_against_examples(self, number: int, split: Split) -> list[int] | None:
        """Find a group that gets several shards, although its examples are all the same."""
        if not split.dims or self._rank_with_another_example(number) is None:
            return None
        examples = {rank: self._example(rank, number, False) for rank in self.devices}
        # The groups that all ranks use first lie along one axis of the mesh, and so on.
        for groups in zip(*(part.place.groups.values() for part in self.parts), strict=False):
            agree = all(same_values(examples[x[0]], examples[rank]) for x in groups for rank in x)
            parted = [x for x in groups if len({split.indices[rank] for rank in x}) > 1]
            if agree and parted:
                return list(parted[0])
        return None

    def _fit_together(self, number: int, split: Split) -> bool:
        """Return whether the ranks' shapes for an input make up one tensor.

        Only a static axis that is sharded may differ in size, and only between shards.
        """
        shapes = set()
        for part in self.parts:
            dynamic = {axis.place for axis in part.contract.axes}
            shape = []
            for axis, size in enumerate(part.contract.example[number]):
                is_dynamic = (number, axis) in dynamic
                # A dynamic axis is cut into equal shares, so its shards' examples must agree.
                must_agree = is_dynamic == (axis in split.dims)
                shape.append((is_dynamic, size if must_agree else None))
            shapes.add(tuple(shape))
        return len(shapes) == 1

    def _read_outputs(self, placements: object) -> tuple[list[Split], list[str]]:
        tree = _result_of(self.parts[0])
        problems = Problems(ours="the result has", theirs="output_placements has")
        given = self._reader.of_result(tree, placements, problems)
        found = []
        for number, leaf in enumerate(tree.leaves()):
            shardings = {
                x.rank: x.place.outputs[number] if x.place.outputs else None for x in self.parts
            }
            split = given.get(leaf) or splits.recorded(shardings)
            if split:
                found.append(split)
            else:
                problems.add(
                    leaf.path, "is neither sharded in blocks nor replicated; redistribute it"
                )
        problems.raise_any("output_placements does not fit the result")
        return found, [leaf.path for leaf in tree.leaves()]

    def _refuse_what_may_differ(self, sameness: Sameness, paths: Sequence[str]) -> None:
        problems = Problems()
        for number, (path, split) in enumerate(zip(paths, self.outputs, strict=True)):
            values = {part.rank: part.results[number] for part in self.parts}
            ranks = _differing(split, values, sameness)
            if ranks:
                advice = "reduce it in the model, or give it a Shard in output_placements"
                if any(map(sameness.is_random, values.values())):
                    advice = _IS_RANDOM
                problems.add(path, f"{_NOT_THE_SAME} {ranks}; {advice}")
        for number, (leaf, split) in enumerate(zip(self.call.leaves(), self.inputs, strict=True)):
            values = {part.rank: part.inputs[number] for part in self.parts}
            ranks = _differing(split, values, sameness)
            if ranks:
                advice = "give it a Shard in placements"
                problems.add(leaf.path, f"is written to, and {_NOT_THE_SAME} {ranks}; {advice}")
        name = self._unsharded_weight_that_differs() if problems else None
        if name:
            problems.add(name, "is not sharded, and has other values on each rank")
        problems.raise_any(HEADLINE)

    def _unsharded_weight_that_differs(self) -> str | None:
        first = self.parts[0]
        last = self.parts[-1]
        plain = (x for x in first.tensors if x in last.tensors and x not in first.place.weights)
        differing = (x for x in plain if not first.has_same_weight(last, x))
        return next(differing, None) if first.place.weights else None


def _differing(split: Split, values: Mapping[int, object], sameness: Sameness) -> str | None:
    for first, *others in split.holders().values():
        for other in others:
            if sameness.number_of(values[first]) != sameness.number_of(values[other]):
                return f"rank {first} and rank {other}"
    return None


def _result_of(part: Part) -> TreeNode:
    values = [x.meta.get("val") if isinstance(x, Node) else x for x in part.results]
    return TreeNode.of(part.program.call_spec.out_spec.unflatten(values), "output")
