import collections
import enum
import io
import json
import logging
import zipfile

import pytest
import torch
from torch._export.serde.schema import ModuleCallSignature
from torch._export.serde.serialize import GraphModuleDeserializer
from torch.export import export

import shim

from ..support import (
    RELEASE,
    Batch,
    Pair,
    Sharded,
    Split,
    assert_runs,
    dim,
    first_two,
    module,
    output_of,
    register,
    reloaded,
    sharded,
    t,
)


class Placement(enum.Enum):
    ROWS = 0


class Mesh:
    def __init__(self, size):
        self.size = size

    def __eq__(self, other):
        return self.size == other.size


class OnMesh(Sharded):
    """Says how to write its context, but has no name."""


class Named(Sharded):
    pass


register(OnMesh, to_dumpable_context=lambda mesh: mesh.size, from_dumpable_context=Mesh)
register(Named, list, serialized_type_name="tests.Named")

EVERY_TAG = [
    (1, "a"),
    {(0, 1): None},
    {2},
    frozenset([3]),
    torch.Size([4]),
    torch.bfloat16,
    torch.device("cpu"),
    Placement.ROWS,
    Pair(5, 6.5),
    Pair,
]
EVERY_TAG_AS_WRITTEN = [
    {"tuple": [1, "a"]},
    {"dict": [[{"tuple": [0, 1]}, None]]},
    {"set": [2]},
    {"frozenset": [3]},
    {"size": [4]},
    {"dtype": "bfloat16"},
    {"device": "cpu"},
    {"enum": ["tests.files.test_structures:Placement", "ROWS"]},
    {"namedtuple": ["tests.support:Pair", [5, 6.5]]},
    {"class": "tests.support:Pair"},
]


