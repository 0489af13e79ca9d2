import pytest
import torch
from torch.export import Dim, export

import shim

from ..support import RELEASE, Split, assert_same, module, only_on, slow, t

TRIED = [(2, 6), (2, 8), max((2, 16), RELEASE)]
pytestmark = pytest.mark.skipif(
    RELEASE not in TRIED,
    releases=TRIED,
    reason="compiling takes a minute: torch 2.6, 2.8 (where its target moved) and 2.16+ only",
)


def packaged(model, args, folder, **options):
    path = str(folder / "model.pt2")
    torch._inductor.aoti_compile_and_package(export(model, args, **options), package_path=path)
    return torch._inductor.aoti_load_package(path)


@pytest.mark.mends("inductor-calls", fails="not close")
def test_an_inductor_package_binds_a_dict_by_key(tmp_path):
    model = module(lambda self, feed: feed["a"] - feed["b"])
    run, feed = packaged(model, ({"a": t(3), "b": t(3)},), tmp_path), {"b": t(3), "a": t(3)}
    assert_same(run(feed), model(feed))
    with pytest.raises(shim.StructureError, match="unexpected 'c'; missing 'b'"):
        run({"a": t(3), "c": t(3)})


@pytest.mark.mends("inductor-sizes", fails="DID NOT RAISE")
def test_an_inductor_package_checks_its_sizes(tmp_path):
    model = module(lambda self, x: x * 2 if x.shape[0] % 2 else x * 3)
    run = packaged(model, (t(6),), tmp_path, dynamic_shapes=({0: "n"},))
    assert_same(run(x := t(8)), model(x))
    with pytest.raises(shim.StructureError, match="is 7"):
        run(t(7))


@slow
@pytest.mark.mends("inductor-types", fails="serialized_type_name")
def test_an_inductor_package_for_a_node_without_a_serialised_name(tmp_path):
    model = module(lambda self, image: Split([image.shards[0] - image.shards[1]], (1,)))
    run, image = packaged(model, (Split([t(3), t(3)]),), tmp_path), Split([t(3), t(3)])
    assert_same(run(image), model(image))


@only_on("2.6", "2.6", because="a release with `aot_compile`, whose hints take no bounds")
def test_aot_compile_takes_a_hint_with_bounds():
    model, shapes, x = torch.nn.ReLU(), ({0: Dim.DYNAMIC(max=64)},), t(7, 3)
    library = torch._export.aot_compile(model, (t(4, 3),), dynamic_shapes=shapes)
    assert_same(torch._export.aot_load(library, "cpu")(x), model(x))
