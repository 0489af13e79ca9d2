"""Each rule of the registry, by name, with a call that it rewrites."""

import inspect
import operator

import pytest
import torch
from iree.turbine import aot
from torch import nn
from torch.export import export
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attend

import shim
from shim._iree.lower import registry

from ..support import assert_same, module, only_on, slow, t

pytestmark = only_on("2.9", because="releases that export these operators whole")
aten = torch.ops.aten
# Their tests are in test_rules.py and test_lowering.py, since they need more than one call.
TESTED_APART = {"branches.while_loop", "operators.by_the_users_table"}
# These are in test_idioms.py and test_random_models.py.
TESTED_APART |= {"sizes.pad", "sizes.roll", "dtypes.half_by_a_number", "sorts.as_a_whole_sort"}
TESTED_APART |= {"sizes.convolution", "sizes.power_of_a_norm", "sizes.power_of_a_size"}
TESTED_APART |= {"sizes.pool_to_a_dynamic_size", "writes.scatter_of_nothing"}
TESTED_APART |= {"experts.histogram"}
TESTED_APART |= {"indexing.index_by_several", "attention.softmax_of_halves"}
TESTED_APART |= {"convolutions.grouped_transposed", "convolutions.in_plain_steps"}


def heads(count=2):
    return t(2, count, 5, 8)


def ints(*shape):
    return torch.randint(1, 5, shape)


def fused_layer(x):
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    attention = layer.self_attn
    weights = [attention.in_proj_weight, attention.in_proj_bias, *attention.out_proj.parameters()]
    rest = [layer.norm1, layer.norm2, layer.linear1, layer.linear2]
    return x, *(p.detach() for p in weights + [p for each in rest for p in each.parameters()])


def bag(operator, *options):
    def reduce(table, ids):
        return operator(table, ids, torch.tensor([0, 2]), False, 1, False, None, False, *options)[0]

    return reduce, t(5, 3), ints(4)


