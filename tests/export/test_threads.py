import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export import export

from ..support import assert_runs, dim, module, t


@pytest.mark.mends("threads", fails="assert not True")
def test_a_second_export_waits_for_the_first(monkeypatch):
    """Torch is held at its first step, so that the run without the lock corrupts nothing."""
    from torch.export import _trace

    inside, both_inside = threading.Semaphore(1), threading.Event()

    def hold(*args, **kwargs):
        if kwargs.get("event") == "export.enter":
            if not inside.acquire(blocking=False):
                both_inside.set()
            both_inside.wait(timeout=0.3)
            inside.release()
            raise InterruptedError

    monkeypatch.setattr(_trace, "log_export_usage", hold)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(export, torch.nn.ReLU(), (t(3),)) for _ in range(2)]
    assert all(isinstance(run.exception(), InterruptedError) for run in runs)
    assert not both_inside.is_set()


def test_exports_from_several_threads():
    def work(scale):
        model = module(lambda self, xs: xs[0] * scale + xs[1])
        shapes = {"xs": {0: dim()}}
        program = export(model, ([t(4), t(4)],), dynamic_shapes=shapes, strict=scale % 2 == 0)
        return model, program.run_decompositions()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(4)))
    for model, program in results:
        assert_runs(program, model, [t(6), t(6)])
