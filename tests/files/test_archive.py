"""Where `save` writes, and the record that it adds."""

import contextlib
import io
import json
import math
import typing
import zipfile

import pytest
import torch
from torch.export import Dim, export

import shim

from ..support import (
    BOTH_MODES,
    RELEASE,
    assert_runs,
    assert_same,
    dim,
    module,
    only_on,
    output_of,
    reloaded,
    saved,
    t,
)
from .programs import Blocks


def even():
    return module(lambda self, x, add=None, scale=None: x * 2 if x.shape[0] % 2 == 0 else x * 3)


@pytest.fixture
def program():
    return export(even(), (t(4),), dynamic_shapes={"x": {0: Dim.AUTO}})


@pytest.mark.mends("saved-record", fails="DID NOT RAISE")
def test_a_loaded_program_knows_the_models_signature():
    run = reloaded(export(even(), (t(4),), {"scale": t(4)})).module()
    with pytest.raises(shim.StructureError, match="unexpected 'add'; missing 'scale'"):
        run(t(4), t(4))


def test_stock_torch_loads_the_file_and_extra_files_are_the_users(program):
    file = saved(program, extra_files={"note": "mine"})
    for context in (shim.disabled(), contextlib.nullcontext()):
        file.seek(0)
        with context:
            extra = {"note": ""}
            assert_runs(torch.export.load(file, extra_files=extra), even(), t(6))
            assert extra == {"note": "mine"}


def with_record(program, change):
    file = io.BytesIO()
    with zipfile.ZipFile(saved(program)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            is_record = name.endswith("shim/record.json")
            new.writestr(name, change(old.read(name).decode()) if is_record else old.read(name))
    file.seek(0)
    return file


def test_format_version_2():
    model = module(lambda self, x, y, *, z=1: x * 2 if x.shape[0] % 2 == 0 else x * 3)
    program = export(model, (t(4), t(3)), dynamic_shapes=({0: "n"}, None))
    record = {
        "version": 2,
        "signature": [
            ["x", "POSITIONAL_OR_KEYWORD"],
            ["y", "POSITIONAL_OR_KEYWORD"],
            ["z", "KEYWORD_ONLY"],
        ],
        "sizes": {
            "example": [[4], [3]],
            "axes": [[[0, 0], "n", 0, 10, None, ""]],
            "decisions": [[["==", ["%", ["size", 0, 0], 2], 0], "model.py:7", False]],
            "assumptions": [],
            "dropped": [],
        },
    }
    run = torch.export.load(with_record(program, lambda _: json.dumps(record))).module()
    assert_same(run(x := t(6), y=t(3)), x * 2)
    for size, message in [(12, "at most 10"), (7, "n % 2 == 0 at model.py:7")]:
        with pytest.raises(shim.StructureError, match=message):
            run(t(size), t(3))


def with_sizes(**changed):
    def change(text):
        record = json.loads(text)
        return json.dumps(record | {"sizes": record["sizes"] | changed})

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-9], "is refused as damaged"),
        (lambda text: "[]", "is refused as damaged"),
        (lambda text: text.replace('"%"', '"__import__"'), "is refused as damaged"),
        (lambda text: text.replace("[[4]]", "[[4, 4]]"), "is refused as damaged"),
        (lambda text: text.replace('"version": 6', '"version": 7'), "is newer than this shim"),
        (lambda text: text + " " * 2**24, ".*larger than 16 MiB"),
        (with_sizes(assumptions=json.loads("[" * 300 + "]" * 300)), ".*deeper than 200"),
        (with_sizes(assumptions=[[">", ["**", 9, ["**", 9, 9]], 0]]), "is refused as damaged"),
    ],
)
def test_a_damaged_or_newer_record_is_refused(program, change, message):
    with pytest.raises(shim.StructureError, match=f"shim/record.json, {message}"):
        torch.export.load(with_record(program, change))


def test_a_record_cannot_call_an_operator_with_side_effects(program, capfd):
    printing = ["aten._print.default", [["plain", "from the record"]], [], [], ""]
    printing[1].append(["number", ["size", 0, 0]])
    change = with_sizes(assumptions=[["<", ["size", 0, 0], 5]], dropped=[printing])
    run = torch.export.load(with_record(program, change)).module()
    with pytest.raises(shim.StructureError, match=r"aten._print.default may have assumed"):
        run(t(6))
    assert "from the record" not in capfd.readouterr().out


@pytest.mark.mends("saved-arithmetic", fails="ceil|neg")
def test_save_a_negated_and_a_rounded_size():
    model = module(lambda self, x, y: (x[-y.shape[0] :], x.new_ones(math.ceil(y.shape[0] / 3))))
    for strict in BOTH_MODES:
        program = export(model, (t(20), t(7)), dynamic_shapes=(None, {0: Dim.AUTO}), strict=strict)
        before, loaded = str(program.graph), reloaded(program)
        assert str(program.graph) == before
        for size in (6, 7, 11):
            assert_runs(loaded, model, t(20), t(size))


@only_on("2.4", because="releases on which a power of a size is an int")
def test_save_a_power_of_a_size():
    model = module(lambda self, x: x + x.shape[0] ** 3)
    assert_runs(reloaded(export(model, (t(4),), dynamic_shapes=({0: dim()},))), model, t(5))


