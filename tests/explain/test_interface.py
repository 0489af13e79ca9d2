"""A program or a file says what it takes."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch.export import Dim, export

import shim

from ..support import RELEASE, Pair, Split, module, python, t

STORED = Path(__file__).parents[1] / "files" / "stored"


def forward(self, feed, pair, image, *, factor=2):
    x = feed["ids"] * factor if feed["ids"].shape[0] % 2 == 0 else feed["ids"]
    return {"all": torch.cat([x, x]), "rest": [pair.key + image.shards[0]]}


def call():
    return {"ids": torch.ones(4, 3).long()}, Pair(t(6), t(2)), Split([t(6)])


@pytest.fixture(scope="module")
def program():
    half = Dim("half", min=3, max=9)
    shapes = {"feed": {0: "rows"}, "pair": [{0: 2 * half}, None], "image": {0: 2 * half}}
    return export(module(forward), call(), {"factor": 2}, dynamic_shapes=shapes)


def test_a_program_and_its_file_say_the_same(program, tmp_path):
    torch.export.save(program, path := tmp_path / "model.pt2")
    file = shim.explain(path)
    stored = ("[0]", "[1]") if RELEASE < (2, 4) else (".key", ".value")  # 2.3 saves no fields
    reports = [(shim.explain(program), ".key", ".value"), (file.programs["model"], *stored)]
    for report, key, value in reports:
        assert [(each.path, each.dtype, each.shape) for each in report.inputs[:4]] == [
            ("feed['ids']", "int64", ["rows", 3]),
            (f"pair{key}", "float32", ["2*half"]),
            (f"pair{value}", "float32", [2]),
            ("image[0]", "float32", ["2*half"]),
        ]
        assert [(each.path, each.shape) for each in report.outputs] == [
            ("output['all']", ["2*rows", 3]),
            ("output['rest'][0]", ["2*half"]),
        ]
        assert report.ranges["2*half"] == (6, 18)
        assert "rows % 2 == 0" in str(report)
        assert "test_interface.py:" in str(report)
    assert (file.format, file.shim, file.needs_shim) == (6, shim.__version__, True)
    assert torch.__version__.startswith(file.torch)


def test_with_arguments_its_dynamic_axes_are_named(program):
    assert shim.explain(program, call(), {"factor": 2}).rows[0].shape == ("rows", 3)


def test_the_command_reads_only_json_and_needs_no_class(tmp_path):
    """This file is from 2.9, which earlier releases cannot load."""
    source, path = STORED / "128483a-2.9.1-Even.pt2", tmp_path / "model.pt2"
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) if name.endswith(".json") else b"no pickle")
    result = python("-m", "shim", "explain", path, "--json")
    data = json.loads(result.stdout)
    assert (data["torch"][:3], data["format"], data["loads_on"]) == ("2.9", 2, "2.9 and later")
    assert data["programs"]["model"]["inputs"][1]["shape"] == ["n", 3]


def test_a_file_without_a_record_says_what_it_cannot_know():
    text = str(shim.explain(STORED / "8d15156-2.3.1-Even.pt2"))
    assert "torch 2.3" in text
    assert "names of its dims and its conditions are unknown" in text


def test_a_checkpoint_is_refused(tmp_path):
    torch.save(t(3), path := tmp_path / "weights.pt")
    result = python("-m", "shim", "explain", path)
    assert (result.returncode, "torch.save" in result.stderr) == (1, True)


def test_a_condition_that_repeats_another_is_left_out():
    model = module(lambda _, x: x * 2 if x.shape[0] > 3 and x.shape[0] * 192 > 576 else x)
    program = export(model, (t(6),), dynamic_shapes={0: "n"}, strict=False)
    assert [each["holds"] for each in shim.explain(program).conditions] == ["n > 3"]
