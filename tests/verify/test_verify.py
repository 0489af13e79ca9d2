import copy
import functools

import pytest
import torch
from torch.export import Dim, export
from torch.testing._internal.two_tensor import TwoTensor

import shim

from ..support import Split, assert_same, dim, module, only_on, reloaded, t, two


def test_shared_and_derived_dims_are_honoured(strict):
    half = Dim("half", min=3, max=10)
    model = module(lambda self, image, y: (image.shards[0] + image.shards[1], y * 2))
    args = (Split([t(8), t(8)]), t(5))
    program = export(model, args, dynamic_shapes=({0: 2 * half}, {0: half + 1}), strict=strict)
    for each in (program, reloaded(program)):
        tried = shim.verify(model, each, args)
        assert tried[0] == {"image[0].shape[0]": 8, "y.shape[0]": 5}
        assert {tuple(sizes.values()) for sizes in tried} == {
            (6, 4),
            (8, 5),
            (10, 6),
            (16, 9),
            (20, 11),
        }


def test_a_static_program_is_run_once():
    args = (t(3), t(4))
    assert shim.verify(two(), export(two(), args), args) == [{}]


def test_token_ids_stay_valid():
    model, ids = torch.nn.Embedding(5, 3), torch.tensor([[4, 0, 2], [1, 3, 4]])
    program = export(model, (ids,), dynamic_shapes=(("batch", "seq"),))
    tried = shim.verify(model, program, (), {"input": ids})
    assert {"input.shape[0]": 4, "input.shape[1]": 6} in tried


def shifted(offset):
    return module(lambda self, x: {"same": x * 2, "off": [x + (offset if x.shape[0] > 4 else 0)]})


@pytest.fixture(scope="module")
def unshifted():
    model = module(lambda self, x: {"same": x * 2, "off": [x + 0]})
    return export(model, (t(4),), dynamic_shapes=({0: dim()},))


def test_a_difference_names_the_sizes_the_output_and_the_error(unshifted):
    with pytest.raises(AssertionError) as raised:
        shim.verify(shifted(0.25), unshifted, (t(4),))
    assert str(raised.value).partition(", atol")[0].splitlines() == [
        "the program differs from the model at x.shape[0] = 5",
        "  output['off'][0]: the largest error is 0.25 (rtol=1e-05",
    ]


def test_tolerances(unshifted):
    assert len(shim.verify(shifted(0.25), unshifted, (t(4),), atol=0.3)) > 1
    with pytest.raises(AssertionError, match="largest error is nan"):
        shim.verify(shifted(float("nan")), unshifted, (t(4),), atol=1e9)


def test_outputs_of_another_shape_or_structure(unshifted):
    model = module(lambda self, x: {"same": x[:2] * 2, "more": x})
    with pytest.raises(AssertionError) as raised:
        shim.verify(model, unshifted, (t(4),))
    assert "output['same']: the program gives float32[4], the model float32[2]" in str(raised.value)
    assert "output['more']: only the model returns it" in str(raised.value)


def test_an_example_that_the_program_does_not_take(unshifted):
    with pytest.raises(AssertionError, match=r"the program fails at x.shape\[0\] = 100"):
        shim.verify(shifted(0), unshifted, (t(100),))


def test_sizes_that_a_condition_excludes_are_passed_over():
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 == 0 else x * 3)
    tried = shim.verify(model, export(model, (t(6),), dynamic_shapes=({0: "n"},)), (t(6),))
    assert [sizes["x.shape[0]"] for sizes in tried] == [6, 12, 2]
    assert [sizes["x.shape[0]"] for sizes, _ in tried.refused] == [7, 5, 1]


def test_says_whether_a_size_of_one_matters():
    def verified(forward):
        model = module(forward)
        return shim.verify(model, export(model, (t(6),), dynamic_shapes=({0: "n"},)), (t(6),))

    shortcut = verified(lambda self, x: x * 1 if x.shape[0] == 1 else x.cumsum(0))
    assert {"x.shape[0]": 1} in shortcut
    model = module(lambda self, x: x + 1 if x.shape[0] == 1 else x.cumsum(0))
    assert [sizes for sizes, _ in verified(type(model).forward).refused] == [{"x.shape[0]": 1}]
    program = shim.vouch(export(model, (t(6),), dynamic_shapes=({0: "n"},)), {"n": 1})
    with pytest.raises(AssertionError, match=r"differs from the model at x.shape\[0\] = 1"):
        shim.verify(model, program, (t(6),))


def test_a_bound_that_is_too_large_is_reported():
    args = (t(3), t(4))
    program = export(two(), args, dynamic_shapes=({0: dim(max=10**9)}, None))
    assert shim.verify(two(), program, args).skipped == [
        ({"x.shape[0]": 10**9}, "too large to try")
    ]


def test_any_callable_stands_for_the_model():
    model, args = two(), (t(3), t(4))
    prefill = functools.partial(lambda model, x, y: model(x, y), model)
    shapes = shim.infer_shapes(prefill, [(args, {}), ((t(5), t(4)), {})])
    assert shim.explain(prefill, args, None, shapes).rows[0].shape == ("x_0",)
    assert len(shim.verify(prefill, export(model, args, dynamic_shapes=shapes), args)) > 3


