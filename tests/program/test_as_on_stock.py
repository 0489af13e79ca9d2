"""What users do with a program on stock torch, and must be able to do with the shim."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.export import Dim, export, unflatten

import shim

from ..support import assert_same, dim, module, only_on, output_of, reloaded, t, two


def parity():
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 else x * 3)
    return model, export(model, (t(6),), dynamic_shapes=({0: Dim.AUTO},))


@only_on("2.9", because="a guard in the graph")
def test_an_fx_pass_keeps_the_check():
    model, program = parity()
    transformed = torch.fx.Transformer(program.module()).transform()
    transformed.graph.eliminate_dead_code()
    transformed.recompile()
    for run in (transformed, torch.fx.Interpreter(program.module()).run):
        assert_same(run(x := t(4)), model(x))
        with pytest.raises(shim.StructureError, match="is 7"):
            run(t(7))


@only_on("2.9", because="`check_guards`")
def test_without_guards_only_the_ranges_are_checked():
    assert_same(parity()[1].module(check_guards=False)(x := t(7)), x * 3)
    run = export(two(), (t(4), t(4)), dynamic_shapes={0: dim(max=8)}).module(check_guards=False)
    with pytest.raises(RuntimeError, match=r"^Expected input"):
        run(t(9), t(9))


@pytest.mark.parametrize("make", [lambda program: program.module(), unflatten])
@pytest.mark.parametrize("args", [(t(9), t(9)), (t(4), [t(4)])], ids=["size", "structure"])
def test_a_refusal_has_torchs_class_and_ends_with_its_message(make, args):
    program = export(two(), (t(4), t(4)), dynamic_shapes={0: dim(max=8)})
    with shim.disabled(), pytest.raises(Exception) as stock:  # noqa: PT011
        make(program)(*args)
    with pytest.raises(shim.StructureError) as ours:
        make(program)(*args)
    assert isinstance(ours.value, stock.type)
    assert str(ours.value).endswith(str(stock.value))
    assert str(pickle.loads(pickle.dumps(ours.value))) == str(ours.value)


def test_a_refused_spec_has_torchs_class_and_ends_with_its_message():
    def attempt():
        export(two(), (t(4), t(4)), dynamic_shapes=({0: dim()},) * 3)

    with shim.disabled(), pytest.raises(Exception) as stock:  # noqa: PT011
        attempt()
    with pytest.raises(shim.StructureError) as ours:
        attempt()
    assert isinstance(ours.value, stock.type)
    assert str(ours.value).endswith(str(stock.value))


@pytest.mark.parametrize(("traced", "given"), [(2, 2.0), (1, True), (1.0, 1)])
def test_a_constant_of_another_type_is_refused(traced, given):
    run = export(module(lambda self, x, k: x * k), (torch.arange(3), traced)).module()
    with pytest.raises(shim.StructureError, match=f"k: was {traced} at export"):
        run(torch.arange(3), given)


def test_transforms_of_a_program_that_writes():
    model = module(lambda self, x, y: (x.add_(1) * y).sum())
    run = export(model, (t(6), t(6))).run_decompositions().module()
    assert_same(torch.vmap(run)(torch.ones(3, 6), torch.ones(3, 6)), torch.full((3,), 12.0))
    gradient = torch.func.grad(lambda y: run(torch.ones(6), y))(torch.ones(6))
    assert_same(gradient, torch.full((6,), 2.0))


@only_on("2.4", because="an export that does not keep the weights alive itself")
def test_a_copy_lets_the_weights_go():
    model = torch.nn.Linear(4, 4)
    weight = weakref.ref(model.weight)
    kept = copy.deepcopy(export(model, (t(2, 4),), strict=False).module())
    del model
    gc.collect(), gc.collect()
    assert weight() is None
    assert kept(t(2, 4)).shape == (2, 4)


def test_a_fork_during_an_export_and_a_call_after_the_main_thread():
    code = """
        import os, signal, threading, time, shim, torch

        class Slow(torch.nn.Module):
            def forward(self, x):
                entered.set(), leave.wait()
                return x * 2

        def export(model):
            args = (torch.ones(4),)
            return torch.export.export(model, args, dynamic_shapes={0: "n"}, strict=False)

        run = export(torch.nn.ReLU()).module()
        entered, leave = threading.Event(), threading.Event()
        threading.Thread(target=export, args=(Slow(),)).start()
        entered.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                export(torch.nn.ReLU())
            finally:  # torch may refuse in the middle of another trace, but nothing may hang
                os._exit(0)
        leave.set()
        print(os.waitpid(child, 0)[1], flush=True)

        def late():
            threading.main_thread().join()
            time.sleep(1)
            print(run(torch.ones(1)).tolist())

        threading.Thread(target=late).start()
    """
    assert output_of(code).split() == ["0", "[1.0]"]


@only_on("2.4", because="files that hold a bool input")
def test_a_loaded_program_takes_the_bool_that_it_was_exported_with():
    model = module(lambda self, x, flip: -x if flip else x * 2)
    run = reloaded(export(model, (t(3), True))).module()
    assert_same(run(x := t(3), True), -x)
    with pytest.raises(shim.StructureError, match="flip: was True"):
        run(x, 1)


def test_a_program_with_a_bool_input_decomposes(strict):
    model = module(lambda self, x, flip: -x if flip else x * 2)
    run = export(model, (t(3), True), strict=strict).run_decompositions().module()
    assert_same(run(x := t(3), True), -x)


def test_cond_without_dynamo_around_it():
    model = module(lambda self, x: torch.cond(x.shape[0] > 4, lambda y: y.sin(), lambda y: -y, [x]))
    run = export(model, (t(3),), dynamic_shapes=({0: dim()},), strict=False).module()
    assert_same(run(x := t(6)), model(x))


@only_on("2.5", because="advice for a size that depends on data")
def test_torchs_advice_names_the_models_line():
    def forward(self, x, count):
        return torch.zeros(4, 6).view(count.item(), -1).split(count.item())

    def advice():
        with pytest.raises(Exception, match="data-dependent") as raised:
            export(module(forward), (t(5), torch.tensor(2)), strict=False)
        return str(raised.value).partition("The following call")[2]

    with shim.disabled():
        stock = advice()
    assert "count.item()" in stock
    assert advice().count("count.item()") == stock.count("count.item()")
