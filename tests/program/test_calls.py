import collections
import copy
import types

import pytest
import torch
from torch.export import export, unflatten

import shim

from ..support import (
    RELEASE,
    Batch,
    Pair,
    Replicated,
    Split,
    assert_same,
    first_two,
    keyed,
    module,
    reloaded,
    t,
    two,
    without_record,
)


def callables(program):
    copies = [copy.deepcopy(copy.deepcopy(program.module())), copy.copy(program.module())]
    loaded = reloaded(program)
    return [program.module(), *copies, unflatten(program), loaded.module(), unflatten(loaded)]


def assert_all_run(program, model, *args, **kwargs):
    for run in callables(program):
        assert_same(run(*args, **kwargs), model(*args, **kwargs))


@pytest.mark.mends("module-calls", fails="Trying to flatten user inputs")
def test_module_takes_a_list_for_a_tuple():
    xs = [t(3), t(4)]
    assert_same(export(first_two(), (tuple(xs),)).module()(xs), first_two()(xs))


@pytest.mark.mends("module-calls", fails="DID NOT RAISE")
def test_a_copy_of_the_module_drops_nothing():
    run = copy.deepcopy(export(first_two(), ([t(3), t(4)],)).module())
    with pytest.raises(ValueError, match="xs: the program takes 2 elements, the call has 3"):
        run([t(3), t(4), t(5)])


@pytest.mark.mends("unflattened-calls", fails="treespec|no flat args adapter")
def test_unflattened_module_binds_a_dict_by_key():
    feed = {"mask": t(3), "ids": t(3)}
    run = unflatten(export(keyed(), ({"ids": t(3), "mask": t(3)},)))
    assert_same(run(feed), keyed()(feed))


@pytest.mark.mends("parameter-names", fails="knows only part of")
def test_positional_arguments_for_keywords():
    x, y = t(3), t(3)
    program = export(two(), (), {"y": t(3), "x": t(3)})
    for run in [*callables(program), program.run_decompositions().module()]:
        assert_same(run(x, y), two()(x, y))


def test_any_sequence_and_any_mapping(strict):
    model = module(lambda self, feed: (feed["a"][0] * 2, feed["a"][1][0] + 1, feed["b"] - 1))
    program = export(model, ({"a": (t(3), Pair(t(3), t(3))), "b": t(3)},), strict=strict)
    feed = {"b": t(3), "a": collections.deque([t(3), [t(3), t(3)]])}
    assert_all_run(program, model, types.MappingProxyType(feed))


def test_keywords_in_any_order(strict):
    assert_all_run(export(two(), (), {"x": t(3), "y": t(3)}, strict=strict), two(), y=t(3), x=t(3))


@pytest.mark.behaviour
def test_keyword_for_a_positional(strict):
    model = module(lambda self, kv_cache, feed_1, x: kv_cache[0][0] - feed_1["input_ids"] * x)
    cache, feed, x = [[t(3)]], {"input_ids": t(3)}, t(3)
    program = export(model, (cache, feed, x), strict=strict)
    for run in callables(program):
        assert_same(run(x=x, feed_1=feed, kv_cache=cache), model(cache, feed, x))


def test_positional_for_the_only_keyword():
    program = export(two(), (t(3),), {"y": t(3)})
    x, y = t(3), t(3)
    for run in callables(program):
        assert_same(run(x, y), two()(x, y))


def test_a_program_without_a_record_does_not_guess_the_order_of_keywords():
    run = without_record(export(two(), (), {"y": t(3), "x": t(3)})).module()
    with pytest.raises(ValueError, match="without a record knows only part of"):
        run(t(3), t(3))


def test_a_program_without_a_record_takes_positionals_that_fit_only_one_way():
    run = without_record(export(two(), (), {"y": t(4, 5), "x": t(4, 3)})).module()
    x, y = t(4, 3), t(4, 5)
    assert_same(run(x, y), two()(x, y))


