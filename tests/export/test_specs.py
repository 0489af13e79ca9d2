import pytest
import torch
from torch.export import export

import shim

from ..support import (
    BOTH_MODES,
    RELEASE,
    Batch,
    Replicated,
    Split,
    assert_runs,
    dim,
    dynamic_axes,
    first_two,
    module,
    only_on,
    sharded,
    t,
    two,
)

pytestmark = pytest.mark.each_release


@pytest.mark.mends("default-spec", fails="Node type mismatch|mismatch between")
def test_sharded_input_without_a_spec():
    for strict in BOTH_MODES:
        for nothing in (None, {}):
            image = Split([t(4, 3), t(4, 5)])
            program = export(sharded(), (image,), dynamic_shapes=nothing, strict=strict)
            assert dynamic_axes(program) == [set(), set()]


@pytest.mark.behaviour
def test_list_for_a_tuple_in_the_spec():
    model = module(lambda self, a, b: (a.shards[0] * 2, a.shards[1] + b.shards[0] + b.shards[1]))

    def inputs(n):
        return Split([t(n, 3), t(n, 5)]), Replicated([t(n, 5), t(n, 5)])

    for strict in BOTH_MODES:
        each = [{0: dim()}] * 2
        program = export(model, inputs(4), dynamic_shapes=(each, tuple(each)), strict=strict)
        assert_runs(program, model, *inputs(7))


@pytest.mark.mends("spec-structure", fails=r"assert \[set\(\), set\(\)\]")
def test_negative_axis():
    for strict in BOTH_MODES:
        shapes = ({-1: dim()}, None)
        program = export(two(), (t(4, 3), t(5)), dynamic_shapes=shapes, strict=strict)
        assert dynamic_axes(program) == [{1}, set()]


@pytest.mark.mends("spec-structure", fails="mismatch|to be a Sequence")
def test_one_spec_for_all_shards():
    program = export(sharded(), [Split([t(4, 3), t(4, 5)])], dynamic_shapes={"image": {0: dim()}})
    assert dynamic_axes(program) == [{0}, {0}]


@pytest.mark.behaviour
def test_an_axis_out_of_range_is_refused_before_tracing(strict):
    model = module(lambda self, x: pytest.fail("traced"))
    with pytest.raises(shim.StructureError, match="x: no axis 2"):
        export(model, (t(4, 3),), dynamic_shapes=({2: dim()},), strict=strict)


@pytest.mark.behaviour
def test_dataclass_by_field(strict):
    model = module(lambda self, item: (item.ids * 2, item.mask + 1))
    shapes = {"item": {"mask": {0: dim()}, "labels": None}}
    program = export(model, (Batch(t(4, 3), t(4, 5)),), dynamic_shapes=shapes, strict=strict)
    assert_runs(program, model, Batch(t(4, 3), t(9, 5)))


def entry_points():
    found = {name: getattr(torch.export, name, None) for name in ENTRY_POINTS}
    if RELEASE in [(2, 6), (2, 7)]:
        from torch.export._draft_export import draft_export

        found["draft_export"] = draft_export
    return {name: function for name, function in found.items() if function}


ENTRY_POINTS = ["export", "export_for_training", "export_for_inference", "draft_export"]


@pytest.mark.parametrize("name", entry_points())
def test_every_entry_point_is_reached(name):
    shapes = {"xs": [{-2: "batch"}, None]}
    result = entry_points()[name](first_two(), ((t(4, 3), t(4, 5)),), dynamic_shapes=shapes)
    assert dynamic_axes(result[0] if isinstance(result, tuple) else result) == [{0}, set()]


@only_on("2.4", because="ShapesCollection")
def test_shapes_collection_finds_a_tensor_that_is_passed_twice(strict):
    example, shapes = t(4, 3), torch.export.ShapesCollection()
    shapes[example] = {0: dim()}
    model = module(lambda self, x, y: x - y)
    program = export(model, (example, example), dynamic_shapes=shapes, strict=strict)
    assert_runs(program, model, t(6, 3), t(6, 3))


@only_on("2.8", because="AdditionalInputs")
def test_additional_inputs_go_to_torch():
    more = torch.export.AdditionalInputs()
    more.add((), {"y": t(6, 5), "x": t(4, 3)})
    program = export(two(), (), {"y": t(4, 5), "x": t(4, 3)}, dynamic_shapes=more)
    assert dynamic_axes(program) == [{0}, set()]


@only_on("2.8", because="dynamic ints")
def test_dynamic_int(strict):
    model = module(lambda self, x, n: x * n)
    shapes = {"n": torch.export.Dim.DYNAMIC}
    assert_runs(export(model, (t(4), 3), dynamic_shapes=shapes, strict=strict), model, t(4), 7)


@only_on("2.16", because="ShapesSpec and @dynamic_spec")
def test_shapes_spec_goes_to_torch():
    from torch.fx.experimental.dynamic_spec import ParamsSpec, ShapeVar, TensorSpec, dynamic_spec

    def spec():
        return ParamsSpec({"x": TensorSpec([ShapeVar("batch"), None])})

    decorated = module(dynamic_spec(spec())(lambda self, x, y: (x * 2, y + 1)))
    args = (t(4, 3), t(5))
    assert dynamic_axes(export(two(), args, dynamic_shapes=spec())) == [{0}, set()]
    assert dynamic_axes(export(decorated, args)) == [{0}, set()]


@only_on("2.7", because="modules as inputs")
def test_module_among_the_inputs():
    model, layer = module(lambda self, layer, x: layer(x)), torch.nn.Linear(3, 2)
    assert_runs(export(model, (layer, t(4, 3)), strict=False), model, layer, t(4, 3))


def test_repairs_are_logged_at_debug(caplog):
    with caplog.at_level("DEBUG", logger="shim"):
        export(first_two(), ((t(4), t(4)),), dynamic_shapes=([None, None],), strict=False)
    records = [record for record in caplog.records if record.name == "shim"]
    assert [(each.levelname, each.getMessage()) for each in records] == [
        ("DEBUG", "Model.forward: xs: list for tuple")
    ]


@only_on("2.8", because="AdditionalInputs")
def test_additional_inputs_get_the_repairs_of_any_call(strict):
    model = module(lambda _, feed: feed["xs"][0].sum() + feed["xs"][1] * feed["y"])
    other = {"y": t(5), "xs": (t(6), t(5))}
    more = torch.export.AdditionalInputs()
    more.add((), {"feed": other})
    example = {"xs": [t(1), t(5)], "y": t(5)}
    assert_runs(export(model, (example,), dynamic_shapes=more, strict=strict), model, other)
    more.add(({"xs": [t(4)], "y": t(5)},))
    with pytest.raises(shim.StructureError, match=r"feed\['xs'\]: .*examples\[2\] has 1"):
        export(model, (example,), dynamic_shapes=more, strict=strict)
