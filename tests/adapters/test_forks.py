"""Turbine's custom operators run on IREE's threads, which a trial's child lacks."""

import functools

import torch
from iree.turbine.runtime.op_reg import CustomOp, def_library
from torch.export import export

from ..support import assert_same, module, t

LIBRARY = def_library("shim_forks")


@functools.cache
def doubling():
    @CustomOp.register(library=LIBRARY)
    class Double(CustomOp):
        signature = "double(Tensor x) -> Tensor"

        def select(self, selection):
            x = selection.arg_tensor(0)
            x.specialize_all_dims()
            selection.return_tensor(x.t).specialize_all_dims()

        def generate(self, selection, builder):
            from iree.compiler.dialects import arith

            (x,) = builder.arg_bindings
            builder.yield_results(arith.addf(x, x))

    return Double


def test_a_trial_runs_an_operator_whose_threads_have_started():
    double = doubling()
    assert_same(double(torch.ones(3)), torch.full([3], 2.0))
    model = module(
        lambda self, x: double(self.gain) * (x if x.shape[0] > 1 else x * 1), gain=t(3) ** 0
    )
    run = export(model, (t(4, 3),), dynamic_shapes=({0: "rows"},), strict=False).module()
    assert_same(run(x := t(1, 3)), x * 2)
