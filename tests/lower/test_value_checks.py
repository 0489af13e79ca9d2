"""A binary fails where eager does, in any host and with any flags, and can be seeded."""

import pytest
import torch
from iree import compiler
from iree.turbine import aot
from torch import nn
from torch.export import export
from torch.nn import functional

import shim
from shim._iree.run.entry import as_array, as_tensor
from shim._iree.run.machine import Invocation, Machine, Setup

from ..support import IREE, assert_same, module, only_on, slow, t

OPTIMISED = ["--iree-opt-level=O3"] if IREE >= (3, 9) else []


def bare(model, example, shapes=None, flags=()):
    """Compiled by IREE's own API, and called without any check of Python's."""
    model = model if isinstance(model, nn.Module) else module(model)
    output = aot.export(export(model, example, dynamic_shapes=shapes, strict=False))
    binary = compiler.compile_str(
        str(output.mlir_module),
        target_backends=["llvm-cpu"],
        extra_args=["--iree-llvmcpu-target-cpu=generic", *flags],
    )
    machine = Machine(Setup(binary, 1, 1, {}))

    def run(*args, function="main"):
        arrays = machine.run(Invocation(function, list(map(as_array, args))))
        return as_tensor(arrays[0], torch.float32) if arrays else None

    return run


def at(*places):
    return torch.tensor(places)


@pytest.mark.mends("compiled-values", fails="DID NOT RAISE")
def test_a_computed_index_and_an_assertion_are_checked_when_optimised_too():
    def forward(self, x, places):
        torch._assert_async((x < 9).all(), "must be small")
        return x[places + 1]

    run, x = bare(forward, (t(5), at(0, 1)), flags=OPTIMISED), t(5)
    assert_same(run(x, at(3, -6)), x[[4, -5]])
    with pytest.raises(RuntimeError, match="must be small"):
        run(x + 99, at(0, 1))
    for wrong in 4, -7, 2**40:
        with pytest.raises(RuntimeError, match=r"out of range for a size of 5 in aten\.index"):
            run(x, at(0, wrong))


@only_on("2.9", because="releases that select by a number from `item` without a guard")
def test_an_index_from_item_is_checked():
    def forward(self, x, places):
        row = x.select(0, places[0].item())
        return x.select_scatter(row, 0, places[1].item())

    run, x = bare(forward, (t(5, 3), at(0, 1))), t(5, 3)
    assert_same(run(x, at(-5, 4)), forward(None, x, at(-5, 4)))
    for wrong in at(5, 0), at(0, -6):
        with pytest.raises(RuntimeError, match=r"out of range for a size of 5 in aten\.select"):
            run(x, wrong)


INDEXING = {
    "embedding": lambda self, x, i: functional.embedding(i, x),
    "gather": lambda self, x, i: x.gather(0, i[None]),
    "index_select": lambda self, x, i: x.index_select(0, i),
    "index_copy": lambda self, x, i: x.index_copy(0, i, x[:2] * 2),
    "index_add": lambda self, x, i: x.index_add(0, i, x[:2]),
    "scatter": lambda self, x, i: x.scatter(0, i[None], 7.0),
    "one_hot": lambda self, x, i: functional.one_hot(i, 6) * x[0, 0],
    "cross_entropy": lambda self, x, i: functional.cross_entropy(x.t()[:2], i),
}


@slow
@only_on("2.6", because="releases that leave these operators whole")
@pytest.mark.parametrize("forward", INDEXING.values(), ids=INDEXING)
def test_each_kind_of_indexing(forward):
    run, x = bare(forward, (t(6, 4), at(0, 1))), t(6, 4)
    assert_same(run(x, at(5, 2)), forward(None, x, at(5, 2)), rtol=1e-4, atol=1e-4)
    for wrong in 6, -1:
        with pytest.raises(RuntimeError, match="a size of 6"):
            run(x, at(0, wrong))