# A function and its arguments. A name that ends in `?` has a dynamic first and last axis.
CALLS = {
    "attention.softmax?": (lambda x: x.softmax(-1), t(3, 4)),
    "attention.with_a_mask": (lambda x, m: attend(x, x, x, m), heads(), t(5, 5) > 0),
    "attention.with_a_scale": (lambda x: attend(x, x, x, scale=1.0), heads()),
    "attention.with_shared_keys": (
        lambda x, y: attend(x, y, y, enable_gqa=True),
        heads(),
        heads(1),
    ),
    "branches.cond": (lambda x: torch.cond(x.sum() > 0, torch.exp, torch.neg, (x,)), t(3)),
    "dtypes.accumulated_bools": (
        lambda x, at: x.index_put((at,), x[:2], accumulate=True),
        torch.tensor([True, True, False]),
        torch.tensor([0, 2]),
    ),
    "dtypes.bools": (lambda x: x + x, t(6) > 0),
    "dtypes.compare_in_one_dtype": (lambda x: x < 2.5, ints(6)),
    "dtypes.half_products": (lambda x: x @ x, torch.ones(512, 512).bfloat16()),
    "dtypes.half_reductions": (lambda x: x.sum(), torch.ones(1024).bfloat16()),
    "dtypes.range_of_floats?": (lambda x: torch.arange(x.shape[0], dtype=x.dtype) + x, t(3)),
    "dtypes.unsigned_bytes": (lambda x: x / 255, torch.tensor([3, 206], dtype=torch.uint8)),
    "formulas.log10?": (torch.log10, t(3).abs()),
    "formulas.logcumsumexp": (lambda x: x.logcumsumexp(1), t(2, 4) * 100),
    "formulas.negated_minimum": (lambda x: x.amax(1), t(3, 5) - 9),
    "formulas.product_of_bytes": (torch._int_mm, *ints(2, 32, 32).to(torch.int8)),
    "fourier.hann_window": (lambda x: x * torch.hann_window(8), t(8)),
    "fourier.rfft": (lambda x: torch.view_as_real(torch.fft.rfft(x)), t(2, 12)),
    "fourier.stft": (lambda x, w: x.stft(8, window=w, return_complex=True).abs(), t(32), t(8)),
    "fusions.gather_from_a_copy": (lambda x, at: x[:, 0][at], t(5, 2, 64), ints(2)),
    "fusions.scan_a_copy?": (lambda x: (x > 0).cumsum(1), t(2, 3)),
    "importer.bitwise": (lambda x: x ^ 3, ints(3)),
    "indexing.as_strided": (lambda x: x.as_strided((2, 3), (1, 2), 1) + 1, t(8)),
    "indexing.bag_with_padding": bag(aten.embedding_bag.padding_idx, -1),
    "indexing.embedding_bag": bag(aten._embedding_bag.default),
    "indexing.index_fill": (lambda x, at: x.index_fill(1, at, 7), t(2, 5), ints(2)),
    "indexing.masked_scatter?": (lambda x, y: x.masked_scatter(x > 0, y), t(2, 3), t(6)),
    "indexing.multinomial": (lambda x: x.multinomial(1), torch.eye(3)),
    "indexing.put_under_a_mask": (lambda x, y: x.index_put((x > 0,), y), t(2, 3), t()),
    "indexing.roll?": (lambda x: x.roll((7, -1), (0, 1)), t(3, 4)),
    "indexing.scatter_a_number?": (lambda x, at: x.scatter(0, at, 7), t(5), ints(2)),
    "indexing.split_with_sizes?": (lambda x: x.split([1, x.shape[0] - 1])[1] + 1, t(5)),
    "integers.floor_divide": (lambda x: x // 10, torch.tensor([123456789, -7])),
    "integers.fmod": (lambda x: x.fmod(10), torch.tensor([123456789, -7])),
    "integers.negate": (torch.neg, torch.tensor([2**53 + 1])),
    "integers.power": (lambda x: x**2, torch.tensor([2**24 + 1])),
    "integers.scattered_mean": (lambda x: x.scatter_reduce(0, x // 2, -3 * x, "mean"), ints(6)),
    "integers.shift_left": (lambda x: x << x * 20, ints(6)),
    "integers.shift_right": (lambda x: -x >> x * 20, ints(6)),
    "layers.encoder_layer": (
        lambda x, *w: aten._transformer_encoder_layer_fwd(x, 8, 2, *w[:4], 0, 0, 1e-5, *w[4:]),
        *fused_layer(t(2, 5, 8)),
    ),
    "layers.frozen_batch_norm?": (
        lambda x, m: aten._native_batch_norm_legit_no_training(x, m, m, m, m * m, 0.1, 0.1)[0],
        t(2, 3, 4),
        t(3),
    ),
    "layers.instance_norm?": (
        lambda x, m: functional.instance_norm(x, m, m * m + 1, m, m, use_input_stats=False),
        t(2, 3, 4),
        t(3),
    ),
    "layers.multi_head_attention": (
        lambda x, *w: aten._native_multi_head_attention(x, x, x, 8, 2, *w),
        *fused_layer(t(2, 5, 8))[:5],
    ),
    "numerics.acosh": (torch.acosh, torch.tensor([1.5, 1e30])),
    "numerics.asinh": (torch.asinh, torch.tensor([-1e4, 1e30])),
    "numerics.atan2": (torch.atan2, torch.tensor([0.0, -0.0]), torch.tensor([0.0, -1.0])),
    "numerics.atanh": (lambda x: x.atanh() * 1e30, torch.tensor([1e-30])),
    "numerics.copysign": (torch.copysign, t(2), torch.tensor([0.0, -0.0])),
    "numerics.deviation": (torch.std, t(4) * 1e20),
    "numerics.equal": (lambda x: x.eq(x), torch.tensor([1, torch.nan])),
    "numerics.floor_divide": (lambda x: x // 0.1, torch.ones(2)),
    "numerics.fmod": (lambda x: x.fmod(3), torch.tensor([1e9])),
    "numerics.gelu": (lambda x: functional.gelu(x * 3, approximate="tanh"), t(9)),
    "numerics.lerp": (lambda x: x.lerp(x.flip(0), 0.75).isnan(), torch.tensor([1, torch.inf])),
    "numerics.keep_nan": (lambda x: x.clamp(0, 1).isnan(), torch.tensor([1, torch.nan])),
    "numerics.power": (torch.pow, -ints(4).float(), ints(4).float()),
    "numerics.signbit": (torch.signbit, torch.tensor([0.0, -0.0])),
    "numerics.sinh": (lambda x: x.sinh() * 1e30, torch.tensor([1e-30])),
    "operators.as_torch_does": (functional.logsigmoid, t(4) * 100),
    "ordering.bucket_of_a_scalar": (torch.bucketize, torch.tensor(0.5), torch.arange(4.0)),
    "ordering.largest": (lambda x: tuple(x.max(-1)), t(3, 4)),
    "ordering.place_of_an_extreme": (torch.argmin, torch.tensor([1, torch.nan, 0])),
    "ordering.pool_with_indices": (lambda x: aten.max_pool2d_with_indices(x, [2, 2]), heads()),
    "ordering.smallest": (lambda x: x.min(0).indices, torch.tensor([1, torch.nan, 0])),
    "ordering.smallest_of_all": (torch.min, torch.full((3,), torch.inf)),
    "ordering.sort": (torch.argsort, torch.tensor([1, torch.nan, 0])),
    "pairs.read_as_pairs": (lambda x: torch.view_as_complex(x)[1:].abs(), t(4, 2)),
    "resampling.upsample?": (
        lambda x: functional.interpolate(x, (7, 11), mode="bicubic"),
        heads(),
    ),
    "resampling.upsample_to_a_dynamic_size?": (
        lambda x: functional.interpolate(x, scale_factor=1.5, mode="bilinear"),
        heads(),
    ),
    "reshapes.reshape?": (lambda x: x.reshape(x.shape[2], -1) + 1, t(3, 2, 5)),
    "sorts.at_a_length_of_its_own": (lambda x, y: (x.argsort(), y.argsort()), t(4), t(4)),
    "weights.weight_norm": (lambda v, g: torch._weight_norm(v, g, 1), t(3, 4), t(1, 4)),
    "windows.adaptive_max_pool?": (lambda x: functional.adaptive_max_pool2d(x, 3), heads()),
    "writes.put_from_the_start": (lambda x, at: x.index_put((-at,), x[0]), t(5), ints(2)),
    "writes.select_from_the_start": (lambda x: x.select_scatter(x[0], 0, -1), t(3, 2)),
    "writes.update_a_copy": (lambda x, z: (y := x * 2).sum() + y[1:3].copy_(z)[0] + y, t(4), t(2)),
    "writes.shift_out_of_place": (lambda x: x[:-1].copy_(x[1:].clone()).sum(), t(5, 2)),
}


def rule_named(name):
    return operator.attrgetter(name.rstrip("?"))(registry)


def exported(name):
    function, *args = CALLS[name]
    model = module(lambda self, *tensors: function(*tensors))
    first = dict.fromkeys({0, args[0].dim() - 1}, torch.export.Dim.DYNAMIC)
    shapes = ((first, *[None] * len(args[1:])),) if name.endswith("?") else None
    return export(model, copies(args), dynamic_shapes=shapes, strict=False)


def copies(tensors):
    return tuple(each.clone() for each in tensors)


def test_each_rule_is_named_here():
    named = {inspect.unwrap(rule_named(name).rewrite) for name in {*CALLS, *TESTED_APART}}
    assert named == {inspect.unwrap(each.rewrite) for each in registry.RULES}


@pytest.mark.parametrize("name", CALLS)
def test_the_rule_rewrites_its_call(name, monkeypatch):
    rule = rule_named(name)
    if not shim._patches.is_in_force(rule.patch):
        pytest.skip(f"{rule.patch} is for IREE {shim._patches.TABLE.patches[rule.patch].iree}")
    if rule is registry.indexing.split_with_sizes and shim._patches.is_in_force("split-tensors"):
        pytest.skip("up to IREE 3.8 the same function comes first, from turbine's table")
    rewrote = set()

    def watched(each):
        def rewrite(emit, node):
            replacement = each.rewrite(emit, node)
            if replacement is not None:
                rewrote.add(inspect.unwrap(each.rewrite))
            return replacement

        return each._replace(rewrite=rewrite)

    monkeypatch.setattr(registry, "RULES", tuple(map(watched, registry.RULES)))
    aot.export(exported(name))
    assert rule.rewrite in rewrote


@pytest.fixture(scope="module")
def all_calls():
    """One module has all of them, since starting the compiler takes longer than each."""
    programs = {f"call{at}": exported(name) for at, name in enumerate(CALLS)}
    compiled = shim.compile_iree(programs, target="generic", check=False)
    return {name: getattr(compiled, entry) for name, entry in zip(CALLS, programs, strict=True)}


@slow
@pytest.mark.parametrize("name", CALLS)
def test_its_call_compiles_to_what_eager_computes(name, all_calls):
    function, *args = CALLS[name]
    assert_same(all_calls[name](*copies(args)), function(*copies(args)), rtol=1e-4, atol=1e-4)
