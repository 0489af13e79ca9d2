import collections
import dataclasses
import types

import pytest
import torch

import shim

from ..support import Batch, Pair, Replicated, Split, dim, module, only_on, t, two

pytestmark = pytest.mark.each_release

B = dim()
S, R = {0: B}, {1: B}
X = t(4, 4)


def one():
    return module(lambda self, x: x)


@pytest.mark.parametrize(
    ("argument", "spec", "expected"),
    [
        (X, {-1: B}, R),
        (X, (B, None), (B, None)),
        (X, collections.deque([None, B]), (None, B)),
        (X, types.MappingProxyType(S), S),
        (X, {0: "batch"}, {0: "batch"}),
        ([X, X], (S, None), [S, None]),
        ((X, X), [S, None], (S, None)),
        ([X, [X]], None, [None, [None]]),
        ([X, 3, {"a": X}], S, [S, None, {"a": S}]),
        ([X, X], [None, None], [None, None]),
        (collections.deque([X]), [S], collections.deque([S])),
        ({"a": X, "b": X}, {"b": S}, {"a": None, "b": S}),
        (collections.OrderedDict(a=X), {"a": S}, collections.OrderedDict(a=S)),
        ({0: X, 1: X}, {0: R}, {0: R, 1: None}),
        ({0: X, 1: X}, S, {0: S, 1: S}),
        (Pair(X, X), [S, None], Pair(S, None)),
        (Pair(X, X), {"value": S}, Pair(None, S)),
        (Pair(X, X), collections.namedtuple("Swapped", "value key")(S, None), Pair(None, S)),
        (Batch(X, X), (None, S), [None, S]),
        (Batch(X, X), Batch(None, S), [None, S]),
        (Batch(X, X), {"mask": S, "labels": None}, [None, S]),
        (Split([X, X]), [S, None], (S, None)),
        (Split([X, X]), Split([None, S]), (None, S)),
        (Replicated([Split([X]), X]), S, [(S,), S]),
        ([], S, []),
    ],
)
def test_spellings_of_one_argument(argument, spec, expected):
    (result,) = shim.normalize(one(), (argument,), None, (spec,))
    assert result == expected
    assert type(result) is type(expected)


def variadic(self, x, mask=None, *rest, scale=None, **extra):
    return x


@pytest.mark.parametrize(
    ("args", "kwargs", "spec", "expected"),
    [
        (X, None, [S], [S]),
        ([X], None, (S, None), (S,)),
        ((X,), None, {"x": S, "mask": None, "rest": (), "extra": {}}, {"x": S}),
        ((X,), {"scale": X}, (None, S), (None, S)),
        ((X,), {"scale": X}, (None, None, S), (None, S)),
        ((X, X, X, X), None, (None, None, S, R), (None, None, (S, R))),
        ((X, X, X, X), None, (None, None, [S, R]), (None, None, (S, R))),
        ((X, X, X, X), None, {"rest": S}, {"x": None, "mask": None, "rest": (S, S)}),
        ((X,), {"a": X, "b": X}, {"b": S}, {"x": None, "extra": {"a": None, "b": S}}),
        ((X,), {"a": X}, {"extra": {"a": S}}, {"x": None, "extra": {"a": S}}),
        ((X,), {"b": X, "a": X}, (None, S, R), (None, {"b": S, "a": R})),
        ((), types.MappingProxyType({"mask": X, "x": X}), (S, R), (S, R)),
        ((X, 3), None, S, {"x": S, "mask": None}),
        ((X,), None, None, None),
    ],
)
def test_spellings_of_a_call(args, kwargs, spec, expected):
    assert shim.normalize(module(variadic), args, kwargs, spec) == expected


class Plain:
    pass


