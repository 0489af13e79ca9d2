"""A size of 0 or 1 is taken only where the program has been shown to equal its model."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export, unflatten

import shim

from ..support import BOTH_MODES, ROUTES, assert_same, module, only_on, reloaded, t

ROWS = ({0: "rows"},)
HERE = "test_small_sizes.py"


def centred(self, x):
    return x if x.shape[0] == 1 else x - x.mean(0)


def shortcut(self, x):
    return x * 1 if x.shape[0] == 1 else x.cumsum(0)


def runs(program):
    return [make(program) for make in ROUTES.values()]


@pytest.mark.mends("small-sizes", fails="refuses these sizes")
def test_a_shortcut_for_one_is_taken_by_every_route(recwarn):
    for strict in BOTH_MODES:
        for run in runs(export(module(shortcut), (t(6),), dynamic_shapes=ROWS, strict=strict)):
            assert_same(run(x := t(1)), x)
    assert not [each for each in recwarn if each.category is shim.SizeWarning]


def test_a_shortcut_is_tried_beside_a_constant_argument(strict):
    model = module(lambda self, factor, x: shortcut(self, x) * factor)
    program = export(model, (2, t(6)), dynamic_shapes={"x": {0: "rows"}}, strict=strict)
    assert_same(program.module()(2, x := t(1)), x * 2)


@pytest.mark.behaviour
def test_another_result_at_one_is_refused_with_its_line(strict):
    program = export(module(centred), (torch.zeros(4, 3),), dynamic_shapes=ROWS, strict=strict)
    for run in runs(program):
        with pytest.raises(shim.StructureError, match=f"(?s)'rows'.* is 1.*{HERE}.*something else"):
            run(t(1, 3))


@pytest.mark.mends("empty-sizes", fails="DID NOT RAISE")
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x.mean(0) if x.shape[0] > 0 else torch.zeros(3),
        lambda self, x: x.sum(0) / max(x.shape[0], 1),
    ],
    ids=["branch", "max"],
)
def test_another_result_at_zero_is_refused(forward):
    model = module(forward)
    for strict in BOTH_MODES:
        run = export(model, (t(4, 3),), dynamic_shapes=ROWS, strict=strict).module()
        assert_same(run(x := t(1, 3)), model(x))
        try:
            if torch.equal(run(t(0, 3)), torch.zeros(3)):  # some releases keep `max` in the graph
                continue
        except shim.StructureError:
            continue
        pytest.fail("DID NOT RAISE")


def test_each_combination_of_small_sizes_is_tried_apart(strict):
    def forward(self, x, y):
        return x + y.sum() + (9 if x.shape[0] == 1 and y.shape[0] == 1 else 0)

    model, shapes = module(forward), ({0: "m"}, {0: "n"})
    run = export(model, (t(4), t(5)), dynamic_shapes=shapes, strict=strict).module()
    assert_same(run(x := t(1), y := t(3)), model(x, y))
    with pytest.raises(shim.StructureError, match="something else"):
        run(t(1), t(1))


@pytest.mark.parametrize("other", [lambda n: n > 20, lambda n: n % 2], ids=["far", "odd"])
def test_a_small_size_is_tried_beside_several_of_the_other_dim(other):
    model = module(lambda self, x: x * (2 if x.shape[0] == 1 and other(x.shape[1]) else 1))
    run = export(model, (t(4, 4),), dynamic_shapes={0: "m", 1: "n"}, strict=False).module()
    with pytest.raises(shim.StructureError, match="something else"):
        run(t(1, 31))


def test_an_empty_past_is_taken_where_it_is_part_of_a_sum(strict):
    def forward(self, x, past, mask):
        return (torch.cat([past, x]) if past.shape[0] > 0 else x) * mask

    model, shapes = module(forward), ({0: "seq"}, {0: "past"}, {0: "total"})
    run = export(model, (t(3), t(5), t(8)), dynamic_shapes=shapes, strict=strict).module()
    for seq, past in (4, 0), (1, 0), (1, 6):
        args = t(seq), t(past), t(seq + past)
        assert_same(run(*args), model(*args))


def test_squeeze_is_taken_at_one_only_where_it_is_right(strict):
    right, wrong = module(lambda self, x: x.squeeze()), module(lambda self, x: x.squeeze().sum(0))
    run = export(right, (t(1, 3),), dynamic_shapes=ROWS, strict=strict).module()
    if "squeeze.default" in str(run.graph):  # the others record the axes of the example
        assert_same(run(x := t(1, 3)), x[0])
    for run in runs(export(wrong, (t(4, 3),), dynamic_shapes=ROWS, strict=strict)):
        try:
            assert_same(run(x := t(1, 3)), wrong(x))
        except shim.StructureError as refusal:
            assert "rows" in str(refusal)  # noqa: PT017


def test_state_that_is_zero_at_export_hides_no_difference():
    def forward(self, x):
        result = x if x.shape[0] == 1 else x + self.total
        self.total.add_(x.sum())
        return result * 1

    model = module(forward, total=torch.zeros(()))
    run = export(model, (t(4),), dynamic_shapes=ROWS, strict=False).module()
    with pytest.raises(shim.StructureError, match="something else"):
        run(t(1))


def test_a_write_that_the_shortcut_skips_is_a_difference():
    def forward(self, x):
        if x.shape[0] > 1:
            self.calls.add_(1)
        return x * 2

    run = export(module(forward, calls=torch.zeros(())), (t(4),), dynamic_shapes=ROWS).module()
    with pytest.raises(shim.StructureError, match="something else"):
        run(t(1))


@pytest.mark.parametrize("size", [0, 1])
def test_a_program_that_is_wrong_on_its_example_is_not_handed_over(size, strict):
    model = module(lambda self, x: x.sum() + (1 if x.shape[0] > size else 2))
    with pytest.raises(shim.StructureError, match=f"(?s)'rows'.* is {size}.*{HERE}"):
        export(model, (t(size),), dynamic_shapes=ROWS, strict=strict)


def test_the_trials_leave_the_model_and_the_generators_as_they_were():
    def forward(self, x):
        if x.shape[0] == 1:
            self.history.append(random.random())
            self.scale.data = self.scale + 1
            self.norm(t(3, 2))
        self.calls.add_(1)
        return x * self.scale

    model = module(forward, calls=torch.zeros(()))
    model.history, model.norm, model.scale = [], nn.BatchNorm1d(2), nn.Parameter(torch.ones(()))
    example = (t(4),)
    before = copy.deepcopy(dict(model.state_dict())), torch.get_rng_state(), random.getstate()
    export(model, example, dynamic_shapes=ROWS, strict=False)
    assert_same((dict(model.state_dict()), torch.get_rng_state(), random.getstate()), before)
    assert model.history == []


def test_a_model_that_asks_nothing_is_not_run(strict):
    layers = nn.Conv1d(2, 8, 3, padding=1), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model, real = nn.Sequential(*layers, nn.Flatten()).eval(), []
    model[0]._conv_forward = lambda x, *rest: note(x) or nn.functional.conv1d(x, *rest, padding=1)

    def note(x):
        if not torch.compiler.is_dynamo_compiling() and type(x) is torch.Tensor:
            real.append(x)

    export(model, (t(1, 2, 6),), dynamic_shapes=ROWS, strict=strict)
    assert real == []


def untried():
    with torch.device("meta"):
        return export(module(shortcut), (t(6),), dynamic_shapes=ROWS, strict=False)


def test_what_cannot_be_tried_is_refused_with_advice():
    with pytest.raises(shim.StructureError, match=r"shim.vouch\(program, {'rows': 1}\)"):
        untried().module()(t(1))


def test_an_example_of_one_without_values_gives_a_program_to_vouch_for():
    with FakeTensorMode():
        program = export(module(shortcut), (t(1),), dynamic_shapes=ROWS, strict=False)
    with pytest.raises(shim.StructureError, match="vouch"):
        program.module()(t(1))
    assert_same(shim.vouch(program, {"rows": 1}).module()(x := t(1)), x)


def test_vouching_holds_for_one_program_and_one_size_and_is_kept(tmp_path):
    model = module(lambda self, x: x.sum() + (0 if x.shape[0] > 1 else 1))
    program = export(model, (t(4),), dynamic_shapes=({0: Dim("rows", max=9)},))
    vouched = shim.vouch(program, {"rows": 1})
    for run in vouched.module(), reloaded(vouched).module(), vouched.run_decompositions().module():
        assert_same(run(x := t(1)), x.sum())
        for size in 0, 10:
            with pytest.raises(shim.StructureError):
                run(t(size))
    with pytest.raises(shim.StructureError):
        program.module()(t(1))
    torch.export.save(vouched, tmp_path / "m.pt2")
    assert "vouched for at rows == 1" in str(shim.explain(tmp_path / "m.pt2"))
    with pytest.raises(shim.StructureError, match="no dim 'row'; did you mean 'rows'"):
        shim.vouch(program, {"row": 1})


def parity():
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 else x * 3)
    outer = module(lambda self, x: self.inner(x + 1))
    outer.inner = model
    return outer, export(outer, (t(6),), dynamic_shapes=ROWS, strict=False)


def test_a_submodule_of_an_unflattened_program_checks_its_sizes():
    model, program = parity()
    run = unflatten(program)
    assert_same(run.inner(x := t(8)), model.inner(x))
    with pytest.raises(shim.StructureError, match="is 7"):
        run.inner(t(7))


@only_on("2.9", because="modules with the check in their graph")
def test_a_pickled_module_checks_its_sizes():
    model, program = parity()
    run = pickle.loads(pickle.dumps(torch.fx.Transformer(program.module()).transform()))
    assert_same(run(x := t(8)), model(x))
    with pytest.raises(shim.StructureError, match="is 7"):
        run(t(7))


@pytest.mark.mends("rounded-sizes", fails="not close|shape")
@only_on("2.4", because="tracers that take `round` of a size")
def test_a_size_is_rounded_as_in_python():
    model = module(lambda self, x: x.sum() + round(x.shape[0] + 9, -1))
    run = export(model, (t(10),), dynamic_shapes=ROWS, strict=False).module()
    for size in 6, 13, 16, 17, 26:
        assert_same(run(x := t(size)), model(x))


@pytest.mark.mends("negative-remainders", fails="not close|False != True|refuses")
def test_a_branch_on_the_remainder_of_a_negative_size(left_out):
    step = 7 if left_out else 4  # torch remembers what it has concluded of an expression
    model = module(lambda self, x: x + 1 if -x.shape[0] % step > 0 else x - 1)
    run = export(model, (t(10),), dynamic_shapes=ROWS, strict=False).module()
    assert_same(run(x := t(13)), model(x))


@pytest.mark.mends("single-hits", fails="not close")
def test_a_single_hit_is_refused_where_the_rank_was_traced_for_several():
    def forward(self, x):
        hits = x[(x > 0).nonzero().squeeze()]
        return hits.sum() + hits.dim()

    model = module(forward)
    program = export(model, (torch.ones(4),), strict=False)
    for run in program.module(), program.run_decompositions().module():
        assert_same(run(x := torch.tensor([1.0, 0, 2, 0])), model(x))
        try:
            assert_same(run(x := torch.eye(4)[0]), model(x))
        except RuntimeError as refusal:
            assert "squeeze(1)" in str(refusal) or "assertion" in str(refusal)  # noqa: PT017


def test_attention_is_tried_at_zero_and_one(strict):
    attend = nn.functional.scaled_dot_product_attention
    model = module(lambda self, x: attend(x, x, x, is_causal=True) if x.shape[2] > 1 else x * 1)
    run = export(model, (t(2, 2, 5, 8),), dynamic_shapes={2: "seq"}, strict=strict).module()
    assert_same(run(x := t(2, 2, 1, 8)), x)
