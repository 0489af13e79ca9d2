"""Run a function on two real ranks over gloo on the loopback device, or on fake ones."""

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shim

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def as_rank(rank, world_size):
    """Under torch's fake process group, in which nothing is sent."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_each_rank(function, world_size=2):
    """What `function(rank)` returns on each rank in turn."""
    results = []
    for rank in range(world_size):
        with as_rank(rank, world_size):
            torch.manual_seed(0)
            results.append(function(rank))
    return results


def on_two_ranks(function, folder="", *, without=""):
    """`function(mesh, folder)` is found again by its name. `without` is a patch to leave out."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        arguments = [function.__module__, function.__name__, f"{scratch}/store", folder, without]

        def run(rank):
            command = [sys.executable, "-m", __name__, rank, *arguments]
            options = {"capture_output": True, "text": True, "timeout": 300, "check": False}
            return subprocess.run(command, env=variables, **options)

        ranks = list(pool.map(run, "01"))
    if failed := [each.stderr[-3000:] for each in ranks if each.returncode]:
        raise RuntimeError("\n".join(["a rank has failed", *failed]))


if __name__ == "__main__":
    rank, module, name, store, folder, without = sys.argv[1:]
    if without:
        shim.install(without=without)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")  # as torchrun does
    warnings.simplefilter("error", shim.SizeWarning)
    dist.init_process_group("gloo", rank=int(rank), world_size=2, store=dist.FileStore(store, 2))
    torch.manual_seed(0)
    getattr(importlib.import_module(module), name)(init_device_mesh("cpu", (2,)), Path(folder))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