def test_a_table_of_dynamic_size_and_a_divisor_of_zero():
    def forward(self, x, places, step):
        return x[places // step]

    run = bare(forward, (t(5), at(0, 1), at(1)), ({0: "rows"}, {0: "count"}, None))
    assert_same(run(x := t(9), at(17, 0, -18), at(2)), x[[8, 0, 0]])
    with pytest.raises(RuntimeError, match="out of range"):
        run(t(3), at(0, 3), at(1))
    with pytest.raises(RuntimeError, match="divided by 0"):
        run(t(3), at(0, 1), at(0))


def test_a_transposed_convolution_refuses_a_weight_that_is_not_finite():
    def forward(self, x, weight):
        return functional.conv_transpose2d(x, weight, stride=2)

    x, weight = t(1, 2, 3, 3), t(2, 2, 3, 3)
    run = bare(forward, (x, weight))
    assert_same(run(x, weight), forward(None, x, weight), rtol=1e-4, atol=1e-4)
    weight[0, 0, 0, 0] = torch.inf
    with pytest.raises(RuntimeError, match="a weight is not finite"):
        run(x, weight)


def test_a_decoder_that_runs_past_its_cache_changes_nothing():
    def forward(self, x, given):
        places = self.length + torch.arange(2)
        given.add_(1)
        self.length.add_(2)
        self.other.index_copy_(0, places % 5, x)
        return self.cache.index_copy_(0, places, x).sum(0) + self.other.sum(0)

    state = {"length": at(0), "cache": torch.zeros(5, 3), "other": torch.zeros(5, 3)}
    model, given = module(forward, **state), torch.zeros(2)
    program = export(model, (t(2, 3), given.clone()), strict=False)
    run = shim.compile_iree(program, target="generic", check=False).main
    for _ in range(2):
        run(t(2, 3), given)
    before = run._state()
    with pytest.raises(shim.StructureError, match="a size of 5"):
        run(t(2, 3), given)
    assert_same((run._state(), given), (before, torch.full((2,), 2.0)))


@only_on("2.4", because="releases that export a branch with an index")
def test_a_branch_that_is_not_taken_may_have_any_index():
    def forward(self, x, places):
        return torch.cond(x.sum() > 0, lambda y, i: y[i], lambda y, i: y[:2] * 2, (x, places))

    program = export(module(forward), (torch.ones(3), at(0, 1)))
    run = shim.compile_iree(program, target="generic", check=False).main
    assert_same(run(-torch.ones(3), at(0, 2**40)), torch.full((2,), -2.0))
    with pytest.raises(RuntimeError, match="a size of 3"):
        run(torch.ones(3), at(0, 2**40))


def test_what_operators_assumed_is_asserted_and_a_layout_is_not():
    def forward(self, x):
        return (self.table[: x.shape[0]] + x)[::2].contiguous().sum(0) + x[:2].mean(0)

    model = module(forward, table=t(16, 3))
    run = bare(model, (t(4, 3),), ({0: "rows"},))
    for x in t(16, 3), t(2, 3):
        assert_same(run(x), model(x), rtol=1e-4, atol=1e-4)
    for rows in 17, 1:
        with pytest.raises(RuntimeError, match="rows"):
            run(t(rows, 3))


def test_a_guard_neither_divides_by_zero_nor_overflows():
    def forward(self, x, y):
        is_usual = x.shape[0] % y.shape[0] != 0 and x.shape[0] ** 4 < 10**15
        return (x.sum() + y.sum()) * (2 if is_usual else 3)

    run = bare(forward, (t(6), t(8)), ({0: "rows"}, {0: "parts"}))
    assert_same(run(torch.ones(1001), torch.ones(2)), torch.tensor(2006.0))
    for rows, parts in (6, 0), (2**16, 3):
        with pytest.raises(RuntimeError, match="refuses these sizes"):
            run(t(rows), t(parts))


@only_on("2.5", because="releases that keep a guard on floats")
def test_a_condition_on_floats_holds():
    run = bare(lambda self, x: x * (2 if x.shape[0] * 0.3 < 5 else 3), (t(6),), ({0: "rows"},))
    assert_same(run(x := t(16)), x * 2)
    with pytest.raises(RuntimeError, match="rows"):
        run(t(17))


def noisy(self, x):
    return x + torch.rand_like(x)


@pytest.mark.mends("random-seeds", fails="assert not")
def test_random_numbers_follow_torchs_seed():
    program, x = export(module(noisy), (t(64),)), torch.zeros(64)
    run = shim.compile_iree(program, target="generic", check=False).main

    def drawn(seed):
        torch.manual_seed(seed)
        return run(x)

    assert not torch.equal(drawn(1), drawn(2))
    assert not (drawn(1) != drawn(1)).any()


def test_any_host_seeds_a_module():
    run, x = bare(noisy, (t(64),)), torch.zeros(64)

    def drawn(seed):
        run(torch.tensor(seed), function="manual_seed")
        return torch.stack([run(x), run(x)])

    assert_same(drawn(1), drawn(1))
    assert len(torch.cat([drawn(1), drawn(2)]).unique(dim=0)) == 4


@pytest.mark.mends("kept-doubles", fails="mismatch|not equal|not close|exceeds backing")
def test_turbines_own_compile_keeps_doubles():
    x = torch.tensor([1 + 2**-40], dtype=torch.float64)
    program = export(module(lambda self, x: x * 2), (x,))
    binary = bytes(aot.export(program).compile(save_to=None).map_memory())
    (result,) = Machine(Setup(binary, 1, 1, {})).run(Invocation("main", [as_array(x)]))
    assert_same(as_tensor(result, x.dtype), x * 2, rtol=0, atol=0)