def test_a_weight_of_a_tensor_subclass():
    model, args = two(), (t(3), t(4))
    program = export(model, args)
    model.register_buffer("quantised", TwoTensor(t(2), t(2)))
    assert shim.verify(model, program, args) == [{}]


def test_a_size_that_is_the_sum_of_two():
    model, args = module(lambda self, a, b, mask: torch.cat([a, b]) * mask), (t(3), t(4), t(7))
    tried = shim.verify(model, export(model, args, dynamic_shapes={0: Dim.AUTO}), args)
    assert len(tried) > 1
    assert all(
        sizes["a.shape[0]"] + sizes["b.shape[0]"] == sizes["mask.shape[0]"] for sizes in tried
    )
    assert {(4, 4, 8), (3, 5, 8)} <= {tuple(sizes.values()) for sizes in tried}


@only_on("2.8", because="dynamic ints")
def test_a_dynamic_int():
    model, args = module(lambda self, x, n: x * n), (t(3), 4)
    assert {"n": 8} in shim.verify(model, export(model, args, dynamic_shapes={"n": Dim.AUTO}), args)


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return x.mul_(2) + self.calls


def test_neither_the_model_nor_the_example_is_changed():
    model, x = Stateful(), t(4)
    program = export(model, (x,), dynamic_shapes=({0: dim()},))
    before = copy.deepcopy([model.calls, x, torch.get_rng_state()])
    assert len(shim.verify(model, program, (x,))) > 1
    assert_same([model.calls, x, torch.get_rng_state()], before)


def verify_one_against(model, other, *args, **options):
    return shim.verify(module(model), export(module(other), args), args, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_tolerance_follows_the_result(dtype):
    x = t(2, 4000).to(dtype)
    sides = lambda self, x: x.softmax(-1) / 1000, lambda self, x: x * 0
    with pytest.raises(AssertionError, match="largest error"):
        verify_one_against(*sides, x)
    assert verify_one_against(*sides, x, atol=1e-3) == [{}]


def test_the_values_of_a_mask_hide_no_error():
    def masked(factor):
        return lambda self, x: (x * factor).masked_fill(x < 1, torch.finfo().min)

    with pytest.raises(AssertionError, match="largest error"):
        verify_one_against(masked(1), masked(1.01), t(99))


def test_low_precision_is_judged_by_an_exact_run():
    def layers(x, weights):
        for weight in weights:
            x = torch.nn.functional.layer_norm(x @ weight, (64,)).square() - 1
        return x

    def exact(factor):
        return lambda self, x, weights: (layers(x.float(), weights.float()) * factor).bfloat16()

    args = t(4, 64).bfloat16(), t(3, 64, 64).bfloat16()
    assert verify_one_against(lambda self, x, w: layers(x, w), exact(1), *args) == [{}]
    with pytest.raises(AssertionError, match="largest error"):
        verify_one_against(lambda self, x, w: layers(x, w), exact(0.5), *args)


def test_state_is_compared():
    def counter(step):
        return module(lambda self, x: x + self.calls.add_(step) * 0, calls=torch.zeros(1))

    with pytest.raises(AssertionError, match="calls after the call"):
        shim.verify(counter(1), export(counter(2), (t(3),)), (t(3),))


def test_several_examples():
    program, examples = export(torch.nn.ReLU(), (t(3),)), [((x,), {}) for x in torch.eye(3) - 0.5]
    assert shim.verify(torch.nn.Identity(), program, (torch.ones(3),)) == [{}]
    with pytest.raises(AssertionError, match="in example 1"):
        shim.verify(torch.nn.Identity(), program, (torch.ones(3),), examples=examples)


COUNTER = module(lambda self, x: self.total.add_(x) * 1, total=torch.zeros(2))


def counted(x):
    return COUNTER(x)


@pytest.mark.parametrize(
    "function", [lambda x: COUNTER(x), lambda x: counted(x), lambda x, model=COUNTER: model(x)]
)
def test_a_function_that_names_a_model_leaves_its_state(function):
    shim.verify(function, export(COUNTER, (t(2),)), (t(2),))
    assert COUNTER.total.tolist() == [0, 0]


def test_a_kernel_that_misreads_doubles_excuses_no_error():
    library = torch.library.Library("only_floats", "DEF")
    library.define("copy(Tensor x) -> Tensor")
    library.impl("copy", lambda x: x.clone() if x.dtype == torch.float32 else -x, "CPU")
    model = module(lambda self, x: torch.ops.only_floats.copy(x))
    program = export(module(lambda self, x: x * 2), (x := t(5),))
    with pytest.raises(AssertionError, match="the largest error"):
        shim.verify(model, program, (x,))


def test_a_model_that_is_another_in_float64_excuses_no_error():
    def model(x):
        return -x if x.dtype == torch.float64 else x + 0

    program = export(module(lambda self, x: x * 2), (x := t(5),))
    with pytest.raises(AssertionError, match="the largest error"):
        shim.verify(model, program, (x,))
