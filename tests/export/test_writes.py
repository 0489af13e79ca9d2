"""A write is in the program, or it is refused by name."""

import copy
import time

import pytest
import torch
from torch.export import export

import shim

from ..support import RELEASE, ROUTES, Split, assert_same, module, only_on, reloaded, t


def with_state(forward):
    return module(forward, total=torch.zeros(4), before=torch.ones(4))


def assert_right(forward, strict, routes=("module", "loaded", "decomposed")):
    for route in routes:
        model = with_state(forward)
        run = ROUTES[route](export(with_state(forward), (t(4),), strict=strict))
        for x in t(3, 4):
            assert_same(run(x).clone(), model(x).clone())


def assigns_data(self, x):
    self.total.data = self.total + x
    return self.total * 1


def writes_to_data(self, x):
    self.total.data.add_(x)
    return self.total * 1


def returns_the_old_value(self, x):
    old = self.total
    self.total = old + x
    return old[1:]


def shifts(self, x):
    oldest = self.before + 0
    self.before.copy_(self.total)
    self.total.copy_(x)
    return oldest


def writes_with_gaps(self, x):
    y = x + 1
    y.unfold(-1, 1, 3).mul_(10)
    return y


@pytest.mark.mends("lost-writes", fails="DID NOT RAISE")
def test_an_assignment_to_data_is_refused_by_name():
    with pytest.raises(shim.StructureError, match=r"total: has its `.data`.*test_writes.py"):
        export(with_state(assigns_data), (t(4),), strict=False)


@pytest.mark.mends("old-values", fails="not close")
@only_on("2.4", because="tracers that record an assignment to a buffer")
def test_the_old_value_of_a_buffer_is_a_result():
    assert_right(returns_the_old_value, strict=False)


def test_buffers_shift(strict):
    assert_right(shifts, strict)


@pytest.mark.parametrize(
    "forward", [assigns_data, writes_to_data, returns_the_old_value, writes_with_gaps]
)
def test_a_write_is_right_or_refused(forward, strict):
    for route in "module", "decomposed":
        model = with_state(forward)
        try:
            run = ROUTES[route](export(with_state(forward), (t(4),), strict=strict))
        except (ValueError, RuntimeError, AssertionError):
            continue
        for x in t(3, 4):
            assert_same(run(x).clone(), model(x).clone())


def writes_through(view):
    def forward(self, x):
        y = x * 2
        view(y)[0].add_(1)
        return y

    return module(forward)


UNDECLARED_VIEWS = {
    "dropout": lambda y: torch.dropout(y, 0.5, train=False),
    "einsum": lambda y: torch.einsum("ij->ji", y),
}


@pytest.mark.mends("undeclared-views", fails="DID NOT RAISE")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_lost_write_through_an_undeclared_view_is_refused(strict, device):
    name = "dropout" if RELEASE == (2, 3) else "einsum"
    model, x = writes_through(UNDECLARED_VIEWS[name]), t(2, 3)
    if RELEASE <= (2, 5):
        with pytest.raises(shim.StructureError, match=f"a view that {name} returns"):
            export(model, (x.to(device),), strict=strict)
    else:
        assert_same(export(model, (x.to(device),), strict=strict).module()(x), model(x))


@only_on("2.3", "2.3", because="the one release that copies in an idle dropout")
def test_a_write_after_an_idle_dropout_is_taken_if_nothing_misses_it(strict):
    layers = torch.nn.Linear(3, 3), torch.nn.Dropout(), torch.nn.ReLU(inplace=True)
    model, x = torch.nn.Sequential(*layers).eval(), t(2, 3)
    assert_same(export(model, (x,), strict=strict).module()(x), model(x))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_write_after_an_operator_that_copies_is_taken(strict, device):
    model, x = writes_through(lambda y: torch.einsum("ij->j", y)), t(2, 3)
    assert_same(export(model, (x.to(device),), strict=strict).module()(x), model(x))


@only_on("2.6", because="tracers that record a write to the result of dropout")
def test_a_write_through_an_idle_dropout_survives_decomposing():
    model, x = writes_through(torch.nn.Dropout().eval()), t(2, 3)
    assert_same(export(model, (x,), strict=False).run_decompositions().module()(x), model(x))


def test_a_write_with_gaps_is_not_decomposed():
    with pytest.raises(shim.StructureError, match=r"unfold(, at .*test_writes.py.*)?: .*gaps"):
        export(module(writes_with_gaps), (t(7),), strict=False).run_decompositions()


