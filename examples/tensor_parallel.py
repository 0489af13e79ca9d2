"""Export a tensor-parallel MLP as one program for each rank. It needs torch 2.9 or later.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import copy
import io

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shim

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(0)
whole = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
split = parallelize_module(copy.deepcopy(whole), mesh, plan)

file = io.BytesIO()  # each rank has a file of its own
torch.export.save(
    torch.export.export(split, (torch.randn(4, 8),), dynamic_shapes={0: "rows"}), file
)
file.seek(0)
program = torch.export.load(file)

x = torch.randn(7, 8)
torch.testing.assert_close(program.module()(x), whole(x))
if dist.get_rank() == 0:
    print(shim.explain(program))
    print("The programs of all ranks together equal the whole model.")
dist.destroy_process_group()
