"""The shim does no harm, on random calls. Seeded, so that every run tries the same ones."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.export import export

import shim

from .strategies import Leaf, cases, identities, torch_spelling
from .support import Pair, Replicated, assert_runs, dim, dynamic_axes, fingerprint, t


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@seeded(100)
@given(cases(), st.data())
def test_every_spelling_normalises_to_the_same_axes(case, data):
    call, spec = case.call(), case.any_spec(data.draw)
    before = identities((call, spec))
    once = shim.normalize(case.model, *call, spec)
    assert identities((call, spec)) == before
    assert shim.normalize(case.model, *call, once) == once
    for each in (spec, once):
        rows = shim.explain(case.model, *call, each).rows
        found = [{axis for axis, size in enumerate(row.shape) if type(size) is str} for row in rows]
        assert found == [leaf.dynamic for leaf in case.graph_inputs()]


@seeded(15)
@given(cases(), st.booleans(), st.data())
def test_every_spelling_exports_what_eager_computes(case, strict, data):
    torch._dynamo.reset()
    call, spec = case.call(), case.any_spec(data.draw)
    before = identities((call, spec))
    program = export(case.model, *call, dynamic_shapes=spec, strict=strict)
    assert identities((call, spec)) == before
    assert dynamic_axes(program) == [leaf.dynamic for leaf in case.graph_inputs()]
    args, kwargs = case.call(grow=2)
    assert_runs(program, case.model, *args, **kwargs)


def broken(draw, tree, path):
    """Torch's spelling with one fault in it, and the path of that fault."""
    if isinstance(tree, Leaf):
        rank = len(tree.shape)
        return draw(st.sampled_from([{rank: dim()}, [None] * (rank + 1), dim(), {"0": None}])), path
    specs = [torch_spelling(child) for child in tree.children]
    index = draw(st.integers(-1, len(specs) - 1))
    if index >= 0:
        specs[index], path = broken(draw, tree.children[index], tree.path(path, index))
    if not tree.keys:
        return specs + [None] * (index < 0), path
    return dict(zip(tree.keys, specs, strict=True)) | ({"nope": None} if index < 0 else {}), path


@seeded(100)
@given(cases(), st.sampled_from("abc"), st.data())
def test_a_spec_broken_in_one_place_is_refused_with_that_path(case, name, data):
    specs = {key: torch_spelling(tree) for key, tree in case.trees.items()}
    specs[name], path = broken(data.draw, case.trees[name], case.path(name))
    with pytest.raises(shim.StructureError) as raised:
        shim.normalize(case.model, *case.call(), case.nested(specs))
    problems = str(raised.value).splitlines()[1:-2]
    assert [fault.partition(": ")[0].strip() for fault in problems] == [path]


def assert_untouched(model, *call, **options):
    def exported():
        torch._dynamo.reset()
        return fingerprint(export(model, *call, **options))

    ours = exported()
    with shim.disabled():
        assert exported() == ours


@seeded(10)
@given(cases([list, tuple, dict, Pair, Replicated], stock=True), st.booleans())
def test_a_random_valid_call_is_untouched(case, strict):
    assert_untouched(case.model, *case.call(), dynamic_shapes=case.torch_spec(), strict=strict)


def real_modules():
    nn, batch = torch.nn, dim()
    conv = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    return {
        "conv": (conv, (t(2, 3, 6, 6),), {}, ({0: batch},)),
        "attention": (attention, (t(3, 5, 8), t(3, 6, 8)), {"value": t(3, 6, 8)}, None),
        "bilinear": (nn.Bilinear(3, 4, 2), (t(5, 3), t(5, 4)), {}, None),
        "embedding": (nn.Embedding(9, 4), (torch.ones(3, 4).long(),), {}, {"input": (batch, None)}),
    }


@pytest.mark.parametrize("name", real_modules())
def test_a_real_module_is_untouched(name, strict):
    model, args, kwargs, shapes = real_modules()[name]
    assert_untouched(model.eval(), args, kwargs, dynamic_shapes=shapes, strict=strict)
