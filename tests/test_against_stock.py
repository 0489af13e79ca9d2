"""What works on stock torch works the same under the shim: its own examples, and later uses."""

import copy
import io
import pickle
import zlib

import pytest
import torch
from torch._export.db.case import SupportLevel
from torch._export.db.examples import all_examples
from torch.export import export, unflatten
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.infra.pass_base import PassResult

import shim

from .support import RELEASE, assert_same, dim, fingerprint, reloaded, t

pytestmark = pytest.mark.each_release

EXAMPLES = {
    name: case
    for name, case in all_examples().items()
    if case.support_level is SupportLevel.SUPPORTED
}


def on_stock(action):
    """Its result, or a skip where torch fails alone."""
    with shim.disabled():
        try:
            return action()
        except Exception as error:
            pytest.skip(f"stock torch {torch.__version__} fails too: {type(error).__name__}")


def call_of(case):
    if RELEASE >= (2, 5):
        return case.example_args, case.example_kwargs
    inputs = case.example_inputs
    return (inputs, {}) if isinstance(inputs, tuple) else (inputs.args, inputs.kwargs)


@pytest.mark.parametrize("name", EXAMPLES)
def test_torchs_own_example(name):
    case, strict = EXAMPLES[name], zlib.crc32(name.encode()) % 2 == 0  # half in each mode

    def outcome():
        torch._dynamo.reset()
        model, (args, kwargs) = copy.deepcopy((case.model, call_of(case)))
        program = export(model, args, kwargs, dynamic_shapes=case.dynamic_shapes, strict=strict)
        torch.manual_seed(0)
        return fingerprint(program), program.module()(*args, **kwargs)

    stock, ours = on_stock(outcome), outcome()
    assert ours[0] == stock[0]
    assert_same(ours[1], stock[1])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.linear(x).relu()


def with_a_pass(program):
    def swap_activation(module):
        (old,) = (node for node in module.graph.nodes if "relu" in node.name)
        with module.graph.inserting_after(old):
            new = module.graph.call_function(torch.ops.aten.tanh.default, old.args)
        new.meta = dict(old.meta)
        with module._set_replace_hook(program.graph_signature.get_replace_hook()):
            old.replace_all_uses_with(new)
        module.graph.erase_node(old)
        module.recompile()
        return PassResult(module, True)

    return program._transform_do_not_use(swap_activation).module()


def recompiled(program):
    module = program.module()
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def by_torch_save(program):
    file = io.BytesIO()
    torch.save(program.module(), file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def quantised(program):
    from torch.ao.quantization import quantize_pt2e
    from torch.ao.quantization.quantizer import xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config()
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared = quantize_pt2e.prepare_pt2e(program.module(), quantizer)
    prepared(torch.ones(4, 3))
    return quantize_pt2e.convert_pt2e(prepared)


def differentiated(program):
    return lambda x: torch.func.grad(lambda x: program.module()(x).sum())(x)


USES = {
    "pass": with_a_pass,
    "recompile": recompiled,
    "decompose": lambda program: program.run_decompositions().module(),
    "load": lambda program: reloaded(program).module(),
    "copy of the program": lambda program: copy.deepcopy(program).module(),
    "copy of unflatten": lambda program: copy.deepcopy(unflatten(program)),
    "pickle": lambda program: pickle.loads(pickle.dumps(program.module())),
    "pickle of unflatten": lambda program: pickle.loads(pickle.dumps(unflatten(program))),
    "torch.save": by_torch_save,
    "interpreter": lambda program: torch.fx.Interpreter(program.module()).run,
    "jit.trace": lambda program: torch.jit.trace(program.module(), (t(4, 3),)),
    "make_fx": lambda program: make_fx(program.module(), tracing_mode="real")(t(6, 3)),
    "vmap": lambda program: lambda x: torch.vmap(program.module())(torch.stack([x, x])),
    "grad": differentiated,
    "compile": lambda program: torch.compile(program.module(), backend="eager", fullgraph=True),
    "double": lambda program: lambda x: program.module().double()(x.double()),
    "quantise": quantised,
}


@pytest.mark.parametrize("use", USES)
def test_what_is_done_with_a_program(use):
    def outcome():
        torch._dynamo.reset()
        torch.manual_seed(0)
        program = export(Layer(), (t(4, 3),), dynamic_shapes=({0: dim()},))
        return USES[use](program)(torch.ones(6, 3))

    stock = on_stock(outcome)
    assert_same(outcome(), stock)