@pytest.mark.parametrize(
    "length",
    [lambda n: n - n // 2, lambda n: (4 - n % 4) % 4 + 2, lambda n: n * n // (n % 4)],
    ids=["half", "padding", "quotient"],
)
def test_a_size_that_is_saved_loads(length):
    model = module(lambda self, x: x.new_ones(length(x.shape[0])) * 2)
    try:
        file = saved(export(model, (t(10),), dynamic_shapes=({0: Dim.AUTO},), strict=False))
    except (shim.StructureError, torch._export.verifier.SpecViolationError):
        return
    assert_runs(torch.export.load(file), model, t(10))


@pytest.mark.mends("saved-nan", fails="not JSON compliant")
def test_save_a_nan():
    model = module(lambda self, x: x.masked_fill(x > 0, math.nan).clamp(min=-math.inf))
    x = torch.tensor([1.0, -1.0])
    assert_same(reloaded(export(model, (x,))).module()(x), model(x), equal_nan=True)


@pytest.mark.mends("loaded-blocks", fails="Failed deserializing node|is no operator")
def test_a_new_process_loads_a_block_and_a_loop(tmp_path, left_out):
    path = tmp_path / "blocks.pt2"
    torch.export.save(export(Blocks(), Blocks.args(4)), path)
    code = f"""
        import shim, torch
        if {left_out is not None}:
            shim.install(without="loaded-blocks")
        print(torch.export.load({str(path)!r}).graph)
    """
    assert "while_loop" in output_of(code)


@pytest.mark.mends("loaded-loops", fails="must be a tuple")
def test_a_loaded_loop_runs():
    program = export(Blocks(), Blocks.args(4), dynamic_shapes=Blocks.shapes)
    assert_runs(reloaded(program), Blocks(), *Blocks.args(5))


def test_a_float_of_a_size_is_saved_or_refused_at_save():
    model = module(lambda self, x: x.new_ones(math.ceil(x.shape[0] * 0.3)))
    program = export(model, (t(20),), dynamic_shapes=({0: Dim.AUTO},), strict=False)
    if RELEASE >= (2, 6):
        assert_runs(reloaded(program), model, t(21))
        assert_runs(reloaded(program), model, t(30))
    else:
        with pytest.raises(shim.StructureError, match="cannot hold this program"):
            saved(program)


@pytest.mark.mends("loaded-derived-dims", fails="expected sympy.Symbol|AssertionError: $")
def test_a_loaded_derived_dim_decomposes():
    half = dim("half", max=8)
    model = module(lambda self, x, y: x.reshape(x.shape[0] * 2, 2) + y[:, None])
    program = reloaded(export(model, (t(3, 4), t(6)), dynamic_shapes=({0: half}, {0: 2 * half})))
    assert_runs(reloaded(program.run_decompositions()), model, t(5, 4), t(10))


def weighted(value):
    return export(module(lambda self, x: x * self.w, w=torch.full((300_000,), value)), (t(1),))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (None, "is no file, but None"),
        (io.StringIO("PK"), "is open as text"),
        (io.BytesIO(b"version 1"), "is no zip archive"),
    ],
)
def test_what_is_no_file_is_named(file, message):
    with pytest.raises(shim.StructureError, match=f"^this file {message}"):
        torch.export.load(file)


@only_on("2.9", because="files whose weights name their device in JSON")
@pytest.mark.skipif(torch.cuda.is_available(), reason="every release: this machine has a GPU")
def test_a_file_from_a_gpu_is_named():
    file = io.BytesIO()
    with zipfile.ZipFile(saved(weighted(1.0))) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"type": "cpu"', b'"type": "cuda"'))
    file.seek(0)
    with pytest.raises(shim.StructureError, match="on cuda, which this machine lacks"):
        torch.export.load(file)


@only_on("2.8", because="packages")
def test_programs_of_a_package_share_a_buffer(tmp_path):
    from torch.export.pt2_archive._package import load_pt2, package_pt2

    total, x = torch.zeros(2), t(2)
    write = export(module(lambda self, x: self.total.add_(x) * 1, total=total), (x,))
    read = export(module(lambda self, x: self.seen + x, seen=total), (x,))
    path = str(tmp_path / "both.pt2")
    package_pt2(path, exported_programs={"write": write, "read": read})
    loaded = load_pt2(path).exported_programs
    loaded["write"].module()(x)
    assert_same(loaded["read"].module()(x), x * 2)


@pytest.mark.mends("slow-loading", fails="again")
def test_load_resolves_each_class_of_the_schema_once(program, monkeypatch):
    asked, resolve = [], typing.get_type_hints
    monkeypatch.setattr(
        typing, "get_type_hints", lambda x, *a, **k: asked.append(x) or resolve(x, *a, **k)
    )
    file = saved(program)
    asked.clear()
    assert_runs(torch.export.load(file), even(), t(6))
    assert len(asked) == len(set(asked)), "resolved again"


@pytest.mark.mends("slow-saving", fails="sorted")
def test_save_does_not_sort_an_ordinary_graph(monkeypatch):
    from torch._export.serde import serialize

    model = torch.nn.Linear(3, 3)
    program = export(model, (t(2, 3),))
    monkeypatch.setattr(serialize, "canonicalize", lambda *_: pytest.fail("it has sorted a copy"))
    assert_runs(torch.export.load(saved(program)), model, t(2, 3))


def test_an_operator_that_nothing_has_registered_is_named():
    with torch.library._scoped_library("gone_again", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        file = saved(export(module(lambda _, x: torch.ops.gone_again.twice(x)), (t(2),)))
    vars(torch.ops).pop("gone_again", None)
    with pytest.raises(shim.StructureError, match=r"'gone_again\.twice', which no library"):
        torch.export.load(file)
