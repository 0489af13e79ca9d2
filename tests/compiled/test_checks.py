"""`compile_iree` checks what it made, and what it is given."""

import contextlib
import copy

import pytest
import torch
from iree.turbine import aot
from torch import nn
from torch.export import export

import shim
from shim._iree.check import blame, exposing
from shim._iree.lower import lowering, registry, rules
from shim._iree.run import compiler
from shim._iree.run.entry import Entry, as_array
from shim._iree.run.machine import Invocation

from ..support import assert_same, module, only_on, reloaded, t

pytestmark = pytest.mark.filterwarnings("error::shim.CompileWarning")


@pytest.fixture
def sine_is_wrong(monkeypatch):
    """A fault that every release of IREE has: it is given a cosine."""

    @rules.rule("iree-operators", torch.ops.aten.sin.default)
    def cosine(emit, node):
        return emit(torch.ops.aten.cos.default, *node.args)

    monkeypatch.setattr(registry, "RULES", (cosine, *registry.RULES))


def compile_once(program):
    """With a target in the flags, no other is tried."""
    return shim.compile_iree(program, target="generic")


def with_a_sine():
    return module(lambda self, x: (x * self.scale).sin().exp(), scale=t(3))


@pytest.mark.mends("model-lines", fails="did not match")
@pytest.mark.usefixtures("sine_is_wrong")
def test_a_wrong_operator_is_named_with_its_line():
    words = r"aten\.sin\.default at .*test_checks.py:\d+, given float32\[2, 3\]: the largest error"
    with pytest.raises(RuntimeError, match=words):
        compile_once(export(with_a_sine(), (t(2, 3),), strict=False))


@only_on("2.4", because="files that hold their example")
@pytest.mark.usefixtures("sine_is_wrong")
def test_verify_names_it_too_from_a_file_alone():
    program = reloaded(export(with_a_sine(), (t(2, 3),)))
    compiled = shim.compile_iree(program, check=False)
    with pytest.raises(AssertionError, match=r"first operator that goes wrong is aten\.sin"):
        shim.verify(program, compiled.main)


def accumulator():
    return module(lambda self, x: x + self.total.add_(x.sin())[0] * 0, total=torch.zeros(3))


@pytest.mark.usefixtures("sine_is_wrong")
def test_wrong_state_is_found():
    with pytest.raises(RuntimeError, match="total after the call"):
        shim.compile_iree(export(accumulator(), (t(3),)))


def with_a_last_pass(monkeypatch, change):
    monkeypatch.setattr(lowering, "PASSES", (*lowering.PASSES, change))


def test_a_fault_that_vanishes_when_it_is_looked_at(monkeypatch):
    def add_to_the_write(program):
        for node in program.graph.nodes if program.graph_signature.user_inputs_to_mutate else ():
            if node.target is torch.ops.aten.add.Tensor:
                node.update_arg(1, 2)

    with_a_last_pass(monkeypatch, add_to_the_write)
    with pytest.raises(RuntimeError, match=r"(?s)x after the call.*vanishes"):
        compile_once(export(module(lambda self, x: x.add_(1) * 2), (t(3),)))


def test_state_that_is_not_stored_is_found(monkeypatch):
    def drop_the_writes(program):
        signature, output = program.graph_signature, list(program.graph.nodes)[-1]
        if signature.buffers_to_mutate:
            del signature.output_specs[0]
            output.args = (output.args[0][1:],)

    with_a_last_pass(monkeypatch, drop_the_writes)
    with pytest.raises(RuntimeError, match="total after the call: only the program"):
        compile_once(export(accumulator(), (t(3),)))


def test_chance_ties_and_rounding_are_no_faults(caplog):
    def forward(self, x, ties, rows):
        for _ in range(4):
            x = nn.functional.layer_norm(x @ self.weight, (64,)).square() - 1
        picked = ties.topk(3).indices
        return x, torch.rand_like(ties), picked, rows[picked], ties.argmax(), ties.max(0)

    model = module(forward, weight=t(64, 64).bfloat16())
    args = t(4, 64).bfloat16(), torch.ones(40), t(40)
    assert shim.compile_iree(export(model, args)).main(*args)[0].shape == (4, 64)
    assert "has not checked what is random in main: output[1]" in caplog.text


