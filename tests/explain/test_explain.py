import collections

import pytest
import torch
from torch.export import Dim, export

import shim

from ..support import RELEASE, Batch, Pair, Replicated, Split, dim, dynamic_axes, module, t, two


def decoder():
    return module(lambda self, ids, cache: pytest.fail("traced"))


def pasted(report):
    namespace = {}
    exec(report.source, namespace)
    return namespace["dynamic_shapes"]


def test_the_report():
    args = (torch.ones(2, 5).long(), [(t(2, 7), t(2, 7)) for _ in range(64)])
    report = shim.explain(
        decoder(), args, None, {"ids": {-1: dim("seq")}, "cache": {1: dim("past")}}
    )
    assert str(report).splitlines() == [
        "Model.forward: 129 of 129 inputs are dynamic",
        "",
        "index   path                       dtype    shape      repaired",
        "0       ids                        int64    [2, seq]   negative axis",
        "1..128  cache[0..63][0..1] (x128)  float32  [2, past]  one spec for a container",
        "",
        "from torch.export import Dim",
        "",
        'seq = Dim("seq", min=2, max=64)',
        'past = Dim("past", min=2, max=64)',
        "",
        "dynamic_shapes = {",
        '    "ids": {1: seq},',
        '    "cache": [({1: past}, {1: past})] * 64,',
        "}",
    ]
    assert len(report.rows) == 129
    last = report.rows[-1]
    assert (last.index, last.path, last.dtype, last.shape) == (
        128,
        "cache[63][1]",
        torch.float32,
        (2, "past"),
    )


def test_layers_by_name_fold_and_an_odd_one_stands_alone():
    cache = {f"layer{n}": Pair(t(2, 7), t(2, 9 if n == 40 else 8)) for n in range(64)}
    text = str(shim.explain(decoder(), (t(2), cache), None, {"cache": {0: "batch"}}))
    assert "1,3..127" in text
    assert "cache['layer0..63'].key (x64)" in text
    assert "cache['layer40'].value " in text
    assert len(text.splitlines()) < 24
    assert max(map(len, text.splitlines())) < 120


def test_rows_follow_the_graph_and_say_what_is_static():
    report = shim.explain(two(), (), {"y": t(3), "x": [None, t(4)]})
    assert [(row.index, row.path) for row in report.rows] == [(0, "y"), (1, "x[1]")]
    assert "0 of 2 inputs are dynamic" in str(report)


def test_the_source_runs_on_stock_torch(strict):
    def forward(self, image, time, pair, *rest):
        return sum(image.shards), sum(time.shards), pair.key - 1, rest[0]["a"] * 3, rest[1] + 1

    half = dim("half", max=30)
    args = (
        Split([t(4), t(4)]),
        Replicated([t(9), t(9)]),
        Pair(t(5), t(2)),
        collections.OrderedDict(a=t(3)),
        t(4),
    )
    shapes = ({0: half}, {0: 2 * half + 1}, {"key": {0: "class"}}, None, {0: "half"})
    model = module(forward)
    report = shim.explain(model, args, None, shapes)
    with shim.disabled():
        program = export(model, args, dynamic_shapes=pasted(report), strict=strict)
    assert dynamic_axes(program) == [{0}] * 5 + [set(), set(), {0}]


@pytest.mark.parametrize(
    "argument",
    [
        collections.deque([t(4)] * 4),
        [t(4), 1, t(4), t(4), t(4), None],
        {f"%{n}": t(4) for n in range(5)},
        dict.fromkeys(range(4), t(4)),
        dict.fromkeys(['"a"', "b", (1, 2)], t(4)),
        Batch(t(4), ()),
    ],
)
def test_the_source_is_the_normalised_spec(argument):
    model, shapes = module(lambda self, x: x), {"x": {0: dim()}}
    ours = shim.normalize(model, (argument,), None, shapes)
    theirs = pasted(shim.explain(model, (argument,), None, shapes))
    assert torch.utils._pytree.tree_structure(theirs) == torch.utils._pytree.tree_structure(ours)


def test_the_source_says_when_stock_torch_has_no_spelling():
    source = shim.explain(two(), (t(3), t(3)), None, ({0: Dim.DYNAMIC}, None)).source
    assert ("needs `import shim`" in source) == (RELEASE < (2, 6))


def test_an_example_of_one_is_dynamic_unless_the_dim_is_auto():
    rows = shim.explain(two(), (t(1), t(1)), None, ({0: "batch"}, {0: Dim.AUTO})).rows
    assert [row.shape for row in rows] == [("batch",), (1,)]
