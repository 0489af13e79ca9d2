"""A trial needs a cause, leaves no trace, and has limits."""

import concurrent.futures
import functools
import logging
import os
import signal
import subprocess
import sys
import textwrap
import time
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import export

import shim
from shim._calls.trials import sandbox
from shim._calls.trials.kernels import WithSafeKernels

from ..support import ROOT, assert_same, module, only_on, slow, t

ROWS = ({0: "rows"},)
forks = pytest.mark.skipif(
    sys.platform != "linux", reason="on every release, only Linux has trials in a child"
)


def shortcut(x):
    return x * 1 if x.shape[0] == 1 else x + 0


def children():
    return Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()


@pytest.fixture
def trials(caplog):
    """Gives the number of trials so far."""
    caplog.set_level(logging.DEBUG, "shim.trials")
    return lambda: sum(each.name == "shim.trials" for each in caplog.records)


@forks
def test_the_caller_sees_the_model_run_as_often_as_on_stock(tmp_path, capfd):
    def seen():
        calls = []

        def forward(self, x):
            calls.append("forward")
            print("printed", flush=True)
            os.write(log.fileno(), b"x")
            return self.inner(shortcut(x))

        model = module(forward)
        model.inner = nn.Linear(3, 3)
        model.inner.register_forward_hook(lambda *_: calls.append("hook"))
        with open(tmp_path / "log", "w") as log:
            shapes = ({0: torch.export.Dim("rows", max=9)},)
            program = export(model, (t(4, 3),), dynamic_shapes=shapes, strict=False)
        return program, (calls, capfd.readouterr().out, (tmp_path / "log").read_text())

    with shim.disabled():
        _, expected = seen()
    before = children()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fork")
        program, actual = seen()
    assert actual == expected
    assert program.module()(t(1, 3)).shape == (1, 3)
    assert children() == before


@pytest.mark.parametrize("in_a_child", [pytest.param(True, marks=forks), False])
def test_helpers_generators_and_a_pending_backward_are_left_alone(in_a_child, monkeypatch):
    def forward(self, x):
        if x.shape[0] == 1:
            self.cache.layers[0].keys.add_(x[0] + 0 * torch.rand(3, generator=self.chance))
            self.cache.layers[0].length += 1
        return self.norm(self.inner(x)[..., None].expand(-1, -1, 3) * torch.arange(3))

    if not in_a_child:
        monkeypatch.setattr(sandbox, "can_fork", lambda _: False)
    model, layer = module(forward), types.SimpleNamespace(keys=torch.zeros(3), length=0)
    model.cache, model.chance = types.SimpleNamespace(layers=[layer]), torch.Generator()
    model.inner, model.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
    loss, chance = model(t(4, 3)).square().sum(), model.chance.get_state()
    export(model, (t(4, 3),), dynamic_shapes=ROWS, strict=False)
    assert_same((layer.length, layer.keys, model.chance.get_state()), (0, torch.zeros(3), chance))
    loss.backward()


def loops():
    while True:
        pass


@forks
@pytest.mark.parametrize(
    "mishap",
    [
        loops,
        sys.exit,
        os.abort,
        lambda: bytearray(2**44),
        pytest.param(lambda: time.sleep(600), marks=slow),
    ],
    ids=["loop", "exit", "crash", "memory", "wait"],
)
def test_a_trial_that_goes_wrong_has_shown_nothing(mishap):
    model = module(lambda _, x: mishap() if x.shape[0] == 0 else shortcut(x))
    before = children()
    run = export(model, (t(4),), dynamic_shapes=ROWS, strict=False).module()
    assert children() == before
    assert_same(run(x := t(1)), x)
    with pytest.raises(shim.StructureError, match=r"not been compared|model itself failed"):
        run(t(0))