def test_neither_the_check_nor_verify_leaves_a_trace():
    model, x = module(lambda self, x: self.total.add_(x) * 1, total=torch.zeros(3)), t(3)
    program, before = export(model, (x,)), torch.get_rng_state()
    run = shim.compile_iree(program).main
    shim.verify(model, run, (x,))
    assert_same((torch.get_rng_state(), model.total), (before, torch.zeros(3)))
    assert_same(run(x), model(x))
    shim.verify(model, run, (x,))
    assert_same(run(x), x * 2)


def test_a_crash_is_an_error(monkeypatch):
    far_outside = [as_array(t(9)), as_array(torch.full((2,), 2**45))]
    program = export(
        module(lambda self, x, at: x.gather(0, at.abs())), (t(9), torch.tensor([1, 2]))
    )
    unguarded = [
        each for each in lowering.PASSES if getattr(each, "patch", "") != "compiled-values"
    ]
    monkeypatch.setattr(lowering, "PASSES", unguarded)
    monkeypatch.setattr(Entry, "invocation", lambda *_: Invocation("main", far_outside))
    with pytest.raises(RuntimeError, match=r"the compiled code (crashes|fails)"):
        compile_once(program)


@pytest.mark.usefixtures("sine_is_wrong")
def test_unchecked_code_is_not_cached_as_checked(tmp_path):
    program, without_example = (export(module(lambda self, x: x.sin()), (t(3),)) for _ in range(2))
    without_example._example_inputs = None
    shim.compile_iree(without_example, target="generic", cache=tmp_path)
    shim.compile_iree(program, target="generic", cache=tmp_path, check=False)
    with pytest.raises(RuntimeError, match="check=False"):
        shim.compile_iree(program, target="generic", cache=tmp_path)


def test_flags_in_a_file_count_by_their_contents(tmp_path):
    program, flags = export(nn.ReLU(), (t(3),)), tmp_path / "flags"
    for level in "true", "false":
        flags.write_text(f"--iree-llvmcpu-target-cpu=generic\n--iree-opt-const-eval={level}")
        shim.compile_iree(program, flags=[f"@{flags}"], cache=tmp_path / "cache", check=False)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_the_users_own_decomposition_is_used_and_checked():
    program = export(module(lambda self, x: x.exp()), (t(3),))
    with aot.decompositions.extend_aot_decompositions(from_current=True) as table:
        table[torch.ops.aten.exp.default] = torch.tanh
        with pytest.raises(RuntimeError, match=r"goes wrong is aten\.exp"):
            compile_once(program)


@only_on("2.6", because="releases that export a write as it is")
def test_it_compares_with_the_program_that_was_given(monkeypatch):
    program = export(module(lambda self, x: (x + 1).mul_(2)), (t(3),))
    other = export(module(lambda self, x: (x + 1) * 3), (t(3),))
    monkeypatch.setattr(lowering, "functional", lambda _: other)
    with pytest.raises(RuntimeError, match="when it makes it functional"):
        compile_once(program)


@pytest.mark.parametrize(
    ("indices", "is_a_tie"),
    [([[[1, 2]]], True), ([[[0, 3]]], False), ([[[2, 2]]], False), ([[[0, 9]]], False)],
    ids=["equal value", "smaller value", "other window", "outside"],
)
def test_a_tie_of_a_max_pool_is_shown_by_its_values(indices, is_a_tie):
    x = torch.tensor([[[5.0, 5, 5, 1], [0, 0, 0, 0]]])
    program = export(nn.MaxPool2d(2, return_indices=True), (x,)).run_decompositions()
    *_, values, places = exposing.tensor_nodes(program)
    steps = blame._Steps(
        program, {values: torch.full((1, 1, 2), 5.0), places: torch.tensor(indices)}
    )
    with contextlib.suppress(ArithmeticError):
        steps.results([x])
    assert (steps.fault is None) == is_a_tie


def test_it_logs_why_it_cannot_run(caplog):
    program = export(nn.ReLU(), (t(3),))
    program._example_inputs = None
    shim.compile_iree(program)
    assert "has not checked main: the program has no example" in caplog.text