def grows(cache, x):
    cache["keys"] = torch.cat([cache["keys"], x])
    return cache


def test_a_change_to_an_input_container_is_refused_if_the_program_lacks_its_value(strict):
    def example():
        return t(1, 3), [{"keys": t(2, 3)}]

    model = module(lambda _, x, caches: grows(caches[0], x)["keys"] * 2)
    program = export(model, example(), strict=strict)
    for each in program, reloaded(program), program.run_decompositions():
        with pytest.raises(shim.StructureError, match=r"(?s)caches\[0\]: is changed.*lost-writes"):
            each.module()(*example())


def pops(self, x, skips):
    while len(skips) > 1:
        x = x + skips.pop()
    return x


def grows_a_node(self, x, cache):
    cache.shards = (*cache.shards[1:], torch.cat([cache.shards[0], x]))
    return cache.shards[1]


@pytest.mark.parametrize(
    ("forward", "make"),
    [
        (pops, lambda: [t(1, 3), t(1, 3), t(1, 3)]),
        (lambda _, x, caches: grows(caches[0], x)["keys"], lambda: [{"keys": t(2, 3), "n": 1}]),
        (lambda _, x, caches: grows(caches[0], x), lambda: [{"keys": t(2, 3)}]),
        (grows_a_node, lambda: Split([t(2, 3), t(4, 3)])),
    ],
    ids=["popped", "result", "returned", "registered"],
)
def test_a_container_of_inputs_and_results_changes_as_in_eager(forward, make, strict):
    model = module(forward)
    program = export(model, (t(1, 3), make()), strict=strict)
    for route in ROUTES.values():
        x, ours = t(1, 3), make()
        eagers = copy.deepcopy(ours)
        assert_same((route(program)(x, ours), ours), (model(x, eagers), eagers))


def test_a_call_on_the_example_leaves_the_programs_own_example_alone():
    example = t(3), [t(3), t(3)]
    program = export(module(pops), example, strict=False)
    program.module()(example[0], skips=example[1])
    assert (len(example[1]), len(program.example_inputs[0][1])) == (1, 2)


def test_a_gradient_is_real_or_refused():
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.exp().tanh().sum(), x)[0]

    model = module(forward)
    try:
        run = export(model, (t(4),), strict=False).module()
    except (ValueError, RuntimeError, AssertionError):
        return
    result = run(x := t(4))
    assert type(result) is torch.Tensor
    assert_same(result, model(x))


@pytest.mark.mends("decomposed-source", fails="damaged|not close|refuses|Expected input|Guard")
def test_decomposing_leaves_the_sizes_of_the_original_dynamic():
    def unrolled(x, dim):
        return torch.stack([x[: row + 1].sum(0) for row in range(x.shape[0])])

    model, table = module(lambda self, x: x.cumsum(0)), {torch.ops.aten.cumsum.default: unrolled}
    program = export(model, (t(3, 2),), dynamic_shapes=({0: "rows"},), strict=False)
    fixed = program.run_decompositions(table)
    for each in program, reloaded(program), program.run_decompositions({}):
        assert_same(each.module()(x := t(5, 2)), model(x))
    for each in fixed, reloaded(fixed):
        assert_same(each.module()(x := t(3, 2)), model(x))
        with pytest.raises(shim.StructureError, match="is 5"):
            each.module()(t(5, 2))


@pytest.mark.parametrize("shared", ["spec", "example"])
def test_shared_lists_that_nest_deep_are_refused_quickly(shared):
    nested = {0: "n"} if shared == "spec" else t(3)
    for _ in range(40):
        nested = [nested, nested]
    args, spec = (([t(3)],), (nested,)) if shared == "spec" else ((nested,), None)
    start = time.process_time()
    with pytest.raises(shim.StructureError, match="unfolds into more than 1,000,000"):
        export(module(lambda self, xs: xs[0]), args, dynamic_shapes=spec)
    assert time.process_time() - start < 2


@pytest.mark.mends("masked-decomposition", fails="n=copy_|AssertionError")
def test_causal_attention_decomposes():
    attend = torch.nn.functional.scaled_dot_product_attention
    model = module(lambda self, x: attend(x, x, x, is_causal=True))
    program = export(model, (t(2, 2, 5, 8),), dynamic_shapes=({2: "seq"},))
    assert_same(program.run_decompositions().module()(x := t(2, 2, 3, 8)), model(x))
