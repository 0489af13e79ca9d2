import pytest
import torch
from torch.export import export

import shim

from ..support import Split, assert_runs, module, t, two


def forward(self, ids, cache, scale=1):
    return torch.cat([cache.shards[0], ids], dim=1) * scale, cache.shards[1] + 1


def example(batch, seq, past):
    return (t(batch, seq), Split([t(batch, past), t(batch, past, 3)])), {"scale": 2}


def test_axes_that_vary_together_share_a_dim(strict):
    model = module(forward)
    examples = [example(2, 2, 5), example(3, 3, 6), example(3, 4, 9)]
    shapes = shim.infer_shapes(model, examples)
    shard = {0: "ids_0", 1: "cache_1"}
    assert shapes == {"ids": {0: "ids_0", 1: "ids_1"}, "cache": (shard, shard), "scale": None}
    args, kwargs = example(7, 5, 11)
    assert_runs(
        export(model, *examples[0], dynamic_shapes=shapes, strict=strict), model, *args, **kwargs
    )


def test_examples_may_be_spelled_differently():
    first = ([t(2)], {"a": t(3), "b": t(4)}), None
    second = (), {"y": {"b": t(5), "a": t(3)}, "x": (t(2),)}
    assert shim.infer_shapes(two(), [first, second]) == {
        "x": [None],
        "y": {"a": None, "b": {0: "y_0"}},
    }


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (([t(2), t(2)], 1), "x: examples[0] has 1 element, examples[1] has 2"),
        (
            ([t(2, 2)], 1),
            "x[0]: examples[0] has a float32 tensor with 1 axis, examples[1] has a float32 "
            "tensor with 2 axes",
        ),
        (([t(2).double()], 1), "examples[1] has a float64 tensor"),
        (([t(2)], 2), "y: examples[0] has 1, examples[1] has 2"),
        (([t(2)], None), "y: examples[0] has 1, examples[1] has None"),
        (([[t(2)]], 1), "x[0]: examples[0] has 1 value, examples[1] has a list"),
    ],
)
def test_examples_that_differ_in_more_than_sizes(second, message):
    with pytest.raises(shim.StructureError) as raised:
        shim.infer_shapes(two(), [(([t(2)], 1), {}), (second, {})])
    assert message in str(raised.value)


def test_too_few_or_malformed_examples():
    pair = ((t(2), t(2)), {})
    with pytest.raises(shim.StructureError, match="two or more examples, not 1"):
        shim.infer_shapes(two(), [pair])
    with pytest.raises(shim.StructureError, match=r"examples\[1\] must be a pair"):
        shim.infer_shapes(two(), [pair, (t(2), t(2))])