def with_archive(model, saved, path, x):
    aot.save_module_parameters(path, saved)
    return shim.compile_iree(aot.export(model, args=(x,)), parameters=path)


def test_it_compares_on_the_archives_weights(tmp_path):
    aot.externalize_module_parameters(model := nn.Linear(4, 4))
    tuned, x = nn.Linear(4, 4), t(2, 4)
    assert_same(with_archive(model, tuned, tmp_path / "a.irpa", x).main(x), tuned(x))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (
            nn.Linear(4, 2).half(),
            r"weight: the program takes float32\[2, 4\], the archive has float16",
        ),
        (nn.Linear(2, 4), r"weight: .* the archive has float32\[4, 2\]"),
        (nn.Linear(4, 2, bias=False), "bias: no entry 'bias'"),
    ],
    ids=["dtype", "shape", "missing"],
)
def test_an_archive_that_does_not_fit(saved, message, tmp_path):
    aot.externalize_module_parameters(model := nn.Linear(4, 2))
    with pytest.raises(shim.StructureError, match=message):
        with_archive(model, saved, tmp_path / "a.irpa", t(2, 4))


def test_an_archive_that_nothing_reads_and_the_way_out(tmp_path):
    model, x, path = nn.Linear(4, 4), t(2, 4), tmp_path / "a.irpa"
    program, tuned = reloaded(export(model, (x,))), copy.deepcopy(model)
    nn.init.ones_(tuned.weight)
    aot.save_module_parameters(path, tuned)
    with pytest.raises(RuntimeError, match="externalize_module_parameters"):
        shim.compile_iree(program, parameters=path)
    aot.externalize_module_parameters(program.module())
    assert_same(shim.compile_iree(program, parameters=path).main(x), tuned(x))


def test_a_second_call_has_other_sizes_and_values(monkeypatch):
    @rules.rule("iree-operators", torch.ops.aten.sum.dim_IntList)
    def mean(emit, node):
        return emit(torch.ops.aten.mean.dim, *node.args)

    monkeypatch.setattr(registry, "RULES", (mean, *registry.RULES))
    model, example = module(lambda self, x: x.sum(0)), (torch.zeros(1, 3),)
    with pytest.raises(RuntimeError, match=r"(?s)on a call with float32\[2, 4\].*aten.sum"):
        compile_once(export(model, example, dynamic_shapes={0: "batch", 1: "seq"}))


def test_a_second_call_grows_a_table_whose_last_row_is_read(monkeypatch):
    @rules.rule("iree-operators", torch.ops.aten.mean.dim)
    def sum_over_five(emit, node):
        return emit(torch.ops.aten.div.Scalar, emit(torch.ops.aten.sum.dim_IntList, *node.args), 5)

    monkeypatch.setattr(registry, "RULES", (sum_over_five, *registry.RULES))
    model = module(lambda self, table, rows: table[rows] + table.mean(0))
    program = export(model, (t(5, 3), torch.tensor([4])), dynamic_shapes=({0: "n"}, None))
    with pytest.raises(RuntimeError, match=r"on a call with float32\[6, 3\]"):
        compile_once(program)


def test_verify_agrees_with_the_check_on_a_tie():
    model, x = module(lambda self, x: x.topk(3).indices), torch.ones(40)
    run = compile_once(export(model, (x,))).main
    assert shim.verify(model, run, (x,)) == [{}]


def test_a_failure_without_a_name_is_searched_for_and_not_tried_three_times(monkeypatch):
    def crash_on_a_sine(self, target, timeout=None):
        tried.append(timeout)
        if "math.sin" in str(self.mlir):
            raise compiler.CompileError(["the compiler crashes"])

    tried = []
    monkeypatch.setattr(compiler.Compiler, "compile", crash_on_a_sine)
    model = module(lambda self, x: (x.exp().cos().tanh().abs() + 1).sin().exp() * x)
    with pytest.raises(RuntimeError, match=r"take aten.sin.default, at .*test_checks.py:\d+"):
        shim.compile_iree(export(model, (t(3),)))
    assert 1 <= tried.count(None) <= 2  # the tuned code, if this IREE has any, and the plain
