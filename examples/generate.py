"""Generate from model.vmfb and model.irpa, with nothing but IREE's runtime.

python generate.py RANKS TOKEN...
"""

import sys

import iree.runtime as runtime
import numpy

ranks, *prompt = map(int, sys.argv[1:])
instance = runtime.VmInstance()
devices = [runtime.get_driver("local-task").create_default_device() for _ in range(ranks)]
archive = runtime.ParameterIndex()
archive.load("model.irpa")
weights = runtime.create_io_parameters_module(instance, archive.create_provider(scope="model"))
hal = runtime.create_hal_module(instance, devices=devices)
code = runtime.VmModule.mmap(instance, "model.vmfb")
context = runtime.VmContext(instance, [weights, hal, code])
step = runtime.FunctionInvoker(context, devices[0], code.lookup_function("main"))

tokens = prompt
for _ in range(12):  # each device keeps its part of the cache
    tokens = [int(step(numpy.array([tokens])).to_host().argmax())]
    print(*tokens, end=" ", flush=True)
