import re

import pytest
import torch
from iree.turbine import aot

import shim

from ..support import Replicated, Split, dim, module, sharded, t


def arguments(output):
    """The shape and the device of each argument of the MLIR function."""
    output.verify()
    signature = re.search(r"func\.func @\w+\((.*?)\) ->", str(output.mlir_module)).group(1)
    found = re.findall(r"vtensor<\[(.*?)\],\w+>(?: \{[^}]*__device_(\d+))?", signature)
    return [(shape, int(device) if device else None) for shape, device in found]


def devices(output):
    return [device for _, device in arguments(output)]


def model():
    return module(lambda self, image, ids: (image.shards[0] * 2, image.shards[1] + 1, ids["a"] - 1))


def example():
    return Split([t(4, 3), t(4, 5)]), {"a": t(4, 7)}


@pytest.mark.mends("default-spec", fails="Node type mismatch|mismatch between")
def test_turbine_exports_a_sharded_input():
    output = aot.export(sharded(), args=(Split([t(4, 3), t(4, 5)]),))
    assert arguments(output) == [("4,3", None), ("4,5", None)]


@pytest.mark.mends("named-devices", fails=r"assert \[None, None, None\]")
def test_arg_device_by_name():
    placed = {"image": [0, 1], "ids": 1}
    assert devices(aot.export(model(), args=example(), arg_device=placed)) == [0, 1, 1]


@pytest.mark.filterwarnings("ignore:When strict_export")
def test_dynamic_shards(strict):
    shapes = {"image": {0: "batch"}, "ids": {"a": {-1: dim("seq")}}}
    output = aot.export(model(), args=example(), dynamic_shapes=shapes, strict_export=strict)
    assert [shape for shape, _ in arguments(output)] == ["?,3", "?,5", "4,?"]


def test_programs_builder(strict):
    builder = aot.FxProgramsBuilder(sharded())

    @builder.export_program(
        args=(Replicated([t(4, 3), t(4, 5)]),),
        dynamic_shapes={"image": ({0: "batch"}, None)},
        arg_device={"image": (aot.DeviceAffinity("1"), 0)},
        strict=strict,
    )
    def prefill(model, image):
        return model(image)

    assert arguments(aot.export(builder)) == [("?,3", 1), ("4,5", 0)]


@pytest.fixture(scope="module")
def program():
    image, ids = example()
    return torch.export.export(model(), (), {"ids": ids, "image": image})


@pytest.mark.parametrize(
    ("placed", "expected"),
    [
        ({"image": [0, 1]}, [None, 0, 1]),
        ({"ids": {"a": 1}, "image": [None, 0]}, [1, None, 0]),
        ({1: aot.DeviceAffinity("1")}, [None, 1, None]),
        ({0: 1, "image": 0}, [1, 0, 0]),
        ({0: aot.DeviceAffinity(1), "ids": "1"}, [1, None, None]),
    ],
)
def test_devices_follow_the_order_of_the_graph(program, placed, expected):
    assert devices(aot.export(program, arg_device=placed)) == expected


@pytest.mark.parametrize(
    ("placed", "message"),
    [
        ({"imge": 0}, "no argument 'imge'; did you mean 'image'?"),
        ({"image": [0, 1, 2]}, "image: the argument has 2 elements, arg_device has 3"),
        ({"ids": {"b": 0}}, "ids: no key 'b'"),
        ({"ids": {"a": [0, 1]}}, "ids['a']: the argument is 1 value, arg_device has 2"),
        ({"image": [0, -1]}, "image[1]: a device is an ordinal"),
        ({"ids": 0, 0: 1}, "ids['a']: is given two devices"),
        ({3: 0}, "no argument 3; the function has 3 inputs"),
    ],
)
def test_devices_that_do_not_fit(program, placed, message):
    with pytest.raises(shim.StructureError, match=re.escape(message)):
        aot.export(program, arg_device=placed)


def test_a_wrong_name_is_refused_before_tracing():
    options = {"args": (t(3),), "arg_device": {"y": 0}}
    with pytest.raises(shim.StructureError, match="no argument 'y'"):
        aot.export(module(lambda self, x: pytest.fail("traced")), **options)
    with pytest.raises(shim.StructureError, match="no argument 'y'"):
        aot.FxProgramsBuilder(sharded()).export_program(
            lambda _, x: pytest.fail("traced"), **options
        )


def test_a_name_where_there_are_no_names():
    builder = aot.FxProgramsBuilder(sharded())
    with pytest.raises(shim.StructureError, match="arg_device names 'image'"):
        aot.export(builder, arg_device={"image": 0})


def test_the_example_may_have_changed_since_export():
    xs = [t(3), t(4)]
    program = torch.export.export(module(lambda self, xs: (xs[0] * 2, xs[1] + 1)), (xs,))
    xs.append(t(5))
    assert devices(aot.export(program, arg_device={"xs": [0, 1]})) == [0, 1]


def test_a_constant_has_no_number():
    scaled, args = module(lambda self, scale, *xs: xs[0] * scale + xs[1]), (3, t(4), t(4))
    assert devices(aot.export(scaled, args=args, arg_device={"xs": [1, 0]})) == [1, 0]
    assert [(row.index, row.path) for row in shim.explain(scaled, args).rows] == [
        (0, "xs[0]"),
        (1, "xs[1]"),
    ]