def test_a_positional_does_not_fill_a_later_parameter():
    model = module(lambda self, x, mask=None, bias=None: x + bias)
    for run in callables(export(model, (t(3),), {"bias": t(3)})):
        with pytest.raises(ValueError, match="unexpected 'mask'; missing 'bias'"):
            run(t(3), t(3))


def nested(self, feed, image, item, mask, *rest):
    return feed["kv"][0] + image.shards[0] + item.ids + rest[0]


def nested_call(**changed):
    arguments = {
        "feed": {"kv": [t(3), t(3)]},
        "image": Split([t(3), t(3)], layout=0),
        "item": Batch(t(3), t(3)),
        "mask": None,
    }
    return [*(arguments | changed).values(), t(3)]


@pytest.fixture(scope="module")
def nested_runs():
    return callables(export(module(nested), tuple(nested_call())))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            nested_call(feed={"kv": [t(3)] * 3}),
            "feed['kv']: the program takes 2 elements, the call has 3",
        ),
        (
            nested_call(feed={"kv": [t(3)]}),
            "feed['kv']: the program takes 2 elements, the call has 1",
        ),
        (
            nested_call(feed={"kv": [t(3)] * 2, "x": t(3)}),
            "feed: the program takes 1 key, the call has 2; unexpected 'x'",
        ),
        (nested_call(feed={}), "feed: the program takes 1 key, the call has 0; missing 'kv'"),
        (nested_call(feed=[[t(3), t(3)]]), "feed: the program takes the keys 'kv'"),
        (
            nested_call(image=Split([t(3)] * 3, 0)),
            "image: the program takes 2 elements, the call has 3",
        ),
        (
            nested_call(image=Split([t(3)] * 2, 1)),
            "image: the program takes the context 0, the call has 1",
        ),
        (nested_call(image=Replicated([t(3)] * 2, 0)), "image: the program takes a Split"),
        (
            nested_call(item=Batch(t(3), t(3), t(3))),
            "item: the program takes 2 fields, the call has 3",
        ),
        ([*nested_call()[:-1], [t(3)]], "rest[0]: the program takes 1 value, the call has a list"),
        (nested_call(mask=t(3)), "mask: was None at export"),
        ([*nested_call(), t(3)], "takes 5 arguments, the call has 6; unexpected 'rest[1]'"),
        (nested_call()[:-1], "takes 5 arguments, the call has 4; missing 'rest[0]'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nothing_is_dropped(nested_runs, args, message):
    for run in nested_runs:
        with pytest.raises(shim.StructureError) as raised:
            run(*args)
        assert message in str(raised.value)


def test_the_error_is_of_the_type_that_torch_raises():
    program = export(first_two(), ([t(3), t(3)],))
    for make in (lambda: program.module(), lambda: unflatten(program)):
        with shim.disabled(), pytest.raises((TypeError, ValueError)) as stock:
            make()([t(3)])
        with pytest.raises(stock.type):
            make()([t(3)])


def test_an_argument_passed_twice():
    with pytest.raises(TypeError, match="x: is passed both by position and by keyword"):
        export(two(), (t(3), t(3))).module()(t(3), t(3), x=t(3))


def test_the_users_hooks_and_forward_come_before_the_check():
    program, x = export(torch.nn.ReLU(), (t(3),)), t(3)
    for run in callables(program):
        run.register_forward_pre_hook(lambda _, args: (args[0]["pixels"],))
        assert_same(run({"pixels": x}), x.relu())
    for run in callables(program):
        run.forward = lambda feed, inner=run.forward: inner(feed["pixels"])
        assert_same(run({"pixels": x}), x.relu())


def test_one_tensor_for_two_inputs_is_refused_only_where_it_would_go_wrong(strict):
    def decomposed(forward):
        return export(module(forward), (t(3), t(3)), strict=strict).run_decompositions().module()

    x = torch.ones(3)
    with pytest.raises(shim.StructureError, match="x: is written to, and shares memory with y"):
        decomposed(lambda self, x, y: x.add_(1) * y)(x, x)
    assert_same(decomposed(lambda self, x, y: y * 3 + x.add_(1))(x, x), torch.full((3,), 5.0))


def test_a_constant_must_be_what_it_was(strict):
    program = export(module(lambda self, x, n: x * n), (t(3), 2), strict=strict)
    for run in callables(program):
        with pytest.raises(shim.StructureError, match="n: was 2 at export, the call has 3"):
            run(t(3), 3)


class Outer(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, feed, image):
        return self.inner(feed, image)


def mixed():
    def forward(self, feed, image):
        shards = image if isinstance(image, list) else image.shards
        return feed["kv"][0] * shards[0] + shards[1]

    return module(forward)


def mixed_call(container=Replicated):
    return {"kv": [t(3)]}, container([t(3), t(3)])


TRACERS = {
    "strict": lambda run, args: export(run, args, strict=True).module(),
    "nonstrict": lambda run, args: export(run, args, strict=False).module(),
    "compile": lambda run, args: torch.compile(run, backend="eager"),
    "fullgraph": lambda run, args: torch.compile(run, backend="eager", fullgraph=True),
    "fx": lambda run, args: torch.fx.symbolic_trace(run),
}
MAKERS = {
    "module": lambda program: program.module(),
    "copy": lambda program: copy.deepcopy(program.module()),
    "unflatten": unflatten,
}


def stock_cannot_trace(tracer, maker, is_nested, container):
    if maker == "unflatten":
        return tracer in ("strict", "fullgraph", "fx") or (tracer, RELEASE) == ("compile", (2, 5))
    if tracer == "fullgraph":
        return maker == "module" and is_nested and (2, 7) <= RELEASE <= (2, 9)
    return tracer == "fx" and container is Replicated


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("is_nested", [False, True], ids=["alone", "nested"])
@pytest.mark.parametrize("container", [Replicated, list])
def test_traced_again_wherever_stock_allows(container, is_nested, maker, tracer):
    args = mixed_call(container)

    def trace_and_run():
        run = MAKERS[maker](export(mixed(), args))
        traced = TRACERS[tracer](Outer(run) if is_nested else run, args)
        assert_same(traced(*args), mixed()(*args))

    if stock_cannot_trace(tracer, maker, is_nested, container):
        with shim.disabled(), pytest.raises(Exception):  # noqa: B017, PT011
            trace_and_run()
    else:
        trace_and_run()


def test_a_compiled_copy_drops_nothing():
    copied = copy.deepcopy(export(first_two(), ([t(3), t(3)],)).module())
    run, xs = torch.compile(copied, backend="eager"), (t(3), t(3))
    assert_same(run(xs), first_two()(xs))
    with pytest.raises(ValueError, match="xs: the program takes 2 elements, the call has 3"):
        run([t(3), t(3), t(3)])


def test_a_copy_whose_graph_was_given_flat_inputs():
    run, xs = copy.deepcopy(export(first_two(), ([t(3), t(3)],)).module()), [t(3), t(3)]
    run.graph.set_codegen(torch.fx.CodeGen())
    run.recompile()
    assert_same(run(*xs), first_two()(xs))


def test_unflatten_with_a_preserved_signature(strict):
    model, args = Outer(mixed()), mixed_call()
    program = export(model, args, strict=strict, preserve_module_call_signature=("inner",))
    run = unflatten(program)
    assert_same(run({"kv": tuple(args[0]["kv"])}, args[1]), model(*args))
    run.inner = mixed()
    assert_same(run(*args), model(*args))


def test_unflatten_with_nested_shards(strict):
    image = Replicated([Split([t(3), t(4)])])
    model = module(lambda self, image: image.shards[0].shards[0].sum() + image.shards[0].shards[1])
    assert_all_run(export(model, (image,), strict=strict), model, image)