@dataclasses.dataclass
class Unregistered:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("argument", "spec", "message"),
    [
        ([X, X], [S], "x: the argument has 2 elements, the spec has 1"),
        (Split([X, X]), [S] * 3, "x: the argument has 2 elements, the spec has 3"),
        ({"ids": X}, {"idz": S}, "x: no key 'idz'; did you mean 'ids'?"),
        (
            {"ids": X},
            [S],
            "x: the argument has the keys 'ids', which bind by name; the spec has a list",
        ),
        (Pair(X, X), {"keys": S}, "x: no field 'keys'; did you mean 'key'?"),
        (Batch(X, X), {"labels": S}, "x.labels: is None in the argument"),
        ([X], {0: S}, "x: the argument has 1 element by position; the spec has a dict"),
        ([X], [{2: B}], "x[0]: no axis 2; the tensor has 2 axes"),
        ([X, t(4)], R, "x[1]: no axis 1; the tensor has 1 axis"),
        (X, {-3: B}, "x: no axis -3"),
        (X, {"0": B}, "x: is a tensor, and axis '0' is not an integer"),
        (X, {True: B}, "axis True is not an integer"),
        (X, {1: B, -1: B}, "x: axis 1 is given twice, also as -1"),
        (X, (B,), "x: the tensor has 2 axes, the spec has 1"),
        (X, [S, None], "x: is a tensor, and axis 0 has a dict for its dim"),
        (X, {0: 5}, "x: axis 0 has size 4, the spec says 5"),
        (X, B, "x: the spec is a bare dim"),
        (X, "batch", "x: the spec is a bare dim"),
        ([X, X], (B, None), "x[0]: the spec is a bare dim"),
        ([X, t(5)], {0: "n"}, "x[1]: 'n' is 5 at axis 0, but 4 at axis 0 of x[0]"),
        (None, S, "x: is None, not a tensor"),
        (
            {"a": Plain()},
            None,
            "x['a']: Plain is not registered; call torch.utils._pytree.register_pytree_node(",
        ),
        (Unregistered(X), None, "call torch.export.register_dataclass(Unregistered)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(argument, spec, message):
    with pytest.raises(shim.StructureError) as raised:
        shim.normalize(one(), (argument,), None, {"x": spec})
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("args", "kwargs", "spec", "message"),
    [
        ((X,), None, {"mask": S}, "mask: was not passed"),
        ((X,), None, {"msk": None}, "no argument 'msk'; did you mean 'mask'?"),
        ((X, X), None, (S,), "the call has 2 arguments, the spec has 1"),
        ((X,), {"a": X}, {"a": S, "extra": {"a": R}}, "a: is described twice"),
        ((X,), None, B, "the spec is a bare dim"),
        ((), None, None, "missing a required argument: 'x'"),
        ({"x": X}, None, None, "args must be a sequence or one tensor, not a dict"),
        ((X,), [X], None, "kwargs must be a mapping, not a list"),
    ],
)
def test_refusals_of_a_call(args, kwargs, spec, message):
    with pytest.raises(shim.StructureError) as raised:
        shim.normalize(module(variadic), args, kwargs, spec)
    assert message in str(raised.value)


def test_one_error_lists_every_fault():
    args = ([[X, X]] * 8, {"ids": X, "mask": X})
    spec = {"cache": [None] * 3 + [[S] * 3] + [None] * 4, "feed": {"idz": S}}
    with pytest.raises(ValueError, match="does not fit") as raised:
        shim.normalize(module(lambda self, cache, feed: 0), args, None, spec)
    assert raised.exconly().splitlines() == [
        "shim.StructureError: dynamic_shapes does not fit the arguments of Model.forward",
        "  cache[3]: the argument has 2 elements, the spec has 3",
        "  feed: no key 'idz'; did you mean 'ids'?",
        "A spec with the right structure:",
        '  {"cache": [...], "feed": {"ids": None, "mask": None}}',
    ]


def test_the_message_stays_short_however_large_the_call():
    feed = {f"key{index}": X for index in range(2000)}
    with pytest.raises(shim.StructureError, match="and 1970 more") as raised:
        shim.normalize(one(), (feed,), None, ({f"{key}!": S for key in feed},))
    assert len(str(raised.value).splitlines()) < 40
    assert len(str(raised.value)) < 4000


def nested(depth, width=1):
    value = X
    for _ in range(depth):
        value = [value] * width
    return value


def test_a_container_that_holds_itself():
    loop = {"a": [X]}
    loop["a"].append(loop)
    with pytest.raises(shim.StructureError, match=r"x\['a'\]\[1\]: holds itself"):
        torch.export.export(one(), (loop,))


def test_nesting_too_deep():
    assert shim.normalize(one(), (nested(100),), None, (None,))
    for argument in (nested(101), nested(5000, width=2)):
        with pytest.raises(shim.StructureError, match="nests deeper than 100"):
            shim.normalize(one(), (argument,))


def test_an_unknown_object_goes_to_torch_as_it_is():
    foreign = Plain()
    assert shim.normalize(one(), (X,), None, foreign) is foreign
    assert shim.normalize(two(), ([X], X), None, (foreign, {0: foreign})) == (foreign, {0: foreign})


@pytest.mark.parametrize("spec", [None, {"x": S}])
def test_stock_torch_takes_the_result(spec):
    model, args = module(lambda self, x: x.shards[0] + x.shards[1]), (Split([t(4), t(4)]),)
    with shim.disabled():
        program = torch.export.export(
            model, args, dynamic_shapes=shim.normalize(model, args, None, spec)
        )
    assert len(program.range_constraints) == (1 if spec else 0)


def test_a_registered_subclass_of_dict():
    class Outputs(collections.OrderedDict):
        pass

    torch.utils._pytree.register_pytree_node(
        Outputs,
        lambda value: (list(value.values()), list(value)),
        lambda values, keys: Outputs(zip(keys, values, strict=True)),
        flatten_with_keys_fn=lambda value: (
            [(torch.utils._pytree.MappingKey(key), each) for key, each in value.items()],
            list(value),
        ),
    )
    model, args = module(lambda self, x: x["a"] * 2), (Outputs(a=t(4), b=t(4)),)
    program = torch.export.export(model, args, dynamic_shapes=({"a": S},), strict=False)
    assert len(program.range_constraints) == 1


def test_fields_of_a_dataclass_with_a_flatten_function_of_its_own():
    cache = dataclasses.make_dataclass("Cache", ["key", "value"])
    torch.utils._pytree.register_pytree_node(
        cache, lambda each: ((each.value, each.key), None), lambda values, _: cache(*values[::-1])
    )
    assert shim.normalize(one(), (cache(t(4), t(4)),), None, ({"key": S},)) == ((None, S),)


@only_on("2.3", "2.7", because="no dynamic ints")
def test_a_dynamic_int_is_refused_where_torch_has_none():
    with pytest.raises(shim.StructureError, match="y: this torch cannot make an int dynamic"):
        shim.normalize(two(), (X, 3), None, {"y": torch.export.Dim.AUTO})
