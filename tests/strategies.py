"""Random calls: a signature, a tree of arguments, and what a spec means for each tensor."""

import collections
import dataclasses

import torch
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from .support import Batch, Pair, Replicated, Split, dim, module

DIMS = {3: dim("three", max=30), 4: dim("four", max=40)}  # by the size in the example


@dataclasses.dataclass
class Leaf:
    shape: tuple
    dynamic: frozenset

    def axes(self):
        return {axis: DIMS[self.shape[axis]] for axis in sorted(self.dynamic)}


@dataclasses.dataclass
class Branch:
    cls: type
    children: list

    @property
    def keys(self):
        named = {Pair: ["key", "value"], Batch: ["ids", "mask"]}
        if self.cls in (dict, collections.OrderedDict):
            return ["b", "a", "c"][: len(self.children)]
        return named.get(self.cls)

    def holding(self, values):
        if self.cls in (Pair, Batch):
            return self.cls(*values)
        return self.cls(zip(self.keys, values, strict=True) if self.keys else values)

    def path(self, above, index):
        if self.cls in (Pair, Batch):
            return f"{above}.{self.keys[index]}"
        return f"{above}[{self.keys[index] if self.keys else index!r}]"


@st.composite
def _leaves(draw):
    shape = tuple(draw(st.lists(st.sampled_from([3, 4]), min_size=1, max_size=2)))
    return Leaf(shape, draw(st.frozensets(st.sampled_from(range(len(shape))))))


def _trees(classes):
    def branches(children):
        fixed = [cls for cls in classes if cls in (Pair, Batch)]
        free = [cls for cls in classes if cls not in fixed]
        options = st.builds(
            Branch, st.sampled_from(free), st.lists(children, min_size=1, max_size=3)
        )
        if fixed:
            options |= st.builds(
                Branch, st.sampled_from(fixed), st.lists(children, min_size=2, max_size=2)
            )
        return options

    return st.recursive(_leaves(), branches, max_leaves=4)


def leaves(tree):
    return (
        [tree]
        if isinstance(tree, Leaf)
        else [leaf for each in tree.children for leaf in leaves(each)]
    )


def value_of(tree, grow=0):
    if isinstance(tree, Leaf):
        return torch.randn(
            [size + grow * (axis in tree.dynamic) for axis, size in enumerate(tree.shape)]
        )
    return tree.holding([value_of(child, grow) for child in tree.children])


def torch_spelling(tree):
    if isinstance(tree, Leaf):
        return tree.axes() or None
    specs = [torch_spelling(child) for child in tree.children]
    return {Split: tuple, Replicated: list, Batch: list}.get(tree.cls, tree.holding)(specs)


def any_spelling(draw, tree):
    axes = [leaf.axes() for leaf in leaves(tree)]
    if all(each == axes[0] for each in axes) and draw(st.booleans()):
        return axes[0] or None
    if isinstance(tree, Leaf):
        rank = len(tree.shape)
        return draw(
            st.sampled_from(
                [
                    {axis - rank: each for axis, each in axes[0].items()},
                    [axes[0].get(axis) for axis in range(rank)],
                    tuple(axes[0].get(axis) for axis in range(rank)),
                ]
            )
        )
    specs = [any_spelling(draw, child) for child in tree.children]
    options = [tree.holding(specs)]
    if tree.cls not in (dict, collections.OrderedDict):
        options += [list(specs), tuple(specs)]
    if tree.keys:
        items = draw(st.permutations(list(zip(tree.keys, specs, strict=True))))
        options.append({key: spec for key, spec in items if spec is not None})
    return draw(st.sampled_from(options))


def tensors_in(value):
    """Plain enough for every release's dynamo to trace."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Batch):
        children = [value.ids, value.mask]
    elif isinstance(value, (Split, Replicated)):
        children = value.shards
    else:
        children = value.values() if isinstance(value, dict) else value
    found = []
    for child in children:
        found += tensors_in(child)
    return found


def _scaled(*values):
    return [tensor * (place + 2) for place, tensor in enumerate(tensors_in(values))]


def _plain(self, a, b, c):
    return _scaled(a, b, c)


def _star(self, a, *rest):
    return _scaled(a, rest)


def _stars(self, a, unused=None, **extra):
    return _scaled(a, extra["b"], extra["c"])


@dataclasses.dataclass
class Case:
    forward: object
    trees: dict  # by name, in the order of the signature
    keywords: list  # those passed by keyword, in the order of the call

    @property
    def model(self):
        return module(self.forward)

    @property
    def order(self):
        return [name for name in self.trees if name not in self.keywords] + self.keywords

    def call(self, grow=0):
        values = {name: value_of(self.trees[name], grow) for name in self.order}
        kwargs = {name: values.pop(name) for name in self.keywords}
        return tuple(values.values()), kwargs

    def graph_inputs(self):
        return [leaf for name in self.order for leaf in leaves(self.trees[name])]

    def path(self, name):
        return {"b": "rest[0]", "c": "rest[1]"}.get(name, name) if self.forward is _star else name

    def nested(self, specs):
        a, b, c = specs.values()
        return {
            _plain: specs,
            _star: {"a": a, "rest": (b, c)},
            _stars: {"a": a, "extra": {"b": b, "c": c}},
        }[self.forward]

    def torch_spec(self):
        return self.nested({name: torch_spelling(tree) for name, tree in self.trees.items()})

    def any_spec(self, draw):
        specs = {name: any_spelling(draw, tree) for name, tree in self.trees.items()}
        options = [self.nested(specs), list(self.nested(specs).values())]
        if self.forward is _star:
            options.append(tuple(specs.values()))
        else:
            options.append({name: spec for name, spec in specs.items() if spec is not None})
        return draw(st.sampled_from(options))


ALL_CLASSES = [list, tuple, dict, collections.OrderedDict, Pair, Batch, Split, Replicated]


@st.composite
def cases(draw, classes=ALL_CLASSES, stock=False):
    """With `stock`, only calls that every release gets right without the shim."""
    forward = draw(st.sampled_from([_plain, _star] if stock else [_plain, _star, _stars]))
    trees = {name: draw(_trees(classes)) for name in "abc"}
    first_keyword = {_plain: draw(st.integers(0, 3)), _star: 3, _stars: 1}[forward]
    keywords = list("abc"[first_keyword:])
    return Case(forward, trees, keywords if stock else draw(st.permutations(keywords)))


def identities(value):
    """Changes if anything inside `value` is added, removed, replaced or marked."""
    found, structure = pytree.tree_flatten(value)
    return structure, [(id(leaf), dict(getattr(leaf, "__dict__", {}))) for leaf in found]