@forks
@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=slow)])
def test_no_child_outlives_an_export_that_is_stopped(stop, tmp_path):
    code = f"""
    import os, pathlib, signal, shim, torch
    signal.signal(signal.SIGINT, signal.default_int_handler)
    class Model(torch.nn.Module):
        def forward(self, x):
            if x.shape[0] == 1:
                pathlib.Path({str(tmp_path)!r}, str(os.getpid())).touch()
                os.kill(os.getppid(), {int(stop)})
                while True: pass
            return x * 2
    torch.export.export(Model(), (torch.ones(4),), dynamic_shapes={{0: "n"}}, strict=False)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=ROOT, check=False)
    assert done.returncode == -stop
    (child,) = tmp_path.iterdir()
    time.sleep(0.2)
    state = Path("/proc", child.name, "stat")
    assert not state.exists() or ") Z " in state.read_text()


def test_trials_run_after_threads_have_started():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        model = module(lambda self, x: shortcut(x) @ self.weight, weight=t(512, 512))
        model(t(512, 512))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            program = pool.submit(export, model, (t(4, 512),), dynamic_shapes=ROWS).result()
        assert_same(program.module()(x := t(1, 512)), model(x))
    finally:
        torch.set_num_threads(threads)


def test_a_write_to_a_large_buffer_that_the_program_lacks_is_not_taken():
    def forward(self, x):
        if x.shape[0] == 1:
            self.cache.add_(1)
        return x * 2

    model = module(forward, cache=torch.zeros(2**17))
    run = export(model, (t(4),), dynamic_shapes=ROWS, strict=False).module()
    assert not model.cache.any()
    with pytest.raises(shim.StructureError, match="rows"):
        run(t(1))


def test_code_that_has_not_run_is_no_cause(strict, trials):
    def forward(self, xs, y):
        return self.unused(xs, y) if self.training else xs[0] + y

    model = module(forward).eval()
    type(model).unused = lambda self, xs, y: isinstance(xs, tuple) or xs[0] is y
    export(model, ((t(3), t(3)), t(3)), strict=strict)
    assert trials() == 0


class Processor:
    def __call__(self, xs):
        return xs[0] + xs[1] if self.is_tuple(xs) else xs[0] - xs[1]

    def is_tuple(self, xs):
        return isinstance(xs, tuple)


@pytest.mark.mends("model-code", fails="DID NOT RAISE")
def test_a_test_in_a_helper_object_is_required(strict):
    model = module(lambda self, xs: self.processor(xs))
    model.processor = Processor()
    run = export(model, ((t(2), t(2)),), strict=strict).module()
    with pytest.raises(shim.StructureError, match="xs: is a list, and was a tuple"):
        run([t(2), t(2)])


def test_a_profiler_of_the_users_stays_and_hides_nothing():
    def profiler(*_):
        pass

    model = module(lambda _, xs: Processor()(xs))
    sys.setprofile(profiler)
    try:
        program = export(model, ((t(2), t(2)),), strict=False)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    with pytest.raises(shim.StructureError, match="xs: is a list"):
        program.module()([t(2), t(2)])


def test_the_trials_do_not_double_with_each_dim(trials):
    model = module(lambda _, *xs: sum(shortcut(x).sum() for x in xs))
    sizes = range(4, 10)
    shapes = ([{0: f"n{size}"} for size in sizes],)
    run = export(model, tuple(map(t, sizes)), dynamic_shapes=shapes, strict=False).module()
    assert trials() < 3 ** len(sizes) / 6
    args = [t(size) for size in (1, 1, 5, 1, 0, 3)]
    assert_same(run(*args), model(*args))


def test_a_memoised_table_is_in_the_program():
    table = functools.lru_cache(lambda size: torch.arange(float(size)))
    run = export(module(lambda _, x: x + table(3)), (t(3),), strict=False).module()
    assert_same(run(x := t(3)), x + torch.arange(3))


@only_on("2.9", because="`check_guards`")
def test_fx_traces_a_module_without_guards():
    model = nn.Linear(3, 3)
    run = export(model, (x := t(4, 3),)).module(check_guards=False)
    assert_same(torch.fx.symbolic_trace(run)(x), model(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, at: x[torch.arange(2), at],
        lambda x, at: x.index_put((at,), torch.ones(())),
        lambda x, at: x.gather(0, at[:, None]),
        lambda x, at: x.index_select(0, at),
        lambda x, at: x.index_copy(0, at, x[:2]),
        lambda x, at: x.scatter_add(1, at[:, None], x[:2, :1]),
        lambda x, at: nn.functional.embedding(at, x),
        lambda x, at: nn.functional.cross_entropy(x[:2], at),
    ],
)
def test_in_the_process_no_kernel_gets_an_index_out_of_range(call):
    x = t(3, 3)
    with WithSafeKernels():
        actual = call(x, torch.tensor([0, 2]))
        with pytest.raises(IndexError, match="gets an index outside of 3"):
            call(x, torch.tensor([0, 3]))
    assert_same(actual, call(x, torch.tensor([0, 2])))