def members(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def stored_inputs(program):
    (text,) = (data for data in members(program).values() if b'"module_call_graph"' in data)
    signature = json.loads(text)["graph_module"]["module_call_graph"][0]["signature"]
    return json.loads(signature["in_spec"])[1]["children_spec"][0]["children_spec"]


@pytest.mark.mends("saved-types", fails="serialized_type_name")
def test_save_a_node_without_a_serialised_name():
    image = Split([t(3), t(4)])
    assert_runs(reloaded(export(sharded(), (image,))), sharded(), image)


@pytest.mark.mends("saved-types", fails="the program takes the context")
def test_save_a_tuple_in_a_context():
    image = Named([t(3), t(4)], layout=(0, 2))
    assert_runs(reloaded(export(sharded(), (image,))), sharded(), image)


def test_tuples_as_dict_keys():
    model, feed = module(lambda self, x: {(0, 1): x * 2}), t(3)
    assert list(reloaded(export(model, (feed,), strict=False)).module()(feed)) == [(0, 1)]


def test_a_nodes_own_way_to_write_its_context():
    image = OnMesh([t(3), t(4)], Mesh(2))
    assert_runs(reloaded(export(sharded(), (image,), strict=False)), sharded(), image)


def test_default_dict():
    feed = collections.defaultdict(None, a=t(3))
    model = module(lambda self, feed: feed["a"] * 2)
    assert_runs(reloaded(export(model, (feed,), strict=False)), model, feed)


def test_format_version_1():
    model = module(lambda self, image, pair: image.shards[0] + pair.key)
    args = (Split([t(3)], EVERY_TAG), Pair(t(3), t(3)))
    program = export(model, args, strict=False)
    image, pair = stored_inputs(program)
    assert image["type"] == "shim.v1:tests.support:Split"
    assert json.loads(image["context"]) == EVERY_TAG_AS_WRITTEN
    if RELEASE >= (2, 4):  # 2.3 writes any namedtuple itself
        assert pair["type"] == "shim.v1:tests.support:Pair"
        assert json.loads(pair["context"]) == {"tuple": ["key", "value"]}
    assert reloaded(program).call_spec.in_spec.num_leaves == 3
    assert_runs(reloaded(program), model, *args)


def test_load_in_a_fresh_process(tmp_path):
    def forward(self, image, pair, item):
        return (image.shards[0] + pair.key + item.ids).topk(2), Split([pair.value * 2], (1, 2))

    args = (Split([t(4, 3)], (0, "rows")), Pair(t(4, 3), t(4, 3)), Batch(t(4, 3), t(4, 3)))
    program = export(module(forward), args, dynamic_shapes={0: dim()}, strict=False)
    torch.export.save(program, tmp_path / "model.pt2")
    printed = output_of(f"""
        import sys, shim, torch
        path = {str(tmp_path / "model.pt2")!r}
        try:
            torch.export.load(path)
        except shim.StructureError as error:
            print(error, "tests.support" in sys.modules)

        from tests.support import Batch, Pair, Split
        x = torch.arange(3.0).repeat(5, 1)
        run = torch.export.load(path).module()
        top, split = run(Split([x], (0, "rows")), Pair(x, x), Batch(x, x))
        print(type(top).__name__, top.values[4].tolist(), type(split).__name__, split.layout)
    """)
    assert printed.splitlines() == [
        "the saved program needs the class tests.support.Split: import tests.support first False",
        "topk [6.0, 3.0] Split (1, 2)",
    ]


def test_a_file_that_stock_can_save_only_gains_the_record(strict):
    program = export(
        first_two(), ((t(3), t(4)),), dynamic_shapes=(({0: dim()}, None),), strict=strict
    )
    named = export(sharded(), (Named([t(3), t(4)], {"axis": [0]}),), strict=strict)
    for each in (program, named):
        with shim.disabled():
            stock = members(each)
        ours = members(each)
        (added,) = ours.keys() - stock.keys()
        assert added.endswith("shim/record.json")
        # Pickled tensors carry an id that differs from one save to the next.
        same = [name for name in stock if not name.endswith((".pt", "serialization_id"))]
        assert [ours[name] for name in same] == [stock[name] for name in same]


def test_a_context_that_cannot_be_stored():
    program = export(sharded(), (Split([t(3), t(4)], Mesh(2)),), strict=False)
    with pytest.raises(ValueError, match=r"cannot save the Split .* its context holds a Mesh"):
        members(program)


def test_a_local_class_is_saved_under_the_name_that_it_was_given():
    local = register(type("Local", (Sharded,), {}), serialized_type_name="tests.Local")
    model = module(lambda self, x: local([x * 2], ("rows",)))
    program = export(model, (t(3),), strict=False)
    assert any(b"tests.Local" in data for data in members(program).values())
    assert_runs(reloaded(program), model, t(3))


def test_the_users_classes_need_no_unrestricted_unpickling(caplog, monkeypatch):
    logger = logging.getLogger(GraphModuleDeserializer.__module__)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    model = module(lambda self, image, pair, item: image.shards[0] + pair.key + item.ids)
    args = Split([t(3)], Placement.ROWS), Pair(t(3), t(3)), Batch(t(3), t(3))
    assert_runs(reloaded(export(model, args, strict=False)), model, *args)
    assert [each.msg for each in caplog.records if each.name == logger.name] == []


def test_a_class_that_no_other_process_could_find():
    local = register(type("Local", (Sharded,), {}))
    with pytest.raises(shim.StructureError, match="another process could not find Local"):
        members(export(sharded(), (local([t(3), t(4)]),)))


@pytest.mark.parametrize(
    ("name", "context", "message"),
    [
        ("shim.v3:tests.support:Split", None, "saved by a later torch-export-shim"),
        ("shim.v1:tests.support:Gone", None, "tests.support does not define it"),
        ("shim.v1:tests.support:Sharded", None, "needs Sharded registered"),
        ("shim.v1:tests.support:Pair", {"tuple": ["value", "key"]}, "was saved with the fields"),
        ("shim.v1:tests.support:Split", {"call": "print"}, "cannot be read"),
    ],
)
def test_a_stored_name_that_cannot_be_honoured(name, context, message):
    entry = {"type": name, "context": json.dumps(context), "children_spec": []}
    text = json.dumps([1, entry])
    with pytest.raises(shim.StructureError, match=message):
        GraphModuleDeserializer().deserialize_module_call_signature(
            ModuleCallSignature([], [], text, text)
        )
